"""`mask=` on the recurrent layers, for cells that the kernels know and for others."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx
from rewrite.checks import assert_alike, found, noise
from rewrite.test_libraries import KEY, filled

from jax_xsmm import linen as xnn
from jax_xsmm import nnx as xnnx

X = noise(0, 2, 5, 3)
MASK = np.array([[0, 0, 1, 1, 1], [1, 0, 1, 0, 1]], bool)


def linen_layers(gate_fn):
    halves = [nn.RNN(nn.GRUCell(4, gate_fn=gate_fn)) for _ in range(2)]
    ours, stock = (library.Bidirectional(*halves, return_carry=True) for library in (xnn, nn))
    return ours.apply, stock.apply, filled(stock.init, KEY, X)


def nnx_layers(gate_fn):
    def make(library):
        halves = [nnx.RNN(nnx.GRUCell(3, 4, gate_fn=gate_fn, rngs=nnx.Rngs(0)), rngs=False) for _ in range(2)]
        return library.Bidirectional(*halves, return_carry=True, rngs=False)

    def applying(library):
        graph, _ = nnx.split(nnx.eval_shape(lambda: make(library)))
        return lambda state, x, **flags: nnx.merge(graph, state)(x, rngs=nnx.Rngs(0), **flags)

    return applying(xnnx), applying(nnx), filled(lambda: nnx.state(make(nnx)))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("layers", [linen_layers, nnx_layers])
@pytest.mark.parametrize(
    "gate_fn, native", [(jax.nn.sigmoid, ["gru"] * 2), (jax.nn.hard_sigmoid, [])], ids=["known", "other"]
)
def test_skipped_steps_are_as_if_left_out(layers, gate_fn, native):
    ours, stock, variables = layers(gate_fn)

    def masked(variables):
        carry, y = ours(variables, np.where(MASK[..., None], X, np.nan), mask=MASK)
        return (y**2).sum(), (carry, y[MASK].reshape(2, 3, 8))

    def shortened(variables):
        carry, y = stock(variables, X[MASK].reshape(2, 3, 3))
        return (y**2).sum(), (carry, y)

    assert_alike(*(jax.jit(jax.value_and_grad(one, has_aux=True))(variables) for one in (masked, shortened)))
    assert [name for name in found(masked, variables) if name != "dense"] == native
