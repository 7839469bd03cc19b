"""Batch norm under JAX's transformations, and what its backward pass keeps."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ops.batch_norm.oracle import TRAINING_STEP, Case, apply, assert_agrees, backward, draw, forward, prepare, step
from support import assert_close, normal, run_native, targets, wide

import jax_xsmm as jx

SMOOTH = Case((6, 5, 7), activation="tanh", mask=(6, 5, 1))
FIRST = SMOOTH._replace(shape=(6, 7, 5), axis=1, mask=(6, 1, 5))
EVERYTHING = {"x": 0, "scale": 0, "bias": 0, "residual": 0, "mask": 0}
MEMBERS = 3


def directions(operands):
    return {name: normal(seed, *operand.shape) for seed, (name, operand) in enumerate(operands.items())}


def moved(operands, tangents, distance):
    return {name: wide(operands[name]) + distance * wide(tangents[name]) for name in operands}


def central_difference(function, distance=1e-5):
    return jax.tree.map(lambda ahead, behind: (ahead - behind) / (2 * distance), *map(function, (distance, -distance)))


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


def test_eager_calls():
    case = Case((37, 17))
    _, arguments, expected = prepare(case)
    assert_agrees(case, step(case, *arguments), expected)


@pytest.mark.parametrize("mode", ["together", "given", "merged"])
def test_jvp(mode):
    case = FIRST._replace(mode=mode)
    operands, mask = draw(case)
    tangents = directions(operands)
    push_forward = jax.jit(functools.partial(jax.jvp, lambda operands: apply(case, operands, mask)))
    slopes = central_difference(lambda distance: forward(case, moved(operands, tangents, distance), mask))
    assert_close(push_forward((operands,), (tangents,)), (forward(case, wide(operands), mask), slopes), 1e-5)


@pytest.mark.parametrize("outer", ["forward", "reverse"])
@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_second_derivatives(activation, outer):
    case = SMOOTH._replace(activation=activation)
    _, (operands, mask, cotangents), _ = prepare(case)
    tangents = directions(operands)

    # With y's cotangent in proportion to y, the backward pass is differentiated in all of its arguments.
    def loss(operands):
        results = apply(case, operands, mask)
        return jnp.vdot(results["y"] ** 2 / 2, cotangents["y"]) + jnp.vdot(results["var"], cotangents["var"])

    def exact_gradient(distance):
        point = moved(operands, tangents, distance)
        dy = forward(case, point, mask)["y"] * cotangents["y"]
        return backward(case, point, mask, {"y": dy, "mean": 0, "var": wide(cotangents["var"])})

    def hessian_times_tangents(operands):
        if outer == "forward":
            return jax.jvp(jax.grad(loss), (operands,), (tangents,))[1]
        return jax.vjp(jax.grad(loss), operands)[1](tangents)[0]

    assert_close(jax.jit(hessian_times_tangents)(operands), central_difference(exact_gradient), 1e-5)


def test_hessian():
    case, x, weights = Case((4, 2), activation="silu"), normal(0, 4, 2), normal(1, 4, 2)
    hessian = jax.jit(jax.hessian(lambda x: jnp.vdot(apply(case, {"x": x})["y"], weights)))(x)

    def exact_gradient(direction, distance):
        return backward(case, {"x": wide(x) + distance * direction}, None, {"y": wide(weights), "mean": 0, "var": 0})

    rows = [central_difference(functools.partial(exact_gradient, unit))["x"] for unit in np.eye(8).reshape(8, 4, 2)]
    assert_close(hessian, np.reshape(rows, (4, 2, 4, 2)), 1e-5)


def test_checkpoint():
    _, (operands, mask, cotangents), expected = prepare(SMOOTH)

    def recomputing_step(operands):
        results, pull_back = jax.vjp(jax.checkpoint(lambda operands: apply(SMOOTH, operands, mask)), operands)
        return results, pull_back(cotangents)[0]

    assert_agrees(SMOOTH, run_native(recomputing_step, operands), expected)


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


@pytest.mark.parametrize("activation", [None, "relu"])
def test_mapped_cotangents_stay_apart(activation):
    x, residual = (jax.random.normal(jax.random.key(seed), (5, 3)) for seed in (0, 1))

    def jacobian(library):
        return jax.jacrev(lambda x, r: library.batch_norm(x, residual=r, activation=activation)[0], (0, 1))

    assert_close(run_native(jacobian(jx), x, residual), jacobian(jx.reference)(x, residual), 1e-5)


def test_a_loss_on_the_returned_statistics_alone():
    x = jax.random.normal(jax.random.key(0), (6, 3))
    dx, dscale = run_native(jax.grad(lambda x, scale: jx.batch_norm(x, scale)[1].var.sum(), (0, 1)), x, jnp.ones(3))
    assert_close(dx, 2 * (x - x.mean(0)) / 6, 1e-5)
    assert not dscale.any()


def test_the_gradient_of_an_empty_batch_with_relu_and_a_residual():
    gradient = jax.grad(lambda x: jx.batch_norm(x, residual=x, activation="relu")[0].sum())
    assert gradient(jnp.zeros((0, 3))).shape == (0, 3)
