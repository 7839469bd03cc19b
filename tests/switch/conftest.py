import pytest

import jax_xsmm as jx


@pytest.fixture(autouse=True)
def _switch_is_off_afterwards():
    yield
    jx.disable()


@pytest.fixture
def warned(caplog):
    """Lists the warnings of this test, even those that an earlier test has had."""
    from jax_xsmm._rewrite.entry.switch import programs

    programs._told.clear()
    return lambda: [record.getMessage() for record in caplog.records if record.name == "jax_xsmm"]
