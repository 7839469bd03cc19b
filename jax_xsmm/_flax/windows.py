"""Convolutions and pools: Flax's own code, through `accelerate`'s patterns.

So every padding, mask and layout that Flax has means what it does there.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax

from jax_xsmm._core.activations import Activation
from jax_xsmm._flax import common
from jax_xsmm._rewrite.entry.accelerate import run_rewritten


def convolution(module: Any, stock: Callable[[], jax.Array], inputs: Any, activation: Activation) -> jax.Array:
    function = getattr(module, "conv_general_dilated", None)
    custom = getattr(module, "conv_general_dilated_cls", None) or function not in (None, jax.lax.conv_general_dilated)
    if reason := common.reason_to_stand_aside() or (custom and "its conv_general_dilated is custom"):
        return common.finish(common.on_flax(module, reason, inputs, stock), activation)
    return common.rewritten_layer(stock, activation)


def _pooled(stock: Callable[..., jax.Array], *args: Any) -> jax.Array:
    return stock(*args) if common.platform_reason() else run_rewritten(functools.partial(stock, *args))


def max_pool(
    inputs: jax.Array, window_shape: Sequence[int], strides: Sequence[int] | None = None, padding: Any = "VALID"
) -> jax.Array:
    """`flax.linen.max_pool`, on the kernels."""
    return _pooled(nn.max_pool, inputs, window_shape, strides, padding)


def avg_pool(
    inputs: jax.Array,
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: Any = "VALID",
    count_include_pad: bool = True,
) -> jax.Array:
    """`flax.linen.avg_pool`, on the kernels."""
    return _pooled(nn.avg_pool, inputs, window_shape, strides, padding, count_include_pad)
