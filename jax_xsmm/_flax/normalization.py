"""What the linen and nnx norms have in common."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from jax_xsmm._core.activations import Activation
from jax_xsmm._core.arguments import BFLOAT16, FLOAT32
from jax_xsmm._flax.common import finish, first_reason, fused, on_flax, platform_reason, rewritten_layer
from jax_xsmm._ops.batch_norm.native import batch_norm, batch_statistics
from jax_xsmm._ops.batch_norm.statistics import Statistics, merge_across


def feature_axes(axis: int | Sequence[int], rank: int) -> tuple[int, ...]:
    return tuple(sorted(set(normalize_axis_tuple(axis, rank, "axis", allow_duplicate=True))))


def epsilon_reasons(epsilon: Any) -> dict[str, bool]:
    return {"its epsilon is traced": isinstance(epsilon, jax.core.Tracer), "its epsilon has axes": np.ndim(epsilon) > 0}


def row_norm_layer(
    module: Any, stock: Callable[..., jax.Array], x: Any, mask: Any, activation: Activation, reason: str | None = None
) -> jax.Array:
    reasons = {"it has a mask": mask is not None, "it has an axis_name": module.axis_name is not None}
    if reason := reason or platform_reason() or first_reason(reasons | epsilon_reasons(module.epsilon)):
        return finish(on_flax(module, reason, x, lambda: stock(x, mask=mask)), activation)
    return rewritten_layer(lambda: stock(x), activation)


def normalization_layer(
    module: Any,
    x: jax.Array,
    scale: Any,
    bias: Any,
    *,
    activation: Activation,
    residual: Any,
    mask: Any,
    running: Statistics | None,
    axis_name: Hashable,
    out_dtype: np.dtype,
) -> tuple[jax.Array, Statistics]:
    """Normalises with the running statistics if they are given, and else with the batch's."""
    x = x.astype(BFLOAT16 if x.dtype == out_dtype == BFLOAT16 else FLOAT32)
    axis, mask = feature_axes(module.axis, x.ndim), None if running else mask
    statistics = running
    if running is None and axis_name is not None:
        statistics = merge_across(batch_statistics(x, axis=axis, mask=mask), axis_name, module.axis_index_groups)
    name, remainder = fused(activation)
    options = {"residual": residual, "activation": name, "epsilon": module.epsilon, "axis": axis, "mask": mask}
    y, statistics = batch_norm(x, scale, bias, statistics=statistics, **options)
    return remainder(y.astype(out_dtype)), statistics


def running_average(old: jax.Array, new: jax.Array, count: Any, momentum: float) -> jax.Array:
    """A channel in which nothing was counted keeps its old value."""
    return jnp.where(count > 0, momentum * old + (1 - momentum) * new, old)
