"""Every operation under every transformation, against derivatives of `jx.reference` taken once in float64."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from support import assert_close, normal, run_native, wide

import jax_xsmm as jx

TOLERANCE = 2e-5
LENGTHS = np.int32([3, 0, 2])
RESETS = np.array([[0, 1, 0], [1, 0, 0], [0, 0, 1]], bool)
MASK = np.array([[1], [0], [1], [1], [1]], bool)
SPARSE = np.array([[1, 0, -0.5], [0, 0, 0.25]], jnp.bfloat16)
COMPRESSED = jx.compress(SPARSE)


def dense(ops, x, kernel, bias):
    return ops.dense(x, kernel, bias, activation="gelu")


def packed_dense(ops, x, kernel):
    return ops.dense(x, jx.pack(kernel) if ops is jx else kernel, activation="relu")


def compressed_dense(ops, x, bias):
    return ops.dense(x, COMPRESSED if ops is jx else SPARSE, bias, activation="tanh", dtype=np.float32)


def batch_norm(ops, x, scale, bias, residual):
    return ops.batch_norm(x, scale, bias, residual=residual, activation="relu")


def frozen_batch_norm(ops, x, mean, deviation):
    return ops.batch_norm(x, statistics=jx.Statistics(mean, 1 + deviation**2), activation="silu", axis=0)[0]


def batch_statistics(ops, x, other):
    return ops.merge_statistics([ops.batch_statistics(x, mask=MASK), ops.batch_statistics(other)])


def lstm(ops, x, kernel, recurrent, bias, c, h):
    return ops.lstm(x, kernel, recurrent, bias, initial_state=(c, h), lengths=LENGTHS, return_cells=True)


def gru(ops, x, kernel, recurrent, recurrent_bias):
    return ops.gru(x, kernel, recurrent, None, recurrent_bias, resets=RESETS, reverse=True)


def rnn(ops, x, kernel, recurrent):
    return ops.rnn(x, kernel, recurrent, time_major=True)


def brgemm(ops, a, b, c, bias, factor):
    return ops.brgemm(a, b, c, alpha=0.5, beta=2.0, bias=bias, post_ops=["sigmoid", ("mul", factor)])


SHAPES = {
    dense: [(2, 2, 3), (3, 2), (2,)],
    packed_dense: [(4, 3), (3, 2)],
    compressed_dense: [(4, 2), (3,)],
    batch_norm: [(5, 2), (2,), (2,), (5, 2)],
    frozen_batch_norm: [(2, 3), (2,), (2,)],
    batch_statistics: [(5, 2), (3, 2)],
    lstm: [(3, 3, 1), (1, 8), (2, 8), (8,), (3, 2), (3, 2)],
    gru: [(3, 3, 1), (1, 6), (2, 6), (6,)],
    rnn: [(3, 2, 1), (1, 2), (2, 2)],
    brgemm: [(2, 3, 2), (2, 2, 2), (3, 2), (2,), (3, 1)],
}


def as_vector(tree):
    return ravel_pytree(tree)[0]


def loss_of(function):
    return lambda point: jnp.sin(function(point)).sum()


@functools.cache
def prepare(operation):
    """The operation as a map between vectors, so that one Jacobian and one Hessian answer for every derivative."""
    shapes = SHAPES[operation]
    operands = [np.asarray(normal(seed, *shape)) for seed, shape in enumerate(shapes)]
    point = np.concatenate([operand.ravel() for operand in operands])

    def flat(ops, point):
        pieces = jnp.split(point, np.cumsum([operand.size for operand in operands])[:-1])
        return as_vector(operation(ops, *map(jnp.reshape, pieces, shapes)))

    exact, native = functools.partial(flat, jx.reference), functools.partial(flat, jx)
    with jax.enable_x64():
        derivatives = jax.jit(lambda at: (exact(at), jax.jacfwd(exact)(at), jax.hessian(loss_of(exact))(at)))
        value, jacobian, hessian = wide(derivatives(wide(point)))
    return SimpleNamespace(
        operands=operands,
        native=functools.partial(operation, jx),
        reference=jax.jit(functools.partial(operation, jx.reference)),
        point=point,
        direction=np.asarray(normal(9, point.size)),
        function=native,
        loss=loss_of(native),
        value=value,
        jacobian=jacobian,
        gradient=np.cos(value) @ jacobian,
        hessian=hessian,
    )


@pytest.fixture(params=SHAPES, ids=lambda operation: operation.__name__)
def case(request):
    return prepare(request.param)


def value_and_gradient(case):
    return lambda point: (case.function(point), jax.grad(case.loss)(point))


def test_eager(case):
    assert_close(case.native(*case.operands), case.reference(*case.operands), TOLERANCE)
    assert_close(jax.grad(case.loss)(case.point), case.gradient, TOLERANCE)


def test_disable_jit(case):
    with jax.disable_jit():
        assert_close(value_and_gradient(case)(case.point), (case.value, case.gradient), TOLERANCE)


def test_debug_nans_finds_none(case):
    with jax.debug_nans(), jax.debug_infs():
        assert_close(value_and_gradient(case)(case.point), (case.value, case.gradient), TOLERANCE)


def test_debug_nans_finds_a_real_one(case):
    spoilt = [np.full_like(operand, np.nan) for operand in case.operands]
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        jax.block_until_ready(jax.jit(case.native)(*spoilt))


def test_jit_and_grad(case):
    assert_close(run_native(value_and_gradient(case), case.point), (case.value, case.gradient), TOLERANCE)


def test_x64_leaves_float32_native(case):
    with jax.enable_x64():
        actual = run_native(value_and_gradient(case), case.point)
    assert [array.dtype for array in actual] == [np.float32] * 2
    assert_close(actual, (case.value, case.gradient), TOLERANCE)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_strict_settings_accept_every_rule(case, dtype):
    def both_modes(*operands):
        results, pullback = jax.vjp(case.native, *operands)
        return pullback(results), jax.jvp(case.native, operands, operands)

    operands = [operand.astype(dtype) for operand in case.operands]
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.check_tracer_leaks():
        lowered = jax.jit(both_modes).lower(*operands)
    assert "jax_xsmm_" in lowered.as_text()


def test_strict_promotion_accepts_a_mask_with_a_bfloat16_residual():
    x = normal(0, 5, 2, dtype=jnp.bfloat16)
    with jax.numpy_dtype_promotion("strict"):
        y, _ = jax.eval_shape(lambda x: jx.reference.batch_norm(x, residual=x, mask=MASK), x)
    assert y.dtype == x.dtype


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


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("manual", [True, False], ids=["shard_map", "sharded_jit"])
def test_each_device_has_data_of_its_own(case, manual, kind):
    data, *others = case.operands
    datas = np.stack([data, 1 - data, 2 * data, -data])

    def losses(function, datas, others):
        return jax.vmap(lambda data: jnp.sin(as_vector(function(data, *others))).sum())(datas)

    expected = jax.jit(jax.grad(lambda *operands: losses(case.reference, *operands).sum(), (0, 1)))(datas, others)
    with jax.set_mesh(jax.make_mesh((4,), ("a",), (kind,))):
        native = functools.partial(losses, case.native)
        native = jax.shard_map(native, in_specs=(jax.P("a"), jax.P()), out_specs=jax.P("a")) if manual else native
        gradients = jax.grad(lambda *operands: native(*operands).sum(), (0, 1))
        actual = run_native(gradients, jax.device_put(datas, jax.P("a")), others)
    assert_close(actual, expected, TOLERANCE)


def test_jvp_and_linearize(case):
    def forward_modes(point, direction):
        value, linear = jax.linearize(case.function, point)
        (pulled,) = jax.linear_transpose(linear, point)(jnp.cos(value))
        return jax.jvp(case.function, (point,), (direction,)), linear(direction), pulled

    pushed = case.jacobian @ case.direction
    expected = (case.value, pushed), pushed, case.gradient
    assert_close(run_native(forward_modes, case.point, case.direction), expected, TOLERANCE)


def test_jacobians(case):
    actual = run_native(lambda at: (jax.jacfwd(case.function)(at), jax.jacrev(case.function)(at)), case.point)
    assert_close(actual, (case.jacobian, case.jacobian), TOLERANCE)


def test_hessian(case):
    assert_close(run_native(jax.hessian(case.loss), case.point), case.hessian, TOLERANCE)


def test_grad_of_grad(case):
    actual = run_native(jax.grad(lambda point: jax.grad(case.loss)(point) @ case.direction), case.point)
    assert_close(actual, case.hessian @ case.direction, TOLERANCE)


def test_a_pullback_can_be_transposed(case):
    def push(point, direction):
        value, pullback = jax.vjp(case.function, point)
        return value, *jax.linear_transpose(pullback, value)((direction,))

    assert_close(run_native(push, case.point, case.direction), (case.value, case.jacobian @ case.direction), TOLERANCE)


def test_checkpoint(case):
    assert_close(run_native(jax.grad(jax.checkpoint(case.loss)), case.point), case.gradient, TOLERANCE)


def test_grad_of_scan(case):
    def total(points):
        return jax.lax.scan(lambda total, point: (total + case.loss(point), None), 0.0, points)[0]

    actual = run_native(jax.value_and_grad(total), np.stack([case.point] * 2))
    assert_close(actual, (2 * np.sin(case.value).sum(), np.stack([case.gradient] * 2)), TOLERANCE)


def test_donation(case):
    def step(*operands):
        return jax.grad(lambda operands: jnp.sin(as_vector(case.native(*operands))).sum())(operands)

    donated = [jnp.array(operand) for operand in case.operands]
    gradients = jax.jit(step, donate_argnums=range(len(donated)))(*donated)
    assert donated[0].is_deleted()
    assert_close(as_vector(gradients), case.gradient, TOLERANCE)


def test_eval_shape(case):
    actual, expected = (jax.eval_shape(function, *case.operands) for function in (case.native, case.reference))
    assert actual == expected


def test_export_and_serialize(case):
    exported = jax.export.export(jax.jit(case.function), disabled_checks=jx.export_checks())(case.point)
    restored = jax.export.deserialize(exported.serialize(vjp_order=1))
    actual = run_native(lambda point: (restored.call(point), jax.grad(loss_of(restored.call))(point)), case.point)
    assert_close(actual, (case.value, case.gradient), TOLERANCE)
