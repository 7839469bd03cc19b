"""`Conv` and `ConvTranspose`."""

from typing import Any

import flax.linen as nn
import jax

from jax_xsmm._core.activations import Activation
from jax_xsmm._flax import common, windows
from jax_xsmm._flax.linen.module import Stock, fused_activation, reason_to_change_variables, unwrapped


def run_conv(module: Any, stock: Stock, inputs: jax.Array, *, activation: Activation = None) -> jax.Array:
    if reason := reason_to_change_variables(module, "kernel"):
        y = common.on_flax(module, reason, inputs, lambda: stock(inputs))
        return common.finish(y, activation)
    return windows.convolution(module, lambda: stock(inputs), inputs, activation)


class Conv(nn.Conv):
    """`flax.linen.Conv`, from `[..., *space, C]` to `[..., *space', features]`, with an optional fused `activation`."""

    activation: Activation = None

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        return run_conv(self, unwrapped(super().__call__), inputs, activation=fused_activation(self, Conv))


class ConvTranspose(nn.ConvTranspose):
    """`flax.linen.ConvTranspose`, with an optional fused `activation`."""

    activation: Activation = None

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        return run_conv(self, unwrapped(super().__call__), inputs, activation=fused_activation(self, ConvTranspose))
