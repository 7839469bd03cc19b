"""Under the switch a program gives stock JAX's results, and none that stock JAX runs is refused."""

import jax
import numpy as np
import pytest
from rewrite.checks import assert_alike
from switch.odd_programs import AS_STOCK, LEFT_WITH_A_WARNING, ON_KERNELS

import jax_xsmm as jx
from jax_xsmm import _extension

pytestmark = pytest.mark.smoke


def reaches_kernels(program):
    def results():
        leaves = jax.block_until_ready(jax.tree.leaves(program()))
        return [leaf if isinstance(leaf, jax.Array) else np.asarray(leaf) for leaf in leaves]

    expected = results()
    jx.enable()
    _extension.forget_calls()
    assert_alike(results(), expected)
    return bool(_extension.last_call()[0])


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", ON_KERNELS)
def test_it_reaches_the_kernels(name, warned):
    assert reaches_kernels(ON_KERNELS[name]) and not warned()


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", AS_STOCK)
def test_it_sees_stock_jax(name, warned):
    assert not reaches_kernels(AS_STOCK[name]) and not warned()


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", LEFT_WITH_A_WARNING)
def test_it_is_left_with_one_warning(name, warned):
    assert not reaches_kernels(LEFT_WITH_A_WARNING[name])
    (warning,) = warned()
    assert "stock JAX" in warning and "ran twice" in warning and "side effects" in warning
