import jax
import pytest

import jax_xsmm as jx
from jax_xsmm import _extension

jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(params=jx.cpu_info().available)
def backend(request):
    """Runs the test on each backend of this CPU. Compiled programs are shared: the choice is made at each call."""
    default = jx.cpu_info().isa
    _extension.use_isa(request.param)
    yield request.param
    _extension.use_isa(default)
