"""Every operation on a real GPU, given `JAX_PLATFORMS=cuda,cpu`."""

import jax
import pytest
from contracts.cases import fixture_over
from contracts.operations import OPERATIONS, VARIANTS

pytestmark = [pytest.mark.no_kernel, pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")]

case = fixture_over(OPERATIONS + VARIANTS)


def test_values_and_derivatives(case):
    def derivatives(point):
        return jax.jvp(case.value_and_gradient, (point,), (case.direction,))

    actual = jax.jit(derivatives)(case.point)
    assert {device.platform for device in actual[0][0].devices()} == {"gpu"}
    pushed = case.jacobian @ case.direction, case.hessian @ case.direction
    case.assert_close(actual, ((case.value, case.gradient), pushed))
