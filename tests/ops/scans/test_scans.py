"""`linear_scan` and `selective_scan` against loops in float64 NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, normal, run_native, seeded

import jax_xsmm as jx


def parts(tree):
    return jax.tree.map(lambda array: np.stack([np.real(array), np.imag(array)]), tree)


def linear_oracle(a, b, initial, dh, axis, reverse):
    """The result, and the gradients by JAX's convention, which does not conjugate."""
    own = np.broadcast_to(a, b.shape)
    order = np.s_[:: -1 if reverse else 1]
    decay, drive, dh = (np.moveaxis(np.asarray(one).astype(np.complex128), axis, 0)[order] for one in (own, b, dh))
    states, carried, db = [np.asarray(initial).astype(np.complex128)], 0 * drive[0], np.zeros_like(drive)
    for t in range(len(drive)):
        states.append(decay[t] * states[-1] + drive[t])
    for t in reversed(range(len(drive))):
        db[t] = carried + dh[t]
        carried = decay[t] * db[t]
    h, da, db = (np.moveaxis(one[order], 0, axis) for one in (np.stack(states[1:]), db * np.stack(states[:-1]), db))
    shared = tuple(i for i, size in enumerate((1,) * (b.ndim - a.ndim) + a.shape) if size == 1)
    return h, (da.sum(shared).reshape(a.shape), db, carried)


def check_linear(a, b, axis, reverse, tolerance):
    initial, dh = b.take(0, axis) * 2, b[::-1] + 1

    def step(a, b, initial, dh):
        h, pull = jax.vjp(
            lambda a, b, initial: jx.linear_scan(a, b, initial_state=initial, axis=axis, reverse=reverse), a, b, initial
        )
        return h, pull(dh)

    actual = run_native(step, a, b, initial, dh)
    assert actual[0].dtype == b.dtype
    assert_close(parts(actual), parts(linear_oracle(a, b, initial, dh, axis, reverse)), tolerance)


@seeded(24)
@given(st.data())
def test_linear_scans_of_any_shape(backend, data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 9, 17, 40]), min_size=1, max_size=3))
    axis, dtype = (
        data.draw(st.integers(-len(shape), len(shape) - 1)),
        data.draw(st.sampled_from(["float32", "bfloat16", "complex64"])),
    )
    own = [data.draw(st.sampled_from([size, 1])) for size in shape][data.draw(st.integers(0, len(shape))) :]
    a, b = jnp.tanh(normal(0, *own)), normal(1, *shape)
    if dtype == "complex64":
        a, b = a * jnp.exp(1j * normal(2, *own)), b + 1j * normal(3, *shape)
    check_linear(
        a.astype(dtype), b.astype(dtype), axis, data.draw(st.booleans()), 2e-2 if dtype == "bfloat16" else 1e-5
    )


DECAYS = {
    "zero in places": lambda shape: jnp.maximum(jnp.tanh(normal(0, *shape) + 2), 0),
    "negative": lambda shape: jnp.full(shape, -0.99),
    "underflowing": lambda shape: jnp.full(shape[1:], 0.5),
    "tiny": lambda shape: jnp.full(shape, 1e-30),
    "turning": lambda shape: 0.99 * jnp.exp(1j * normal(0, *shape[1:])),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("decay", DECAYS)
@pytest.mark.parametrize("shape", [(60_000,), (10_000, 12)], ids=["one column", "one vector"])
def test_long_sequences_that_threads_share(decay, shape, backend):
    a = DECAYS[decay](shape)
    check_linear(a, normal(1, *shape).astype(a.dtype), 0, len(decay) % 2 == 0, 1e-4)


def test_decays_whose_product_overflows(backend):
    """The state is 0 for as long as they grow."""
    a, b = np.full(90_000, 2, np.float32), np.zeros(90_000, np.float32)
    a[-9:], b[-9:] = 0.5, 1
    h = jx.linear_scan(a, b)
    np.testing.assert_array_equal(h, np.concatenate([np.zeros(90_000 - 9), 2 - 0.5 ** np.arange(9)]))


def test_a_decay_of_zero_passes_nan_on_as_the_formula_does():
    assert np.isnan(jx.linear_scan(np.float32([1, 0]), np.float32([np.nan, 1]))).all()


def test_a_number_is_not_rounded_to_bfloat16():
    h = jx.linear_scan(0.999, jnp.ones(5000, jnp.bfloat16))
    assert h.dtype == jnp.bfloat16
    assert_close(h, (1 - 0.999 ** np.arange(1, 5001)) / 0.001, 5e-3)


def selective_oracle(x, delta, a, b, c, h, reverse):
    ys = {}
    for t in range(x.shape[-2])[:: -1 if reverse else 1]:
        step, drive = delta[..., t, :, None], x[..., t, :, None] * b[..., t, None, :]
        h = jnp.exp(step * a) * h + step * drive
        ys[t] = (h * c[..., t, None, :]).sum(-1)
    return jnp.stack([ys[t] for t in sorted(ys)], -2), h


def selective_operands(batch, steps, channels, states):
    wide, narrow = (*batch, steps, channels), (*batch, steps, states)
    arrays = normal(0, *wide), abs(normal(1, *wide)) / 9, -abs(normal(2, channels, states)), normal(3, *narrow)
    return *arrays, normal(4, *narrow), normal(5, *batch, channels, states)


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("shape", "reverse"),
    [(((), 1, 1, 1), False), (((2, 3), 5, 19, 3), True), (((), 70, 130, 16), False), (((3,), 33, 48, 17), True)],
)
def test_selective_scans(shape, reverse, backend):
    def step(function, *operands):
        (y, final), pull = jax.vjp(function, *operands)
        return y, final, pull((operands[0] + 1, operands[5] - 1))

    operands = selective_operands(*shape)
    ours = lambda *own: step(lambda *own: jx.selective_scan(*own[:5], initial_state=own[5], reverse=reverse), *own)  # noqa: E731
    actual = run_native(ours, *operands)
    with jax.enable_x64(True):
        expected = step(
            lambda *own: selective_oracle(*own, reverse), *(np.float64(one) for one in map(np.asarray, operands))
        )
    assert_close(actual, expected, 1e-5)


def test_selective_decays_at_the_ends_of_the_range(backend):
    exponents = np.float32([-np.inf, -1e30, -200, -86, -1e-9, 0, 80, 88, 88.7, 88.8, 100, np.inf, np.nan])
    ones = np.ones((1, len(exponents)), np.float32)
    y, _ = jx.selective_scan(0 * ones, ones, exponents[:, None], ones[:, :1], ones[:, :1], initial_state=ones.T)
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(y[0], np.exp(exponents), rtol=1e-6)


def test_selective_types():
    *operands, initial = (one.astype(jnp.bfloat16) for one in selective_operands((), 6, 4, 3))
    y, final = jx.selective_scan(*operands)
    assert (y.dtype, final.dtype) == (jnp.bfloat16, jnp.float32)
    assert jx.selective_scan(*operands, initial_state=initial)[1].dtype == jnp.bfloat16
    assert_close((y, final), selective_oracle(*(one.astype(jnp.float32) for one in operands), 0, False), 5e-3)


@pytest.mark.no_kernel
@pytest.mark.parametrize("empty", range(4))
def test_empty_axes(empty):
    sizes = [0 if axis == empty else 2 for axis in range(4)]
    operands = selective_operands(sizes[:1], *sizes[1:])

    def results(ops):
        def loss(x, delta, a, b, c, initial):
            y, final = ops.selective_scan(x, delta, a, b, c, initial_state=initial)
            return y.sum() + final.sum() + ops.linear_scan(a.sum(1), x, initial_state=initial.sum(2), axis=1).sum()

        return jax.jit(jax.value_and_grad(loss, range(6)))(*operands)

    assert_close(results(jx), results(jx.reference), 1e-5)


X, DELTA, A, B, C, _ = selective_operands((), 6, 4, 3)


@pytest.mark.no_kernel
@pytest.mark.parametrize("ops", [jx, jx.reference], ids=["native", "reference"])
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda ops: ops.linear_scan(A, X), ValueError, "a must broadcast"),
        (lambda ops: ops.linear_scan(X, X, axis=2), ValueError, "axis must be an axis of b"),
        (lambda ops: ops.linear_scan(0.5, 1.0), ValueError, "axis must be an axis of b"),
        (lambda ops: ops.linear_scan(X, X, initial_state=X), ValueError, "initial_state must broadcast"),
        (lambda ops: ops.linear_scan(X, X, initial_state=1j), TypeError, "initial_state is complex"),
        (lambda ops: ops.linear_scan(2, np.arange(3)), TypeError, "a or b must have a floating-point type"),
        (lambda ops: ops.selective_scan(X[0], DELTA, A, B, C), ValueError, "x must have axes"),
        (lambda ops: ops.selective_scan(X, B, A, B, C), ValueError, "delta must have shape"),
        (lambda ops: ops.selective_scan(X, DELTA, A.T, B, C), ValueError, "a must have shape"),
        (lambda ops: ops.selective_scan(X, DELTA, A, B, X), ValueError, "c must have shape"),
        (lambda ops: ops.selective_scan(X, DELTA, A, B, C, initial_state=X), ValueError, "initial_state must have"),
    ],
)
def test_errors_name_the_argument(ops, call, error, message):
    with pytest.raises(error, match=message):
        call(ops)
