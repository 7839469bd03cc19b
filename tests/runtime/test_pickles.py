"""A pickle names the module of each class and function in it. Those in data/ must load in every release."""

import functools
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import assert_close, run_native, wide
from support.user_layers import Doubled, ramp

import jax_xsmm as jx
from jax_xsmm import linen as xnn
from jax_xsmm import nnx as xnnx

pytestmark = pytest.mark.smoke

# Written by `save`, under jax 0.10.2. They stand for users' files: add a folder for new types, and keep this one.
SAVED = Path(__file__).parents[1] / "data" / "pickles_v1"

X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(2, 4, 3)
KERNEL = np.where(np.arange(36) % 7 < 3, np.arange(36) / 16 - 1, 0).reshape(3, 12).astype(jnp.bfloat16)
OPERATIONS = ["batch_norm", "batch_statistics", "brgemm", "dense", "gru", "lstm", "merge_statistics", "rnn"]
UTILITIES = ["compress", "cpu_info", "explain", "export_checks", "pack", "unpack"]
LINEN_LAYERS = {
    "Dense": lambda: xnn.Dense(5, activation="relu", kernel_init=ramp, bias_init=ramp),
    "BatchNorm": lambda: xnn.BatchNorm(use_running_average=True, activation="tanh", scale_init=ramp, bias_init=ramp),
}


def functions():
    return [
        *(getattr(jx, name) for name in OPERATIONS + UTILITIES),
        *(getattr(jx.reference, name) for name in OPERATIONS),
        xnn.accelerate,
        xnnx.accelerate,
    ]


def classes():
    accelerated = type(xnnx.accelerate(Doubled(3, 12, rngs=nnx.Rngs(0))))
    linen = xnn.Dense, xnn.BatchNorm, xnn.RNN, xnn.Bidirectional
    return [*linen, xnnx.Linear, xnnx.BatchNorm, xnnx.RNN, xnnx.Bidirectional, accelerated]


def nnx_layers():
    weights = {"kernel_init": lambda *_: KERNEL.astype(np.float32), "bias_init": lambda *_: np.ones(12, np.float32)}
    rngs = nnx.Rngs(0)
    layers = [Doubled(3, 12, **weights, rngs=rngs), xnnx.Linear(3, 12, activation="relu", **weights, rngs=rngs)]
    layers.append(xnnx.BatchNorm(3, use_running_average=True, epsilon=3.0, activation="relu", rngs=rngs))
    return [xnnx.accelerate(jax.device_get(layer)) for layer in layers]


def explanation():
    return jx.explain(lambda x: jx.dense(x, KERNEL) @ KERNEL.T, X)


def save():
    statistics = jx.Statistics(*X[0, :3])
    contents = {
        "kernels": jax.device_get([jx.pack(KERNEL, dtype=np.float32), jx.pack(KERNEL, gates=4), jx.compress(KERNEL)]),
        "statistics": [statistics, statistics._replace(count=None)],
        "cpu_info": type(jx.cpu_info())("avx2", ("portable", "avx2"), 2),
        "explanation": explanation(),
        "functions": functions(),
        "partials": [functools.partial(ops.dense, activation="relu") for ops in (jx, jx.reference)],
        "linen_layers": {name: build() for name, build in LINEN_LAYERS.items()},
        "classes": classes(),
        "nnx_layers": nnx_layers(),
    }
    for name, content in contents.items():
        (SAVED / f"{name}.pickle").write_bytes(pickle.dumps(content, protocol=4))


def load(name):
    return pickle.loads((SAVED / f"{name}.pickle").read_bytes())


def test_kernels():
    kernels = load("kernels")
    assert list(map(type, kernels)) == [jx.PackedKernel, jx.PackedKernel, jx.CompressedKernel]
    assert [kernel.dtype for kernel in kernels] == [np.float32, jnp.bfloat16, jnp.bfloat16]
    assert kernels[1].gates == 4
    for kernel in kernels:
        assert_close((jx.unpack(kernel), run_native(jx.dense, np.eye(3, dtype="f"), kernel)), (KERNEL, KERNEL), 0)


def test_statistics():
    assert_close(load("statistics"), [jx.Statistics(*X[0, :3]), jx.Statistics(*X[0, :2])], 0)


def test_cpu_info():
    info = load("cpu_info")
    assert type(info) is type(jx.cpu_info())
    assert (info.isa, info.available, info.threads) == ("avx2", ("portable", "avx2"), 2)


def test_explanation():
    saved, fresh = load("explanation"), explanation()
    assert (type(saved), type(saved[0])) == (type(fresh), type(fresh[0]))
    assert [(entry.name, entry.native) for entry in saved] == [("dense", True), ("dot_general", False)]
    assert "native (portable" in saved[0].reason and "kernel bfloat16[3,12]" in repr(saved)


def test_an_explanation_of_the_second_release():
    saved, function = pickle.loads((SAVED.with_name("pickles_v2") / "explanation.pickle").read_bytes())
    assert (type(saved), function) == (type(explanation()), jx.accelerate)
    assert [entry.name for entry in saved] == ["dense", "dot_general"]


def test_functions():
    assert load("functions") == functions()
    native, reference = load("partials")
    expected = np.maximum(wide(X) @ wide(KERNEL), 0)
    assert_close((run_native(native, X, KERNEL), reference(X, KERNEL)), (expected, expected), 1e-6)


@pytest.mark.parametrize("name", LINEN_LAYERS)
def test_linen_layers(name):
    saved, fresh = load("linen_layers")[name], LINEN_LAYERS[name]()
    assert type(saved) is type(fresh)
    variables = jax.jit(fresh.init)(jax.random.key(0), X)
    assert_close(run_native(saved.apply, variables, X), run_native(fresh.apply, variables, X), 0)


def test_layer_classes():
    saved = load("classes")
    assert saved == classes()
    assert issubclass(saved[-1], Doubled) and issubclass(saved[-1], xnnx.Linear)


def test_nnx_layers():
    y = wide(X) @ wide(KERNEL) + 1
    actual = [run_native(lambda x, layer=layer: layer(x), X) for layer in load("nnx_layers")]
    assert_close(actual, [2 * y, np.maximum(y, 0), np.maximum(X / 2, 0)], 1e-6)
