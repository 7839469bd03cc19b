"""An export is stored data: those in data/ must keep running, on every backend and in every release."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, normal, run_native, targets, wide

import jax_xsmm as jx
from jax_xsmm import _extension

# Written by `save` and `serialize_serving`, under jax 0.10.2 and with JAX_TRACEBACK_IN_LOCATIONS_LIMIT=0.
# They stand for users' files: add others for a new target, and keep these.
SAVED_PROGRAM = Path(__file__).parent / "data" / "training_step_v1.jaxexport"
SAVED_NUMBERS = SAVED_PROGRAM.with_suffix(".npz")
SAVED_SERVING = SAVED_PROGRAM.with_name("serving_v1.jaxexport")
TOLERANCE = 2e-5

LENGTHS = np.int32([4, 0, 2, 3, 4, 1])
RESETS = np.arange(24).reshape(6, 4) % 5 == 2
SPARSE = (np.arange(49).reshape(7, 7) % 3 * np.linspace(-0.3, 0.3, 7)).astype(jnp.bfloat16)
BYTES = (np.arange(2 * 7 * 7).reshape(2, 7, 7) * 37).astype(np.int8)
WEIGHTS = {
    "dense": [(5, 7), (7,)],
    "norm": [(7,), (7,)],
    "lstm": [(7, 28), (7, 28), (28,), (6, 7), (6, 7)],
    "gru": [(7, 21), (7, 21), (21,), (21,)],
    "rnn": [(7, 7), (7, 7)],
    "head": [(4, 7, 7), (6, 7), (7,)],
}


def training_step(ops):
    """The loss and gradients of a model that uses every target, every cell and every layout of a kernel."""
    pack, sparse = (jx.pack, jx.compress(SPARSE)) if ops is jx else (lambda kernel, **_: kernel, SPARSE)

    def loss(weights, x):
        kernel, bias = weights["dense"]
        y = ops.dense(x, pack(kernel), bias, activation="gelu")
        residual, mask = ops.dense(y, sparse, activation="tanh"), np.arange(4)[:, None] < LENGTHS[:, None, None]
        y, statistics = ops.batch_norm(y, *weights["norm"], residual=residual, activation="relu", mask=mask)
        *lstm, c, h = weights["lstm"]
        (cells, y), (c, h) = ops.lstm(
            y, *lstm, initial_state=(c, h), lengths=LENGTHS, forget_bias=1.0, return_cells=True
        )
        y, _ = ops.gru(y + cells, *weights["gru"], resets=RESETS, reverse=True)
        y, _ = ops.gru(y, *(pack(kernel, gates=3) for kernel in weights["gru"][:2]), reset_after=False)
        y, _ = ops.rnn(y.swapaxes(0, 1), *weights["rnn"], activation="sigmoid", time_major=True)
        b, addend, bias = weights["head"]
        y = ops.brgemm(y, b, addend, alpha=0.5, beta=2.0, bias=bias, post_ops=["silu", ("mul", c), ("max", h)])
        return jnp.sin(y).sum() + statistics.var.sum()

    def step(weights, x):
        value, gradients = jax.value_and_grad(loss)(weights, x)
        quantised = ops.brgemm(
            BYTES.view(np.uint8), BYTES, a_zero_point=3, b_zero_point=-2, scale=0.25, post_ops=["relu"]
        )
        return [value, *jax.tree.leaves(gradients), quantised]

    return step


def inputs():
    seeds = iter(range(1, 100))
    weights = {name: [normal(next(seeds), *shape, scale=0.5) for shape in shapes] for name, shapes in WEIGHTS.items()}
    return weights, normal(0, 6, 4, 5)


@functools.cache
def in_float64():
    operands = wide(inputs())
    with jax.enable_x64():
        return wide(jax.jit(training_step(jx.reference))(*operands))


def export(**options):
    return jax.export.export(jax.jit(training_step(jx)), **options)(*inputs())


def save():
    SAVED_PROGRAM.write_bytes(export(disabled_checks=jx.export_checks()).serialize())
    np.savez_compressed(SAVED_NUMBERS, *jax.tree.leaves(inputs()), *in_float64())


@functools.cache
def load():
    exported = jax.export.deserialize(bytearray(SAVED_PROGRAM.read_bytes()))
    with np.load(SAVED_NUMBERS) as numbers:
        arrays, count = list(numbers.values()), exported.in_tree.num_leaves
    operands, _ = jax.tree.unflatten(exported.in_tree, arrays[:count])
    return jax.jit(exported.call).lower(*operands).compile(), operands, arrays[count:]


def test_the_saved_training_step_gives_its_numbers(backend):
    compiled, operands, expected = load()
    assert_close(compiled(*operands), expected, TOLERANCE)


def test_the_saved_training_step_uses_every_target():
    assert set(targets(load()[0])) == set(_extension.targets())


def serving(ops):
    """A bfloat16 model whose arguments and results hold each of the package's own types."""

    def serve(x, packed, compressed, gates, running):
        y, _ = ops.batch_norm(ops.dense(x, packed, activation="silu"), statistics=running)
        y, _ = ops.gru(ops.dense(y, compressed), gates, gates)
        return y, ops.batch_statistics(y), packed

    return serve


def serving_inputs():
    def fractions(*shape):
        return (np.arange(np.prod(shape)).reshape(shape) * 5 % 17 / 16 - 0.5).astype(jnp.bfloat16)

    running = jx.Statistics(np.linspace(-1, 1, 7, dtype="f"), np.linspace(1, 2, 7, dtype="f"))
    kernels = jx.pack(fractions(5, 7)), jx.compress(SPARSE), jx.pack(fractions(7, 21), gates=3)
    return fractions(6, 4, 5), *kernels, running


def serialize_serving():
    return jax.export.export(jax.jit(serving(jx)), disabled_checks=jx.export_checks())(*serving_inputs()).serialize()


@pytest.mark.parametrize("serialized", [serialize_serving, SAVED_SERVING.read_bytes], ids=["new", "saved"])
def test_kernels_and_statistics_pass_through_a_serialized_program(backend, serialized):
    actual = run_native(jax.export.deserialize(bytearray(serialized())).call, *serving_inputs())
    assert_close(actual, serving(jx.reference)(*serving_inputs()), 2e-2)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_other_platforms_get_the_reference(platform):
    module = export(platforms=[platform]).mlir_module()
    assert not re.search(r"custom_call @jax_xsmm", module)
    products = [line for line in module.splitlines() if "stablehlo.dot_general" in line and "xf32>) ->" in line]
    assert products
    assert all("HIGHEST" in product for product in products)


def test_an_export_for_several_platforms_is_native_on_the_cpu():
    exported = export(platforms=["cpu", "cuda"], disabled_checks=jx.export_checks())
    compiled = jax.jit(exported.call).lower(*inputs()).compile()
    assert set(targets(compiled)) == set(_extension.targets())
    assert_close(compiled(*inputs()), in_float64(), TOLERANCE)


BATCHED = {
    "dense": lambda ops, x, kernel: ops.dense(x, kernel, activation="relu"),
    "batch_norm": lambda ops, x, kernel: ops.batch_norm(x, kernel[0], residual=x, activation="relu")[0],
    "mapped_batch_norm": lambda ops, x, kernel: jax.vmap(lambda one: ops.batch_norm(one, kernel[0])[0])(x),
    "rnn": lambda ops, x, kernel: ops.rnn(x, kernel, kernel)[0],
    "brgemm": lambda ops, x, kernel: ops.brgemm(x, jnp.broadcast_to(kernel, (x.shape[0], 3, 3))),
}


@pytest.mark.parametrize("name", BATCHED)
def test_an_export_may_leave_the_batch_size_open(name):
    def gradients(ops):
        return jax.jit(jax.grad(lambda x, kernel: jnp.sin(BATCHED[name](ops, x, kernel)).sum(), (0, 1)))

    kernel, spec = normal(0, 3, 3), jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, 3"), np.float32)
    exported = jax.export.export(gradients(jx), disabled_checks=jx.export_checks())(spec, kernel)
    x = normal(1, 5, 4, 3)
    assert_close(exported.call(x, kernel), gradients(jx.reference)(x, kernel), TOLERANCE)
