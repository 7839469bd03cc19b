"""Batch normalisation: its arguments and its equations."""

import dataclasses
import operator
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_xsmm import _activations, _arguments
from jax_xsmm._activations import Activation
from jax_xsmm._arguments import static
from jax_xsmm._sharding import on_auto_axes, spec_of
from jax_xsmm._statistics import Statistics, checked_statistics, merge_across, squared_magnitude

Axis = int | Sequence[int]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    x: jax.Array
    mask: jax.Array | None
    axes: tuple[int, ...] = static()  # The channel axes, in the order that they have in x.

    @property
    def channels(self) -> tuple[int, ...]:
        return tuple(self.x.shape[axis] for axis in self.axes)

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(self.x.ndim) if axis not in self.axes)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layer:
    batch: Batch
    scale: jax.Array | None
    bias: jax.Array | None
    residual: jax.Array | None
    statistics: Statistics | None
    activation: str | None = static()
    epsilon: float = static()


def checked_batch(x: ArrayLike, axis: Axis, mask: ArrayLike | None) -> Batch:
    x = _arguments.array("x", x)
    _arguments.float_type("x", x.dtype)
    try:
        given = [operator.index(one) for one in np.atleast_1d(np.array(axis, object))]
    except TypeError as error:
        raise TypeError(f"axis must be an integer or a sequence of integers, got {axis!r}") from error
    if not all(-x.ndim <= one < x.ndim for one in given):
        raise ValueError(f"axis {axis} is out of range for x of shape {x.shape}")
    axes = tuple(sorted({one % x.ndim for one in given}))
    if len(axes) < len(given):
        raise ValueError(f"axis {axis} repeats an axis of x, whose shape is {x.shape}")
    if mask is not None:
        mask = jax.lax.broadcast_to_rank(_arguments.broadcastable("mask", mask, x.shape).astype(bool), x.ndim)
    return Batch(x, mask, axes)


def checked(
    batch: Batch,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    residual: ArrayLike | None,
    activation: Activation,
    epsilon: float,
    statistics: Statistics | None,
) -> Layer:
    scale = _arguments.optional("scale", scale, batch.channels)
    bias = _arguments.optional("bias", bias, batch.channels)
    residual = _arguments.optional("residual", residual, batch.x.shape)
    _arguments.require_real(batch.x.dtype, scale=scale, bias=bias, residual=residual)
    epsilon = _arguments.number("epsilon", epsilon)
    if not epsilon >= 0:
        raise ValueError(f"epsilon must not be negative, got {epsilon}")
    if statistics is not None:
        given = checked_statistics("statistics", statistics, batch.channels)
        _arguments.require_real(batch.x.dtype, statistics=given.mean)
        wide = _arguments.sum_type(batch.x.dtype)
        real = jnp.finfo(wide).dtype
        count = None if given.count is None else given.count.astype(real)
        statistics = Statistics(given.mean.astype(wide), given.var.real.astype(real), count)
    return Layer(batch, scale, bias, residual, statistics, _activations.name_of(activation), epsilon)


def measure(batch: Batch) -> Statistics:
    x = batch.x.astype(_arguments.sum_type(batch.x.dtype))

    def counted(values: jax.Array) -> jax.Array:
        return values if batch.mask is None else jnp.where(batch.mask, values, 0)

    count = counted(jnp.ones_like(x, int)).sum(batch.reduced_axes, keepdims=True).astype(x.real.dtype)

    def average(values: jax.Array) -> jax.Array:
        return values.sum(batch.reduced_axes, keepdims=True) / jnp.maximum(count, 1)

    # Offsets from a first estimate are small, so their sums neither cancel nor lose digits.
    estimate = jax.lax.stop_gradient(average(counted(x)))
    offset = average(counted(x - estimate))
    var = average(squared_magnitude(counted(x - estimate - offset)))
    return Statistics(*(moment.squeeze(batch.reduced_axes) for moment in (estimate + offset, var, count)))


def normalize(layer: Layer, statistics: Statistics) -> jax.Array:
    x = layer.batch.x.astype(statistics.mean.dtype)

    def spread(per_channel: jax.Array) -> jax.Array:
        return jnp.expand_dims(per_channel.astype(x.dtype), layer.batch.reduced_axes)

    def finish(x: jax.Array, residual: jax.Array | None) -> jax.Array:
        z = (x - spread(statistics.mean)) * spread(jax.lax.rsqrt(statistics.var + layer.epsilon))
        z = z if layer.scale is None else z * spread(layer.scale)
        z = z if layer.bias is None else z + spread(layer.bias)
        z = z if residual is None else z + residual.astype(x.dtype)
        return _activations.activate(layer.activation, z).astype(layer.batch.x.dtype)

    if layer.batch.mask is None:
        return finish(x, layer.residual)
    # Junk outside the mask is normalised like the rest, but off the path of gradients, where 0 * NaN would spread it.
    junk = ~layer.batch.mask & ~jnp.isfinite(x if layer.residual is None else x + layer.residual.astype(x.dtype))
    clean = jax.tree.map(lambda values: jnp.where(junk, 0, values), (x, layer.residual))
    return jnp.where(junk, jax.lax.stop_gradient(finish(x, layer.residual)), finish(*clean))


def evaluate(layer: Layer) -> tuple[jax.Array, Statistics]:
    statistics = layer.statistics or measure(layer.batch)
    return normalize(layer, statistics), statistics


Measure = Callable[[Batch], Statistics]
Evaluate = Callable[[Layer], tuple[jax.Array, Statistics]]


def run_statistics(measure: Measure, batch: Batch, axis_name: Hashable) -> Statistics:
    own = on_auto_axes(measure, batch, jax.P())
    return own if axis_name is None else merge_across(own, axis_name)


def run(measure: Measure, evaluate: Evaluate, layer: Layer, axis_name: Hashable) -> tuple[jax.Array, Statistics]:
    if layer.statistics is None and axis_name is not None:
        layer = dataclasses.replace(layer, statistics=run_statistics(measure, layer.batch, axis_name))
    y, statistics = on_auto_axes(evaluate, layer, (jax.P(*spec_of(layer.batch.x)), jax.P()))
    return y, layer.statistics or statistics


def batch_statistics(
    x: ArrayLike, *, axis: Axis = -1, mask: ArrayLike | None = None, axis_name: Hashable = None
) -> Statistics:
    """`jax_xsmm.batch_statistics` in plain JAX: each field has the shape of the channel axes."""
    return run_statistics(measure, checked_batch(x, axis, mask), axis_name)


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    residual: ArrayLike | None = None,
    activation: Activation = None,
    epsilon: float = 1e-5,
    axis: Axis = -1,
    mask: ArrayLike | None = None,
    axis_name: Hashable = None,
    statistics: Statistics | None = None,
) -> tuple[jax.Array, Statistics]:
    """`jax_xsmm.batch_norm` in plain JAX: an array of `x`'s shape and type, and the statistics used."""
    layer = checked(checked_batch(x, axis, mask), scale, bias, residual, activation, epsilon, statistics)
    return run(measure, evaluate, layer, axis_name)
