"""An export is stored data: those in data/ must keep running, on every backend and in every release."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, buffers, normal, run_native, targets, wide
from support.every_target import (
    LATER_STEPS,
    SPARSE,
    inputs,
    training_step,
)

import jax_xsmm as jx
from jax_xsmm import _extension

pytestmark = pytest.mark.smoke

# Written by `save` and the `serialize` functions, under jax 0.10.2 and with
# JAX_TRACEBACK_IN_LOCATIONS_LIMIT=0. They stand for users' files: add others for a new target or
# buffer, and keep these.
SAVED_PROGRAM = Path(__file__).parents[1] / "data" / "training_step_v1.jaxexport"
SAVED_NUMBERS = SAVED_PROGRAM.with_suffix(".npz")
SAVED_SERVING = SAVED_PROGRAM.with_name("serving_v1.jaxexport")
SAVED_LATER_BUFFERS = SAVED_PROGRAM.with_name("later_buffers_v2.jaxexport")
TOLERANCE = 2e-5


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


def serialize_step(name):
    step, operands = LATER_STEPS[name]
    return jax.export.export(jax.jit(step(jx)), disabled_checks=jx.export_checks())(*operands()).serialize()


@functools.cache
def load_step(name):
    step, operands = LATER_STEPS[name]
    exported = jax.export.deserialize(bytearray(SAVED_PROGRAM.with_stem(name).read_bytes()))
    with jax.enable_x64():
        expected = wide(jax.jit(step(jx.reference))(*wide(operands())))
    return jax.jit(exported.call).lower(*operands()).compile(), operands(), expected


@pytest.mark.parametrize("name", LATER_STEPS)
def test_the_later_saved_steps_give_the_right_numbers(backend, name):
    compiled, operands, expected = load_step(name)
    assert_close(compiled(*operands), expected, TOLERANCE)


def test_the_saved_steps_use_every_target():
    programs = [load()[0], *(load_step(name)[0] for name in LATER_STEPS)]
    assert {target for program in programs for target in targets(program)} == set(_extension.targets())
    later = {"mask", "peepholes", "dpeepholes", "attention", "dattention", "packed_projection", "dprojection"}
    later |= {"dx_so_far", "unrounded", "bounds", "keep", "factors", "dropout", "ddrive", "dinitial", "x_scale"}
    assert later <= {name for program in programs for name in buffers(program.as_text())}


@pytest.mark.parametrize("layer", ["dense", "conv"])
def test_the_saved_epilogues_use_every_buffer(layer):
    text = load_step("epilogues_v1")[0].as_text() + load_step("shifts_v1")[0].as_text()
    calls = [line for line in text.splitlines() if f'"jax_xsmm_{layer}' in line]
    assert {"shift", "scale", "residual", "gate", "product", "dscale", "dresidual", "dgate"} <= buffers(
        "\n".join(calls)
    )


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


def later_buffers(ops):
    """A step that uses each buffer that the handlers gained after their first release, and omits each that they may."""

    def loss(x, table, recurrent_kernel):
        y = ops.dense(x, table.T, activation="tanh")
        units = 2.0 ** np.float32(np.arange(12) % 2 * 70)  # Every other variance overflows.
        y, _ = ops.batch_norm(y[:8, :12] * units)
        y, _ = ops.lstm(y.reshape(2, 4, 12), None, recurrent_kernel)
        return jnp.sin(ops.brgemm(y, y.mT, post_ops=["tanh"])).sum()

    def step(x, table, recurrent_kernel):
        _, final = ops.rnn(x[:6, :3].reshape(2, 3, 3), table[:3, :3], recurrent_kernel[:, :3])
        return jax.value_and_grad(loss, (0, 1, 2))(x, table, recurrent_kernel), final

    return step


def later_inputs():
    shapes = (256, 192), (200, 192), (3, 12)
    return [np.float32(np.sin(np.arange(np.prod(shape)) ** 2 % 1009).reshape(shape) / 3) for shape in shapes]


def serialize_later_buffers():
    return jax.export.export(jax.jit(later_buffers(jx)), disabled_checks=jx.export_checks())(
        *later_inputs()
    ).serialize()


@functools.cache
def load_later_buffers():
    exported = jax.export.deserialize(bytearray(SAVED_LATER_BUFFERS.read_bytes()))
    with jax.enable_x64():
        expected = wide(jax.jit(later_buffers(jx.reference))(*wide(later_inputs())))
    return jax.jit(exported.call).lower(*later_inputs()).compile(), expected


def test_the_saved_step_with_later_buffers_gives_the_right_numbers(backend):
    compiled, expected = load_later_buffers()
    assert_close(compiled(*later_inputs()), expected, TOLERANCE)


def test_the_saved_step_with_later_buffers_uses_them():
    text = load_later_buffers()[0].as_text()
    assert {"ballast", "sums", "scaled_var", "unit", "transposed_kernel", "dtransposed_kernel"} <= buffers(text)
    calls = [line for line in text.splitlines() if '"jax_xsmm_recurrent_forward"' in line]
    assert sorted(tuple(buffers(line) & {"kernel", "h"}) for line in calls) == [("h",), ("kernel",)]
    assert "record" in buffers(text) and "u32[" not in "".join(calls)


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
    assert set(targets(compiled)) == set(targets(load()[0]))
    assert_close(compiled(*inputs()), in_float64(), TOLERANCE)


# The contracts leave the rows open. Here the open axis is also one of several, mapped, or summed over.
BATCHED = {
    "batch_norm": lambda ops, x, kernel: ops.batch_norm(x, kernel[0], residual=x, activation="relu")[0],
    "mapped_batch_norm": lambda ops, x, kernel: jax.vmap(lambda one: ops.batch_norm(one, kernel[0])[0])(x),
    "brgemm": lambda ops, x, kernel: ops.brgemm(x, jnp.broadcast_to(kernel, (x.shape[0], 3, 3))),
}


@pytest.mark.parametrize("name", BATCHED)
def test_an_export_may_leave_the_batch_size_open(kernels, name):
    def gradients(ops):
        return jax.jit(jax.grad(lambda x, kernel: jnp.sin(BATCHED[name](ops, x, kernel)).sum(), (0, 1)))

    kernel, spec = normal(0, 3, 3), jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, 3"), np.float32)
    exported = jax.export.export(gradients(jx), disabled_checks=jx.export_checks())(spec, kernel)
    x = normal(1, 5, 4, 3)
    assert_close(exported.call(x, kernel), gradients(jx.reference)(x, kernel), TOLERANCE)
