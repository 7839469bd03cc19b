"""Every operation under JAX's other transformations and settings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contracts.cases import TOLERANCE, as_vector, fixture_over, loss_of
from contracts.operations import OPERATIONS
from support import assert_close, run_native, targets, wide

import jax_xsmm as jx

pytestmark = pytest.mark.sampled(3)
case = fixture_over(OPERATIONS)


@pytest.mark.sampled(6)
def test_disable_jit(case):
    with jax.disable_jit():
        case.assert_close(case.value_and_gradient(case.point), (case.value, case.gradient))


@pytest.mark.sampled(6)
def test_debug_nans_finds_none(case):
    with jax.debug_nans(), jax.debug_infs():
        case.assert_close(case.value_and_gradient(case.point), (case.value, case.gradient))


def test_debug_nans_finds_a_real_one(case):
    spoilt = [np.full_like(operand, np.nan) for operand in case.operands]
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        jax.block_until_ready(jax.jit(case.native)(*spoilt))


def test_jit_and_grad(backend, case):
    case.assert_close(case.compiled(case.point), (case.value, case.gradient))


def test_x64_leaves_float32_native(case):
    with jax.enable_x64():
        actual = run_native(case.value_and_gradient, case.point)
    assert [array.dtype for array in actual] == [np.float32] * 2
    case.assert_close(actual, (case.value, case.gradient))


@pytest.mark.sampled(6)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.no_kernel
def test_strict_settings_accept_every_rule(case, dtype):
    def both_modes(*operands):
        results, pullback = jax.vjp(case.native, *operands)
        return pullback(results), jax.jvp(case.native, operands, operands)

    operands = [operand.astype(dtype) for operand in case.operands]
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.check_tracer_leaks():
        lowered = jax.jit(both_modes).lower(*operands)
    assert "jax_xsmm_" in lowered.as_text()


def test_nested_vmap(case):
    """The inner map is over the last axis of the data alone, and the outer one over everything else."""
    data, *others = case.operands
    datas = np.stack([data, 1 - data, 2 * data], axis=-1)
    stacked = [np.stack([other, -other]) for other in others]
    inner = jax.vmap(case.native, (-1, *[None] * len(others)))
    actual = run_native(jax.vmap(inner, (None, *[0] * len(others))), datas, *stacked)
    for i, j in np.ndindex(2, 3):
        expected = case.reference(datas[..., j], *(other[i] for other in stacked))
        assert_close(jax.tree.map(lambda array, at=(i, j): array[at], wide(actual)), expected, TOLERANCE)


@pytest.mark.sampled(6)
def test_gradients_per_example_take_one_call_per_pass_and_have_a_gradient(case):
    data, *others = case.operands
    datas = np.stack([data, 1 - data, 2 * data])

    def per_example(datas, others):
        gradients = jax.grad(lambda operands: loss_of(case.native)(*operands))
        return jax.vmap(lambda data: as_vector(gradients([data, *others])))(datas)

    _, _, gradients, hessians = zip(*(case.exact(np.append(one, case.point[data.size :])) for one in datas))
    compiled = jax.jit(per_example).lower(datas, others).compile()
    case.assert_close(list(wide(compiled(datas, others))), list(gradients))
    assert sorted(targets(compiled)) == sorted(targets(jax.jit(jax.grad(case.loss)).lower(case.point).compile()))
    assert " while(" not in compiled.as_text()

    bent = np.array([hessian @ gradient for hessian, gradient in zip(hessians, gradients)])
    norm = jax.grad(lambda *arrays: (per_example(*arrays) ** 2).sum() / 2, (0, 1))
    of_data, of_others = wide(run_native(norm, datas, others))
    assert_close(of_data, bent[:, : data.size].reshape(datas.shape), TOLERANCE)
    case.assert_close(np.concatenate([of_data.sum(0), *of_others], axis=None), bent.sum(0))


def test_a_pullback_can_be_transposed(case):
    def push(point, direction):
        value, pullback = jax.vjp(case.function, point)
        return value, *jax.linear_transpose(pullback, value)((direction,))

    case.assert_close(run_native(push, case.point, case.direction), (case.value, case.jacobian @ case.direction))


def test_grad_of_scan(case):
    def total(points):
        return jax.lax.scan(lambda total, point: (total + case.loss(point), None), 0.0, points)[0]

    actual = run_native(jax.value_and_grad(total), np.stack([case.point] * 2))
    assert_close(actual, (2 * np.sin(case.value).sum(), np.stack([case.gradient] * 2)), TOLERANCE)


def test_grad_of_a_scan_of_checkpoints_that_feed_the_carry(case):
    stride = case.direction / 64

    def total(point):
        def step(point, _):
            loss = case.loss(point)
            return point + loss * stride, loss

        return jax.lax.scan(jax.checkpoint(step), point, length=2)[1].sum()

    _, _, later, _ = case.exact(case.point + np.sin(case.value).sum() * stride)
    case.assert_close(run_native(jax.grad(total), case.point), later + (1 + later @ stride) * case.gradient)


def test_donation(case):
    def step(*operands):
        return jax.grad(lambda operands: jnp.sin(as_vector(case.native(*operands))).sum())(operands)

    donated = [jnp.array(operand) for operand in case.operands]
    gradients = jax.jit(step, donate_argnums=range(len(donated)))(*donated)
    assert donated[0].is_deleted()
    case.assert_close(as_vector(gradients), case.gradient)


@pytest.mark.no_kernel
def test_eval_shape(case):
    actual, expected = (jax.eval_shape(function, *case.operands) for function in (case.native, case.reference))
    assert actual == expected


def test_export_and_serialize(case):
    exported = jax.export.export(jax.jit(case.function), disabled_checks=jx.export_checks())(case.point)
    restored = jax.export.deserialize(exported.serialize(vjp_order=1))
    actual = run_native(lambda point: (restored.call(point), jax.grad(loss_of(restored.call))(point)), case.point)
    case.assert_close(actual, (case.value, case.gradient))


def test_an_export_may_leave_the_number_of_rows_open(case):
    gradients = jax.jit(jax.grad(lambda operands: loss_of(case.native)(*operands)))
    specs = [jax.ShapeDtypeStruct(shape, np.float32) for shape in case.entry.sized(*jax.export.symbolic_shape("n"))]
    exported = jax.export.export(gradients, disabled_checks=jx.export_checks())(specs)
    case.assert_close(np.concatenate(wide(run_native(exported.call, case.operands)), axis=None), case.gradient)


@pytest.mark.sampled(6)
@pytest.mark.no_kernel
def test_other_platforms_get_the_same_results_from_plain_jax(case):
    """With the check of its platform disabled, what was lowered for a TPU runs here. A GPU's `cumsum` would not."""
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    export = jax.export.export(jax.jit(case.value_and_gradient), platforms=["tpu"], disabled_checks=anywhere)
    compiled = jax.jit(export(case.point).call).lower(case.point).compile()
    assert not targets(compiled)
    case.assert_close(compiled(case.point), (case.value, case.gradient))


@pytest.mark.no_kernel
def test_explain_finds_only_kernels(case):
    entries = jx.explain(case.native, *case.operands)
    assert entries and all(entry.native for entry in entries)
