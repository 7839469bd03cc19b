"""`jx.explain`: what it lists, and that no fallback escapes it."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from rewrite.checks import recurrent
from support import normal

import jax_xsmm as jx
from jax_xsmm import linen as xnn
from jax_xsmm import nnx as xnnx
from jax_xsmm._rewrite.report.findings import findings_in

pytestmark = pytest.mark.smoke

X, KERNEL = normal(0, 4, 6), normal(1, 6, 6)

OPERATIONS = {
    "dense": jx.dense,
    "batch_norm": lambda x, kernel: jx.batch_norm(x)[0],
    "batch_statistics": lambda x, kernel: jx.batch_statistics(x).mean,
    "lstm": lambda x, kernel: jx.lstm(x, jnp.tile(kernel, 4), jnp.tile(kernel, 4))[0],
    "gru": lambda x, kernel: jx.gru(x, jnp.tile(kernel, 3), jnp.tile(kernel, 3))[0],
    "rnn": lambda x, kernel: jx.rnn(x, kernel, kernel)[0],
    "brgemm": lambda x, kernel: jx.brgemm(x[None], kernel[None]),
}

TRANSFORMATIONS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap": lambda f: lambda x, kernel: jax.vmap(f, (0, None))(x[None], kernel),
    "scan": lambda f: lambda x, kernel: jax.lax.scan(lambda x, _: (f(x, kernel), None), x, length=3),
    "cond": lambda f: lambda x, kernel: jax.lax.cond(x[0, 0] > 0, f, lambda x, _: x, x, kernel),
    "while": lambda f: lambda x, kernel: jax.lax.while_loop(lambda x: x[0, 0] > 0, lambda x: f(x, kernel), x),
}


def listed(*args, **kwargs):
    return [(entry.name, entry.native) for entry in jx.explain(*args, **kwargs)]


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation(name):
    assert listed(OPERATIONS[name], X, KERNEL) == [(name, True)]
    (entry,) = jx.explain(OPERATIONS[name], X.astype(jnp.float16), KERNEL.astype(jnp.float16))
    assert (entry.name, entry.native) == (name, False)
    assert "no float16" in entry.reason and "float16[" in entry.arrays


def test_the_table_has_shapes_types_and_the_instruction_set():
    text = str(jx.explain(jx.dense, X, KERNEL, activation="relu", dtype=jnp.bfloat16))
    for part in ("dense", "float32[4,6]", "float32[6,6]", "bfloat16[4,6]", f"native ({jx.cpu_info().isa}"):
        assert part in text
    assert str(jx.explain(jnp.sin, X)) == "no layers or matrix products"


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.parametrize(("dtype", "native"), [(jnp.float32, True), (jnp.float16, False)])
def test_it_sees_through_transformations(transformation, dtype, native):
    function = TRANSFORMATIONS[transformation](jx.dense)
    assert listed(function, X.astype(dtype), KERNEL.astype(dtype)) == [("dense", native)]


def test_a_function_that_jit_has_cached():
    function, half = jax.jit(lambda x: jx.dense(x, x.T)), X.astype(jnp.float16)
    function(X), function(half)
    assert (listed(function, X), listed(function, half)) == ([("dense", True)], [("dense", False)])


def test_derivatives():
    gradient = jax.grad(lambda x, kernel: jx.dense(x, kernel).sum())
    assert listed(gradient, X, KERNEL) == [("dense", True), ("dense backward", True)]
    assert listed(gradient, X.astype(jnp.float16), KERNEL.astype(jnp.float16)) == [("dense", False)]
    tangent = listed(lambda x: jax.jvp(lambda x: jx.dense(x, KERNEL), (x,), (x,)), X)
    assert tangent == [("dense", True), ("dense tangent", True)]


def test_it_runs_nothing_and_takes_any_arguments():
    def function(x, *, fn, times):
        jax.debug.callback(pytest.fail, "it ran")
        return [fn(x["x"], np.ones((6, 2), np.float32)) for _ in range(times)]

    huge = jax.ShapeDtypeStruct((10**9, 6), jnp.float32)
    assert listed(function, {"x": huge, "label": "text"}, fn=jx.dense, times=2) == [("dense", True)] * 2


def test_a_linen_model_in_order():
    layers = [nn.Dense(6, name="stock"), xnn.Dense(6), xnn.RNN(nn.MGUCell(3)), xnn.BatchNorm(True)]
    model = nn.Sequential(layers)
    entries = jx.explain(model.apply, jax.eval_shape(model.init, jax.random.key(0), X), X)
    assert [entry.name for entry in entries] == ["dot_general", "dense", "RNN", "batch_norm"]
    assert [entry.native for entry in entries] == [False, True, False, True]
    assert "XLA" in entries[0].reason and "Sequential" in entries[0].reason
    assert "MGUCell" in entries[2].reason and entries[2].arrays == "float32[4,6]"


def test_a_fallback_that_returns_nothing():
    class Silent(nn.GRUCell):
        def __call__(self, carry, inputs):
            return carry, None

    assert xnn.RNN(Silent(3)).apply({}, X) is None


def test_an_nnx_model_is_left_as_it_was():
    model = xnnx.BatchNorm(6, rngs=nnx.Rngs(0))
    assert listed(model, X) == listed(nnx.jit(lambda model, x: model(x)), model, X) == [("batch_norm", True)]
    assert not model.mean[...].any()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (
            lambda x: (x - x.mean(1, keepdims=True)) / jnp.sqrt(x.var(1, ddof=1, keepdims=True) + 1e-5),
            "not that of its variance",
        ),
        (lambda x: (x - x.mean(1, keepdims=True)) / (x.std(1, keepdims=True) + 1e-5), "one square root"),
        (lambda x: jax.nn.standardize(x.astype(jnp.float16)), "convert_element_type"),
    ],
    ids=["unbiased", "epsilon outside", "float16"],
)
@pytest.mark.parametrize("outside", [lambda f: f, jax.grad], ids=["value", "gradient"])
def test_a_missed_norm_has_one_entry(function, reason, outside):
    (entry,) = jx.explain(outside(jx.accelerate(lambda x: function(x).sum())), X)
    assert (entry.name, entry.native) == ("norm", False)
    assert "near miss" in entry.reason and reason in entry.reason and __file__ in entry.reason


def test_other_roots_have_none():
    assert listed(jx.accelerate(lambda x: x / jnp.sqrt(x * x + 1)), X) == []
    assert listed(jx.accelerate(jnp.linalg.norm), X) == []


def _rows(explanation):
    return [" ".join(line.split()) for line in explanation.summary.splitlines()]


def test_the_summary_groups_layers_and_gives_their_shares():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            for _ in range(30):
                x = nn.relu(x + nn.Dense(6)(x))
            x = (x - x.mean(1, keepdims=True)) / (x.std(1, keepdims=True) + 1e-5)
            return nn.Dense(60, dtype=jnp.float16, name="head")(x)

    explanation = jx.explain(jx.accelerate(Model().apply), jax.eval_shape(Model().init, jax.random.key(0), X), X)
    assert _rows(explanation)[:5] == [
        "75% of 5.8e+03 multiply-adds run on the kernels.",
        "On the kernels:",
        "75% 30 x dense (bias, residual, relu) [Model/Dense_0 ... Model/Dense_29]",
        "Left to XLA:",
        "25% 1 x dot_general: the kernels have no float16 [Model/head]",
    ]
    assert _rows(explanation)[5] == "Near misses:" and "1 x norm: " in _rows(explanation)[6]
    assert str(explanation).startswith(explanation.summary) and len(explanation) == 32
    assert "Model/Dense_17 at " in explanation[17].reason


def _counted(function, *args):
    return sum(one.multiply_adds for one in findings_in(jax.make_jaxpr(function)(*args), {}, "cpu"))


HEADS, IMAGES = normal(2, 2, 9, 3, 8), normal(3, 2, 6, 8, 8)
COUNTED = {
    "dense": (lambda x, kernel: jnp.tanh(x @ kernel), X, KERNEL),
    "shared input": (lambda x, kernel: (x @ kernel) * jnp.tanh(x @ (2 * kernel)), X, KERNEL),
    "ensemble": (jax.vmap(lambda x, kernel: x @ kernel, (None, 0)), X, jnp.stack([KERNEL] * 3)),
    "loop": (lambda x, kernel: jax.lax.scan(lambda h, _: (jnp.sin(h @ kernel), None), x, length=7)[0], X, KERNEL),
    "cell": (lambda xs, kernel: recurrent(kernel, xs), jnp.stack([X] * 5), KERNEL),
    "convolution": (lambda x, kernel: jax.lax.conv(x, kernel, (1, 1), "SAME"), IMAGES, normal(4, 5, 6, 3, 3)),
    "attention": (lambda query, key: jax.nn.dot_product_attention(query, key, key), HEADS, HEADS[:, :7]),
}


@pytest.mark.parametrize("name", COUNTED)
@pytest.mark.parametrize("derivative", [False, True])
def test_an_operation_counts_the_multiply_adds_of_the_products_that_it_replaces(name, derivative):
    function, *args = COUNTED[name]
    outside = (lambda f: jax.grad(lambda *args: f(*args).sum(), (0, 1))) if derivative else lambda f: f
    assert any(entry.native for entry in jx.explain(jx.accelerate(function), *args))
    assert _counted(outside(jx.accelerate(function)), *args) == _counted(outside(function), *args) > 0


def test_multiply_adds():
    assert _counted(*COUNTED["loop"]) == 7 * 4 * 6 * 6
    assert _counted(*COUNTED["convolution"]) == 2 * 8 * 8 * 5 * 6 * 9
    assert _counted(jx.dense, X.astype(jnp.float16), KERNEL.astype(jnp.float16)) == 4 * 6 * 6


def test_layers_with_no_scope_are_named_by_their_weights():
    model = nnx.Sequential(*(nnx.Linear(6, 6, rngs=nnx.Rngs(0)) for _ in range(2)))
    first, second = jx.explain(jx.accelerate(lambda model, x: jax.checkpoint(type(model).__call__)(model, x)), model, X)
    assert "layers/0/kernel at" in first.reason and "layers/1/kernel at" in second.reason


def test_a_backward_pass_inside_accelerate_is_pointed_out():
    def loss(kernel):
        return recurrent(kernel, jnp.stack([X] * 5)).sum()

    late = jx.explain(jx.accelerate(jax.grad(loss)), KERNEL)
    assert [entry.name for entry in late].count("backward pass") == 1 and "round the loss" in " ".join(_rows(late))
    for early in jax.grad(jx.accelerate(loss)), jx.accelerate(jax.grad(jx.accelerate(loss))), jax.grad(loss):
        assert "backward pass" not in str(jx.explain(early, KERNEL))


@pytest.mark.usefixtures("by_size")
def test_large_products_of_a_backward_pass_stay_with_xla():
    def native(function, side, **options):
        x = jax.ShapeDtypeStruct((side, side), jnp.float32)
        return [one.native for one in jx.explain(jx.accelerate(function, **options), x) if one.arrays]

    def loss(x):
        return jnp.sin(x @ x).sum()

    assert native(jax.grad(loss), 256) == [False] * 3
    assert native(jax.grad(loss), 128) == native(jax.grad(loss), 256, dtype=jnp.bfloat16) == [True] * 3
    assert all(native(lambda x: jax.jvp(loss, [x], [x]), 256))
    steps = jax.grad(
        lambda kernel: jax.lax.scan(lambda h, _: (jnp.sin(h @ kernel), None), kernel[:32], length=2)[0].sum()
    )
    assert sorted(native(steps, 256)) == [False] * 3 + [True] * 2  # Two loops, and the kernel's gradient.
