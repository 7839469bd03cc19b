"""Batch norm's values and gradients against float64, in every mode, layout and fusion."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ops.batch_norm.oracle import (
    ACTIVATIONS,
    MODES,
    TRAINING_STEP,
    Case,
    apply,
    backward,
    check,
    draw,
    draw_cotangents,
    forward,
    prepare,
    step,
)
from support import assert_close, normal, seeded, targets, wide

import jax_xsmm as jx

both_types = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])

LAST, FIRST, BLOCKED = Case((5, 3, 7, 19)), Case((5, 19, 3, 7), 1), Case((5, 2, 3, 7, 16), (1, -1))
LAYOUTS = [
    *(Case((rows, channels)) for rows, channels in [(301, 1), (301, 3), (37, 17), (37, 100), (9, 2048)]),
    *(Case((4, channels, 5, 7), 1) for channels in (1, 3, 17, 100)),
    Case((9, 2048, 1, 1), 1),
    Case((5, 2048, 2), 1),
    Case((6, 17, 3), 1),
    Case((1, 3, 61, 67), 1),
    *(Case((3, 3, 5, 7, width), (1, -1)) for width in (3, 8, 16, 40)),
    Case((5, 3, 1, 1, 16), (1, -1)),
    Case((2, 2, 33, 35, 5), (1, -1)),
    Case((7, 45), 0),
    Case((6, 5, 9, 7), -2),
    Case((21, 3, 7), (1, 2)),
    Case((3, 11, 5, 6), (0, 2)),
    Case((3, 2, 4, 3, 5, 7), (-1, 1, 3)),
    Case((9, 11), ()),
]
# Each has enough work for several threads, and only some of the ways to split it.
LARGE = [
    Case((100_003, 3)),
    Case((3001, 100), mask=(3001, 1)),
    Case((151, 2048), dtype="bfloat16"),
    Case((1, 1, 547, 549), 1),
    Case((3, 3, 181, 183), 1, dtype="bfloat16", mask=(3, 1, 181, 183)),
    Case((7, 1001, 7, 7), 1, activation="silu"),
    Case((3, 3, 45, 47, 16), (1, -1)),
    Case((3001, 101), mode="given"),
]
MASKS = [
    *(LAST._replace(mask=shape) for shape in [(), (19,), (5, 1, 1, 1), (5, 3, 7, 1), (3, 1, 19), LAST.shape]),
    *(FIRST._replace(mask=shape) for shape in [(7,), (19, 1, 1), (5, 1, 3, 7), FIRST.shape]),
    *(BLOCKED._replace(mask=shape) for shape in [(5, 1, 3, 7, 1), (2, 1, 1, 16), BLOCKED.shape]),
    Case((8, 37, 3), mask=(8, 37, 1)),
]


@pytest.mark.sampled(4)
@both_types
@pytest.mark.parametrize("case", LAYOUTS, ids=str)
def test_layouts(backend, case, dtype):
    check(case._replace(dtype=dtype))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("case", LARGE, ids=str)
def test_sizes_that_are_split_over_threads(backend, case):
    check(case)


@pytest.mark.sampled(4)
@both_types
@pytest.mark.parametrize("case", [LAST, FIRST, BLOCKED], ids=["last", "first", "blocked"])
@pytest.mark.parametrize("mode", MODES)
def test_modes(backend, mode, case, dtype):
    check(case._replace(mode=mode, dtype=dtype))


@pytest.mark.parametrize("mode", MODES)
def test_modes_weigh_masked_parts_by_their_counts(backend, mode):
    check(LAST._replace(mode=mode, mask=(5, 3, 1, 19)))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("mode", ["together", "given"])
@pytest.mark.parametrize("chosen", list(itertools.product([False, True], repeat=3)), ids=str)
def test_any_mix_of_scale_bias_and_residual(backend, chosen, mode):
    check(LAST._replace(mode=mode, fused=tuple(itertools.compress(LAST.fused, chosen))))


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "case",
    [LAST, FIRST._replace(dtype="bfloat16", fused=("scale", "bias")), BLOCKED._replace(mode="given")],
    ids=["last", "first", "blocked"],
)
@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name != "relu"])
def test_activations(backend, activation, case):
    check(case._replace(activation=activation))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("case", MASKS, ids=str)
def test_masks(backend, case):
    check(case)


@pytest.mark.parametrize("epsilon", [0.0, 0.5])
def test_epsilon(backend, epsilon):
    check(LAST._replace(epsilon=epsilon))


@st.composite
def cases(choose):
    shape = tuple(choose(st.lists(st.sampled_from([2, 3, 5, 1, 8, 17]), min_size=1, max_size=4)))
    axes = tuple(choose(st.lists(st.sampled_from(range(len(shape))), unique=True)))
    return Case(
        shape,
        axes,
        mode=choose(st.sampled_from(MODES[:3] if 0 in axes else MODES)),
        fused=tuple(name for name in LAST.fused if choose(st.booleans())),
        activation=choose(st.sampled_from(list(ACTIVATIONS))),
        mask=choose(st.none() | st.tuples(*(st.sampled_from([size, 1]) for size in shape))),
        dtype=choose(st.sampled_from(["float32", "bfloat16"])),
        epsilon=1.0,  # With one or two values in a channel, a small epsilon magnifies every rounding error.
    )


@seeded(examples=25)
@given(case=cases())
def test_random_cases(backend, case):
    check(case)


def test_any_partition_merges_to_the_statistics_of_the_whole(backend):
    case = Case((40, 3), mode="statistics")

    @seeded(examples=50)
    @given(st.lists(st.integers(0, 2), min_size=40, max_size=40), st.floats(-1e3, 1e3), st.permutations(range(3)))
    def merges(owners, centre, order):
        x = np.float32(centre + wide(normal(0, *case.shape, scale=100)))
        parts = [jx.batch_statistics(x, mask=np.equal(owners, owner)[:, None]) for owner in order]
        merged = jx.merge_statistics([jx.merge_statistics(parts[:2]), parts[2]])
        expected = forward(case, {"x": wide(x)})
        np.testing.assert_allclose(merged.mean, expected["mean"], rtol=1e-6, atol=1e-4)
        np.testing.assert_allclose(merged.var, expected["var"], rtol=1e-5)
        np.testing.assert_array_equal(merged.count, 40)

    merges()


@pytest.mark.no_kernel
@pytest.mark.parametrize("case", [LAST, FIRST, BLOCKED], ids=["last", "first", "blocked"])
def test_a_training_step_is_four_calls_in_place(case):
    compiled, (operands, _, _), _ = prepare(case)
    assert sorted(targets(compiled)) == TRAINING_STEP
    assert " transpose(" not in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < operands["x"].nbytes


@pytest.mark.no_kernel
@pytest.mark.parametrize(("mode", "target"), [("given", "batch_normalize"), ("statistics", "batch_statistics")])
def test_half_of_the_work_is_one_call(mode, target):
    case = LAST._replace(mode=mode)
    assert targets(jax.jit(functools.partial(apply, case)).lower(*draw(case)).compile()) == [target]


@pytest.mark.parametrize("name", ["x", "scale", "bias", "residual", "mean", "var"])
def test_one_gradient_alone(name):
    case = LAST._replace(mode="given") if name in ("mean", "var") else LAST
    _, (operands, _, cotangents), (_, expected) = prepare(case)

    def gradient(operand):
        return jax.vjp(lambda operand: apply(case, operands | {name: operand}), operand)[1](cotangents)[0]

    assert_close(jax.jit(gradient)(operands[name]), expected[name], 1e-5)


@pytest.mark.parametrize("name", ["y", "mean", "var", "count"])
def test_a_loss_on_one_result_alone(name):
    _, (operands, _, cotangents), _ = prepare(LAST)
    gradients = jax.jit(jax.grad(lambda operands: jnp.vdot(apply(LAST, operands)[name], cotangents[name])))(operands)
    others_zero = {other: value * (other == name) for other, value in wide(cotangents).items()}
    assert_close(gradients, backward(LAST, wide(operands), None, others_zero), 1e-5)


def test_operands_of_other_types_are_not_rounded_and_get_gradients_of_their_own():
    case = LAST._replace(dtype="bfloat16", activation="tanh")
    operands, _ = draw(case)
    operands |= {"scale": operands["scale"].astype("bfloat16"), "bias": operands["bias"].astype("float16")}
    cotangents = draw_cotangents(case, operands, None)
    results, gradients = jax.jit(functools.partial(step, case))(operands, None, cotangents)
    assert jax.tree.map(jnp.result_type, gradients) == jax.tree.map(jnp.result_type, operands)
    assert_close(results, forward(case, wide(operands)), 2**-8)
    assert_close(gradients, backward(case, wide(operands), None, wide(cotangents)), 3 * 2**-8)


@pytest.mark.no_kernel
@pytest.mark.parametrize(
    ("dtype", "statistics_type", "tolerance"),
    [("float16", "float32", 2**-10), ("float64", "float64", 1e-13), ("complex64", "complex64", 1e-5)],
)
def test_other_types_run_in_plain_jax_and_keep_their_width(dtype, statistics_type, tolerance):
    case = FIRST._replace(dtype=dtype, activation=None)
    operands, _ = draw(case)
    if dtype == "complex64":
        operands["x"] += 1j * operands["residual"]
    with jax.enable_x64(True):
        compiled = jax.jit(functools.partial(apply, case)).lower(operands).compile()
        results = jax.device_get(compiled(operands))
    assert not targets(compiled)
    assert (results["y"].dtype, results["mean"].dtype) == (dtype, statistics_type)
    for name, expected in forward(case, jax.tree.map(np.complex128, operands)).items():
        np.testing.assert_allclose(results[name], expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.no_kernel
@pytest.mark.parametrize(
    ("mode", "activation"), list(zip(MODES, ["gelu", "silu", None, "relu", "sigmoid"], strict=True))
)
def test_the_reference_agrees_with_float64(mode, activation):
    check(BLOCKED._replace(mode=mode, activation=activation, mask=(5, 1, 3, 7, 1)), jx.reference)


@pytest.mark.no_kernel
@pytest.mark.parametrize("mode", MODES[:3])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_oracle_agrees_with_finite_differences(activation, mode):
    case = Case((4, 2, 5, 3), (1, -1), mode, activation=activation, mask=(4, 1, 5, 1))
    operands, mask = draw(case)
    operands, cotangents = wide((operands, draw_cotangents(case, operands, mask)))

    def loss(name, change):
        results = forward(case, operands | {name: operands[name] + change}, mask)
        return sum(np.vdot(results[result], cotangents[result]) for result in results)

    for name, gradient in backward(case, operands, mask, cotangents).items():
        change = 1e-6 * np.random.default_rng(2).normal(size=gradient.shape)
        assert (loss(name, change) - loss(name, -change)) / 2 == pytest.approx(np.vdot(gradient, change), rel=1e-6)
