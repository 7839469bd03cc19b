"""What the contracts leave to batch norm: mapped masks and axis names, and what its backward pass keeps."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ops.batch_norm.oracle import TRAINING_STEP, Case, apply, assert_agrees, backward, draw, forward, prepare, step
from support import assert_close, normal, on_mesh, run_native, targets, wide

import jax_xsmm as jx

SMOOTH = Case((6, 5, 7), activation="tanh", mask=(6, 5, 1))
FIRST = SMOOTH._replace(shape=(6, 7, 5), axis=1, mask=(6, 1, 5))
EVERYTHING = {"x": 0, "scale": 0, "bias": 0, "residual": 0, "mask": 0}
MEMBERS = 3


def member(array, index):
    """The array of one member of an ensemble: the same values in another order."""
    return np.roll(array, index) * (1 + index) if array.dtype != bool else np.roll(array, index)


@functools.cache
def prepare_ensemble(case, mapped):
    """A step of `vmap` over the `(name, axis)` pairs in `mapped`, and the same as a loop in float64."""
    _, (operands, mask, cotangents), _ = prepare(case)
    axes, arrays = dict(mapped), operands | {"mask": mask}
    members = [arrays | {name: member(arrays[name], index) for name in axes} for index in range(MEMBERS)]
    stacked = arrays | {name: np.stack([one[name] for one in members], axis) for name, axis in axes.items()}
    ensemble = jax.vmap(functools.partial(apply, case), ({name: axes.get(name) for name in operands}, axes.get("mask")))

    def ensemble_step(operands, mask, cotangents):
        results, pull_back = jax.vjp(lambda operands: ensemble(operands, mask), operands)
        return results, pull_back(cotangents)[0]

    mask = stacked.pop("mask")
    arguments = stacked, mask, {name: np.stack([value] * MEMBERS) for name, value in cotangents.items()}
    alone = [(wide({name: one[name] for name in operands}), one["mask"]) for one in members]
    results = jax.tree.map(lambda *parts: np.stack(parts), *(forward(case, *one) for one in alone))
    parts = [backward(case, *one, wide(cotangents)) for one in alone]
    gradients = {name: np.stack([part[name] for part in parts], axes.get(name, 0)) for name in operands}
    gradients = {name: value if name in axes else value.sum(0) for name, value in gradients.items()}
    return jax.jit(ensemble_step).lower(*arguments).compile(), arguments, (results, gradients)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("case", "axes"),
    [
        (SMOOTH, EVERYTHING),
        (SMOOTH._replace(activation="relu"), EVERYTHING),
        (FIRST._replace(activation="relu"), {"x": 0, "residual": 0}),
        (FIRST, {"x": 2, "scale": 1, "residual": -1, "mask": 1}),
        (SMOOTH._replace(shape=(6, 2, 5, 8), axis=(1, -1), mask=(6, 1, 5, 1)), {"x": 0, "bias": 2}),
        *((SMOOTH, {name: 0}) for name in EVERYTHING),
        (SMOOTH._replace(mode="given"), {"x": 0}),
        (SMOOTH._replace(mode="given"), {"mean": 0, "var": 1}),
        (SMOOTH._replace(mode="statistics"), {"x": 1}),
    ],
    ids=str,
)
def test_vmap_keeps_members_apart_in_one_call_per_pass(backend, case, axes):
    compiled, arguments, expected = prepare_ensemble(case, tuple(axes.items()))
    assert_agrees(case, compiled(*arguments), expected)
    calls = targets(compiled)
    assert calls
    assert len(calls) == len(set(calls))
    assert " while(" not in compiled.as_text()


def test_nested_vmap_with_one_axis_synchronised():
    x, scale = normal(0, 2, 3, 6, 7), normal(1, 2, 7)
    synchronised = jax.vmap(functools.partial(jx.batch_norm, axis_name="parts"), (0, None), axis_name="parts")
    y, statistics = run_native(jax.vmap(synchronised), x, scale)
    for index in range(2):
        expected = forward(Case((3, 6, 7), activation=None), wide({"x": x[index], "scale": scale[index]}))
        assert_close(y[index], expected.pop("y"), 1e-5)
        for name, value in expected.items():
            assert_close(getattr(statistics, name)[index], np.stack([value] * 3), 1e-5)


def test_batch_statistics_across_an_axis_with_an_empty_part():
    x, mask = normal(0, 3, 6, 7), np.arange(6)[:, None] < np.reshape([6, 0, 1], (3, 1, 1))
    measure = jax.vmap(lambda x, mask: jx.batch_statistics(x, mask=mask, axis_name="a"), out_axes=None, axis_name="a")
    expected = forward(Case(x.shape, mode="statistics"), {"x": wide(x)}, mask)
    assert_close(run_native(measure, np.where(mask, x, np.nan), mask)._asdict(), expected, 1e-5)


def test_per_member_gradients_are_one_training_step():
    _, (operands, mask, cotangents), _ = prepare(SMOOTH)
    xs = np.stack([member(operands["x"], index) for index in range(MEMBERS)])
    compiled = jax.jit(jax.vmap(lambda x: step(SMOOTH, operands | {"x": x}, mask, cotangents))).lower(xs).compile()
    assert sorted(targets(compiled)) == TRAINING_STEP
    expected = [backward(SMOOTH, wide(operands | {"x": x}), mask, wide(cotangents)) for x in xs]
    assert_close(compiled(xs)[1], jax.tree.map(lambda *parts: np.stack(parts), *expected), 1e-5)


def test_scan_accumulates_statistics_over_chunks():
    case = Case((4, 6, 7), mode="statistics")
    _, (operands, _, cotangents), expected = prepare(case)

    def accumulate(operands):
        def add(total, chunk):
            return jx.merge_statistics([total, jx.batch_statistics(chunk)]), None

        return jax.lax.scan(add, jx.Statistics(*jnp.zeros((3, 7))), operands["x"])[0]._asdict()

    def chunked_step(operands):
        results, pull_back = jax.vjp(accumulate, operands)
        return results, pull_back(cotangents)[0]

    assert_agrees(case, run_native(chunked_step, operands), expected)


@pytest.mark.no_kernel
def test_eval_shape():
    y, statistics = jax.eval_shape(
        functools.partial(jx.batch_norm, axis=(1, -1)), jax.ShapeDtypeStruct((2**20, 4, 2**12, 16), jnp.bfloat16)
    )
    assert (y.shape, y.dtype) == ((2**20, 4, 2**12, 16), jnp.bfloat16)
    assert isinstance(statistics, jx.Statistics)
    assert [(field.shape, field.dtype) for field in statistics] == [((4, 16), jnp.float32)] * 3


@pytest.mark.parametrize(
    "case",
    [
        Case((32, 15, 15, 3)),
        Case((32, 15, 15, 3), fused=("scale", "bias")),
        Case((32, 15, 15, 3), mode="given"),
        Case((2048, 17), dtype="bfloat16"),
        Case((32, 5, 15, 15), 1),
        Case((32, 2, 15, 15, 4), (1, -1), dtype="bfloat16"),
    ],
    ids=str,
)
def test_with_relu_the_backward_pass_keeps_x_the_statistics_and_a_bit_per_element(case):
    operands = jax.device_put(draw(case)[0])
    _, pull_back = jax.vjp(jax.jit(functools.partial(apply, case)), operands)
    kept = {array.unsafe_buffer_pointer(): array.nbytes for array in map(jnp.asarray, jax.tree.leaves(pull_back))}
    bits = case.shape[0] * math.ceil(math.prod(case.shape[1:]) / 8)
    per_channel = 8 * 4 * math.prod(case.channels)  # Scale, bias, statistics and what is derived from them.
    assert sum(kept.values()) <= operands["x"].nbytes + bits + per_channel


def test_a_loss_on_the_returned_statistics_alone():
    x = jax.random.normal(jax.random.key(0), (6, 3))
    dx, dscale = run_native(jax.grad(lambda x, scale: jx.batch_norm(x, scale)[1].var.sum(), (0, 1)), x, jnp.ones(3))
    assert_close(dx, 2 * (x - x.mean(0)) / 6, 1e-5)
    assert not dscale.any()


@pytest.mark.no_kernel
def test_the_gradient_of_an_empty_batch_with_relu_and_a_residual():
    gradient = jax.grad(lambda x: jx.batch_norm(x, residual=x, activation="relu")[0].sum())
    assert gradient(jnp.zeros((0, 3))).shape == (0, 3)


@pytest.mark.no_kernel
def test_strict_promotion_accepts_a_mask_with_a_bfloat16_residual():
    x, mask = normal(0, 5, 2, dtype=jnp.bfloat16), np.array([[1], [0], [1], [1], [1]], bool)
    with jax.numpy_dtype_promotion("strict"):
        y, _ = jax.eval_shape(lambda x: jx.reference.batch_norm(x, residual=x, mask=mask), x)
    assert y.dtype == x.dtype


@pytest.mark.no_kernel
def test_merged_statistics_keep_the_sharding_of_their_channels():
    with on_mesh(jax.sharding.AxisType.Explicit):
        part = jax.device_put(jx.Statistics(*np.asarray(normal(1, 3, 6)) ** 2), jax.P("b"))
        assert list(map(jax.typeof, jx.merge_statistics([part, part]))) == list(map(jax.typeof, part))
