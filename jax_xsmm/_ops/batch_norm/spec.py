"""The signatures and the checks."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_xsmm._core import activations, arguments
from jax_xsmm._core.activations import Activation
from jax_xsmm._core.arguments import static
from jax_xsmm._core.piecewise import Piecewise
from jax_xsmm._core.sharding import on_auto_axes, spec_of
from jax_xsmm._ops.batch_norm.statistics import Statistics, checked_statistics, merge_across

Axis = int | Sequence[int]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    x: jax.Array
    mask: jax.Array | None
    axes: tuple[int, ...] = static()  # The channel axes, in the order that they have in x.
    examples: int = static(0)  # The axis to divide among devices, unless it is a channel axis.

    @property
    def channels(self) -> tuple[int, ...]:
        return tuple(self.x.shape[axis] for axis in self.axes)

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(self.x.ndim) if axis not in self.axes)

    def counted(self, values: jax.Array) -> jax.Array:
        return values if self.mask is None else jnp.where(self.mask, values, 0)

    def spread(self, per_channel: jax.Array) -> jax.Array:
        return jnp.expand_dims(per_channel, self.reduced_axes)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layer:
    batch: Batch
    scale: jax.Array | None
    bias: jax.Array | None
    residual: jax.Array | None
    statistics: Statistics | None
    activation: activations.Fused = static()
    epsilon: float = static()


def _checked_batch(x: ArrayLike, axis: Axis, mask: ArrayLike | None) -> Batch:
    x = arguments.array("x", x)
    arguments.float_type("x", x.dtype)
    axes = arguments.axes("axis", axis, x.shape)
    if mask is not None:
        mask = jax.lax.broadcast_to_rank(arguments.broadcastable("mask", mask, x.shape).astype(bool), x.ndim)
    sharded = [axis for axis, mesh_axes in enumerate(spec_of(x)) if mesh_axes and axis not in axes]
    return Batch(x, mask, axes, min(sharded, default=0))


@dataclasses.dataclass(frozen=True)
class Functions:
    """What is public, over the native form or over the equations."""

    measure: Callable[[Batch], Statistics]
    evaluate: Callable[[Layer], tuple[jax.Array, Statistics]]

    def _measured(self, batch: Batch, axis_name: Hashable) -> Statistics:
        own = on_auto_axes(self.measure, batch, jax.P())
        return own if axis_name is None else merge_across(own, axis_name)

    def batch_statistics(
        self, x: ArrayLike, *, axis: Axis = -1, mask: ArrayLike | None = None, axis_name: Hashable = None
    ) -> Statistics:
        """The mean, biased variance and count of each channel of `x`, each with the shape of the channel axes.

        The arguments are `batch_norm`'s. With nothing to count, all three are 0.
        """
        return self._measured(_checked_batch(x, axis, mask), axis_name)

    def batch_norm(
        self,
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
        """`activation((x - mean) * rsqrt(var + epsilon) * scale + bias + residual)`.

        Args:
            x: An array of any shape.
            scale: Shaped as the channel axes, in the order that they have in `x`.
            bias: Likewise.
            residual: Shaped as `x`.
            activation: Any that `dense` takes.
            epsilon: Added to the variance.
            axis: The channel axis or axes: -1 for NHWC, 1 for NCHW, `(1, -1)` for nChw16c.
            mask: Broadcasts to `x`, and picks what counts towards the statistics. Every position is normalised.
            axis_name: A `vmap` or `shard_map` axis to merge the statistics over, weighted by count.
            statistics: Statistics to normalise with, in place of the batch's own.

        Returns:
            An array of `x`'s shape and type, and the statistics that it was normalised with.
        """
        batch = _checked_batch(x, axis, mask)
        scale = arguments.optional("scale", scale, batch.channels)
        bias = arguments.optional("bias", bias, batch.channels)
        residual = arguments.optional("residual", residual, batch.x.shape)
        arguments.require_real(batch.x.dtype, scale=scale, bias=bias, residual=residual)
        epsilon = arguments.epsilon(epsilon)
        if statistics is not None:
            given = checked_statistics("statistics", statistics, batch.channels)
            arguments.require_real(batch.x.dtype, statistics=given.mean)
            wide = arguments.sum_type(batch.x.dtype)
            real = jnp.finfo(wide).dtype
            count = None if given.count is None else given.count.astype(real)
            statistics = Statistics(given.mean.astype(wide), given.var.real.astype(real), count)
        elif axis_name is not None:
            statistics = self._measured(batch, axis_name)
        fused = activation if isinstance(activation, Piecewise) else activations.name_of(activation)  # `accelerate`'s.
        layer = Layer(batch, scale, bias, residual, statistics, fused, epsilon)
        y, measured = on_auto_axes(self.evaluate, layer, (jax.P(*spec_of(batch.x)), jax.P()))
        return y, statistics or measured
