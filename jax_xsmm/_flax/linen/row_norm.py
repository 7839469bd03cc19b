"""`LayerNorm`, `RMSNorm` and `GroupNorm`."""

from typing import Any

import flax.linen as nn
import jax

from jax_xsmm._core.activations import Activation
from jax_xsmm._flax.linen.module import Stock, fused_activation, reason_to_change_variables, unwrapped
from jax_xsmm._flax.normalization import row_norm_layer


def run_row_norm(module: Any, stock: Stock, x: Any, *, mask: Any = None, activation: Activation = None) -> jax.Array:
    used = (name for name in ("scale", "bias") if getattr(module, f"use_{name}", False))
    return row_norm_layer(module, stock, x, mask, activation, reason_to_change_variables(module, *used))


class LayerNorm(nn.LayerNorm):
    """`flax.linen.LayerNorm`, with an optional fused `activation`."""

    activation: Activation = None

    @nn.compact
    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        stock, activation = unwrapped(super().__call__), fused_activation(self, LayerNorm)
        return run_row_norm(self, stock, x, mask=mask, activation=activation)


class RMSNorm(nn.RMSNorm):
    """`flax.linen.RMSNorm`, with an optional fused `activation`."""

    activation: Activation = None

    @nn.compact
    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        stock, activation = unwrapped(super().__call__), fused_activation(self, RMSNorm)
        return run_row_norm(self, stock, x, mask=mask, activation=activation)


class GroupNorm(nn.GroupNorm):
    """`flax.linen.GroupNorm`, with an optional fused `activation`."""

    activation: Activation = None

    @nn.compact
    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        stock, activation = unwrapped(super().__call__), fused_activation(self, GroupNorm)
        return run_row_norm(self, stock, x, mask=mask, activation=activation)
