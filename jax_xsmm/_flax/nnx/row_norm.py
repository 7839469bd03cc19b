"""`LayerNorm`, `RMSNorm` and `GroupNorm`."""

from typing import Any

import jax
from flax import nnx

from jax_xsmm._core.activations import Activation
from jax_xsmm._flax import common
from jax_xsmm._flax.normalization import row_norm_layer


class LayerNorm(nnx.LayerNorm):
    """`flax.nnx.LayerNorm`, with an optional fused `activation`."""

    fused_activation: Activation = None

    def __init__(self, *sizes: Any, activation: Activation = None, **arguments: Any) -> None:
        super().__init__(*sizes, **arguments)
        common.fused(activation)  # Rejects an unknown name now.
        self.fused_activation = activation

    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        return row_norm_layer(self, super().__call__, x, mask, self.fused_activation)


class RMSNorm(nnx.RMSNorm):
    """`flax.nnx.RMSNorm`, with an optional fused `activation`."""

    fused_activation: Activation = None

    def __init__(self, *sizes: Any, activation: Activation = None, **arguments: Any) -> None:
        super().__init__(*sizes, **arguments)
        common.fused(activation)
        self.fused_activation = activation

    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        return row_norm_layer(self, super().__call__, x, mask, self.fused_activation)


class GroupNorm(nnx.GroupNorm):
    """`flax.nnx.GroupNorm`, with an optional fused `activation`."""

    fused_activation: Activation = None

    def __init__(self, *sizes: Any, activation: Activation = None, **arguments: Any) -> None:
        super().__init__(*sizes, **arguments)
        common.fused(activation)
        self.fused_activation = activation

    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        return row_norm_layer(self, super().__call__, x, mask, self.fused_activation)
