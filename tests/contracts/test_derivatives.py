"""Every operation, and every variant of one, in each mode and order of differentiation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contracts.cases import TOLERANCE, fixture_over
from contracts.operations import OPERATIONS, VARIANTS
from support import assert_close, run_native

case = fixture_over(OPERATIONS + VARIANTS)


@pytest.mark.no_kernel
@pytest.mark.sampled(6)
def test_the_right_answers_agree_with_finite_differences(case):
    """The kernels' higher derivatives come from the reference, so it cannot vouch for them alone."""
    ahead, behind = (case.exact(case.point + step * np.float64(case.direction)) for step in (1e-6, -1e-6))
    pushed, _, bent, _ = ((after - before) / 2e-6 for after, before in zip(ahead, behind))
    assert_close((case.jacobian @ case.direction, case.hessian @ case.direction), (pushed, bent), 1e-7)


@pytest.mark.sampled(12)
def test_eager(case):
    results = case.native(*case.operands)
    assert_close(results, case.reference(*case.operands), TOLERANCE)
    case.assert_close(jax.grad(case.loss)(case.point), case.gradient)


@pytest.mark.sampled(4)
def test_jvp_and_linearize(case):
    def forward_modes(point, direction):
        value, linear = jax.linearize(case.function, point)
        (pulled,) = jax.linear_transpose(linear, point)(jnp.cos(value))
        return jax.jvp(case.function, (point,), (direction,)), linear(direction), pulled

    pushed = case.jacobian @ case.direction
    expected = (case.value, pushed), pushed, case.gradient
    case.assert_close(run_native(forward_modes, case.point, case.direction), expected)


@pytest.mark.sampled(3)
def test_jacobians(case):
    actual = run_native(lambda at: (jax.jacfwd(case.function)(at), jax.jacrev(case.function)(at)), case.point)
    case.assert_close(actual, (case.jacobian, case.jacobian))


@pytest.mark.sampled(4)
def test_hessian(case):
    case.assert_close(run_native(jax.hessian(case.loss), case.point), case.hessian)


@pytest.mark.sampled(6)
def test_grad_of_grad(case):
    actual = run_native(jax.grad(lambda point: jax.grad(case.loss)(point) @ case.direction), case.point)
    case.assert_close(actual, case.hessian @ case.direction)


@pytest.mark.sampled(3)
def test_checkpoint(case):
    actual = run_native(jax.value_and_grad(jax.checkpoint(case.loss)), case.point)
    assert_close(actual[0], np.sin(case.value).sum(), TOLERANCE)
    case.assert_close(actual[1], case.gradient)
