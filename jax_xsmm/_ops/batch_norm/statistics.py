"""Batch statistics, and how those of separate parts of a batch combine."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.export
import jax.numpy as jnp
import numpy as np

from jax_xsmm._core.arguments import FLOAT32, Shape, array, optional
from jax_xsmm._core.sharding import on_auto_axes, spec_of


class Statistics(NamedTuple):
    """Each channel's mean, biased variance and number of values counted: float32 arrays of one shape."""

    mean: jax.Array
    var: jax.Array
    count: jax.Array | None = None  # type: ignore[assignment]  # It hides tuple.count.


jax.export.register_namedtuple_serialization(Statistics, serialized_name="jax_xsmm.Statistics")


def checked_statistics(name: str, statistics: Statistics, shape: Shape | None = None) -> Statistics:
    if not isinstance(statistics, tuple) or len(statistics) not in (2, 3):
        raise TypeError(f"{name} must be a Statistics(mean, var, count), got {type(statistics).__name__}")
    mean, var, count = Statistics(*statistics)
    mean = array(f"{name}.mean", mean, shape)
    return Statistics(mean, array(f"{name}.var", var, mean.shape), optional(f"{name}.count", count, mean.shape))


def squared_magnitude(values: jax.Array) -> jax.Array:
    return (values * values.conj()).real


def large_unit(dtype: np.dtype) -> float:
    """A power of two that brings any difference of two numbers down so far that its square is finite."""
    return 2.0 ** (jnp.finfo(dtype).maxexp // 2 + 1)


@jax.custom_jvp
def _rsqrt(values: jax.Array) -> jax.Array:
    return jax.lax.rsqrt(values)


# JAX's own rule takes the power -1.5, which underflows from 1e25 on.
_rsqrt.defjvps(lambda tangent, inverse, values: -0.5 * inverse * (tangent / values))


def inverse_deviation(var: jax.Array, scaled_var: jax.Array | None, epsilon: float) -> jax.Array:
    """`rsqrt(var + epsilon)`. Where `var` is huge, the variance in `large_unit`s may stand in."""
    if scaled_var is None:
        return _rsqrt(var + epsilon)
    unit = large_unit(var.dtype)
    huge = var > unit
    inverse = _rsqrt(jnp.where(huge, scaled_var + epsilon / unit / unit, var + epsilon))
    return jnp.where(huge, inverse / unit, inverse)


def _merge(parts: Statistics, total: Callable[[jax.Array], jax.Array]) -> Statistics:
    assert parts.count is not None
    count = total(parts.count)
    counted = parts.count > 0
    share = parts.count / jnp.broadcast_to(jnp.where(count > 0, count, 1), counted.shape)

    def average(values: jax.Array) -> jax.Array:
        return total(share * jnp.where(counted, values, 0))

    def offsets_from(centre: jax.Array) -> jax.Array:
        return jnp.where(counted, parts.mean - jnp.broadcast_to(centre, counted.shape), 0)

    # Summing offsets from a first estimate keeps equal means exact, however large they are.
    estimate = jax.lax.stop_gradient(average(parts.mean))
    mean = estimate + average(offsets_from(estimate))
    return Statistics(mean, average(parts.var + squared_magnitude(offsets_from(mean))), count)


def merge_stacked(parts: Statistics) -> Statistics:
    """Merges the parts along the first axis."""
    if len(parts.mean) == 1:
        return jax.tree.map(lambda stacked: stacked[0], parts)
    return _merge(parts, lambda stacked: stacked.sum(0))


def merge_across(part: Statistics, axis_name: Hashable, groups: Any = None) -> Statistics:
    """Merges the parts along a `vmap` or `shard_map` axis, or within groups of its indices."""
    return _merge(part, lambda own: jax.lax.psum(own, axis_name, axis_index_groups=groups))


def merge_statistics(parts: Sequence[Statistics]) -> Statistics:
    """The statistics of a whole batch from those of its parts, weighted by count. All have one shape."""
    if isinstance(parts, Statistics):
        raise TypeError("parts must be a sequence of Statistics, got a single one")
    checked: list[Statistics] = []
    for index, part in enumerate(parts):
        checked.append(checked_statistics(f"parts[{index}]", part, checked[0].mean.shape if checked else None))
        if checked[-1].count is None:
            raise ValueError(f"parts[{index}] has no count, so its weight is unknown")
    if not checked:
        raise ValueError("parts must hold at least one Statistics")

    def stack(*leaves: jax.Array) -> jax.Array:
        # Unlike this, `stack` refuses a mapped and an unmapped part under `spmd_axis_name`.
        return jnp.concatenate([leaf[None] for leaf in leaves]).astype(jnp.result_type(FLOAT32, *leaves))

    spec = jax.P(*spec_of(checked[0].mean))
    return on_auto_axes(lambda parts: merge_stacked(jax.tree.map(stack, *parts)), checked, spec)
