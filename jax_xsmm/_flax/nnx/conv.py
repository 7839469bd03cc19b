"""`Conv` and `ConvTranspose`."""

import functools
from typing import Any

import jax
from flax import nnx

from jax_xsmm._core.activations import Activation
from jax_xsmm._flax import common, windows


class Conv(nnx.Conv):
    """`flax.nnx.Conv`, from `[..., *space, C]` to `[..., *space', features]`, with an optional fused `activation`."""

    fused_activation: Activation = None

    def __init__(self, *sizes: Any, activation: Activation = None, **arguments: Any) -> None:
        super().__init__(*sizes, **arguments)
        common.fused(activation)  # Rejects an unknown name now.
        self.fused_activation = activation

    def __call__(self, inputs: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        stock = functools.partial(super().__call__, inputs, *args, **kwargs)
        return windows.convolution(self, stock, inputs, self.fused_activation)


class ConvTranspose(nnx.ConvTranspose):
    """`flax.nnx.ConvTranspose`, with an optional fused `activation`."""

    fused_activation: Activation = None

    def __init__(self, *sizes: Any, activation: Activation = None, **arguments: Any) -> None:
        super().__init__(*sizes, **arguments)
        common.fused(activation)
        self.fused_activation = activation

    def __call__(self, inputs: jax.Array) -> jax.Array:
        return windows.convolution(self, functools.partial(super().__call__, inputs), inputs, self.fused_activation)
