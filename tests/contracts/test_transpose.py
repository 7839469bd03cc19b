"""A plain product can be transposed without being differentiated, as linear solvers do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, normal, run_native, wide

import jax_xsmm as jx

TOLERANCE = 2e-5
LINEAR = {
    "dense in x": lambda ops, v, w: ops.dense(v, w),
    "dense in the kernel": lambda ops, v, w: ops.dense(w, jx.pack(v) if ops is jx else v),
    "mapped dense": lambda ops, v, w: jax.vmap(ops.dense, (0, None))(v, w),
    "brgemm in a and c": lambda ops, v, w: ops.brgemm(v[None], w[None], v, alpha=0.5, post_ops=[("mul", w)]),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", LINEAR)
def test_a_linear_use_can_be_transposed(backend, name):
    v, w, cotangent = (normal(seed, 4, 4) for seed in range(3))
    actual = run_native(jax.linear_transpose(lambda v: LINEAR[name](jx, v, w), v), cotangent)
    expected = jax.vjp(lambda v: LINEAR[name](jx.reference, v, w), v)[1](cotangent)
    assert_close(actual, expected, TOLERANCE)


@pytest.mark.no_kernel
@pytest.mark.parametrize(
    "function",
    [
        lambda v: jx.dense(v, np.eye(4, dtype="f"), activation="relu"),
        lambda v: jx.dense(v, v),
        lambda v: jx.brgemm(v[None], v[None]),
        lambda v: jx.brgemm(v[None], np.ones((1, 4, 4), "f"), post_ops=[("max", 0.0)]),
        lambda v: jx.batch_norm(v)[0],
        lambda v: jx.rnn(v, *[np.eye(4, dtype="f")] * 2)[0],
    ],
)
def test_transposing_what_is_not_linear_raises(function):
    with pytest.raises(TypeError, match="cannot be transposed"):
        jax.linear_transpose(function, normal(0, 4, 4))(normal(1, 4, 4))


def test_a_layer_serves_in_a_linear_solver_and_in_a_custom_jvp():
    kernel, b = np.eye(6, dtype="f") + normal(0, 6, 6, scale=0.1), normal(1, 6)
    solution = wide(b) @ np.linalg.inv(wide(kernel))

    def solve(b):
        return jax.scipy.sparse.linalg.gmres(lambda v: jx.dense(v, kernel), b, tol=1e-7)[0]

    assert_close(run_native(solve, b), solution, TOLERANCE)
    assert_close(run_native(jax.grad(lambda b: solve(b).sum()), b), np.linalg.inv(wide(kernel)).sum(1), TOLERANCE)

    straight_through = jax.custom_jvp(lambda x: jnp.round(jx.dense(x, kernel)))
    straight_through.defjvps(lambda tangent, _, x: jx.dense(tangent, kernel))
    assert_close(run_native(jax.grad(lambda x: straight_through(x).sum()), b), wide(kernel).sum(1), TOLERANCE)
