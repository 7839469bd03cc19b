"""`x` as [examples, outer, channels, inner, channels], which fits channels first, last and blocked."""

import dataclasses
import math
import re

import jax
import jax.numpy as jnp
import numpy as np

from jax_xsmm._core.arguments import FLOAT32, Arrays, Shape, cast
from jax_xsmm._ops.batch_norm.spec import Batch

_FULL = "x", "mask", "residual", "y"


class Squeezed:
    """The arrays without the axes that their layout does not use, with which XLA sums several times slower."""

    def __init__(self, shape: Shape) -> None:
        kept = [axis for axis, size in enumerate(shape) if axis == 0 or size != 1]
        self.channel_axes = tuple(index for index, axis in enumerate(kept) if axis in (2, 4))
        self.shape = tuple(shape[axis] for axis in kept)
        self._shapes = self.shape, tuple(self.shape[axis] for axis in self.channel_axes)
        self._originals = shape, shape[2::2]

    def __call__(self, arrays: Arrays) -> Arrays:
        return self._reshaped(arrays, *self._shapes)

    def restore(self, arrays: Arrays) -> Arrays:
        return self._reshaped(arrays, *self._originals)

    def batch(self, arrays: Arrays) -> Batch:
        return Batch(arrays["x"], arrays.get("mask"), self.channel_axes)

    def _reshaped(self, arrays: Arrays, full: Shape, per_channel: Shape) -> Arrays:
        shapes = dict.fromkeys(arrays, per_channel) | dict.fromkeys(_FULL, full)
        return {name: array if name == "signs" else array.reshape(shapes[name]) for name, array in arrays.items()}


@dataclasses.dataclass(frozen=True)
class View:
    """Only a pattern of axes that no usual layout has, or a sharded inner axis, takes a transpose."""

    order: tuple[int, ...]
    transposed: Shape
    shape: Shape

    @classmethod
    def of(cls, batch: Batch) -> "View":
        for axes in (range(batch.x.ndim), batch.reduced_axes + batch.axes):
            order = tuple(sorted(axes, key=lambda axis: not axis == batch.examples > 0))
            pattern = "".join("c" if axis in batch.axes else "r" for axis in order)
            if match := re.fullmatch("(r?)(r*?)(c*?)(r*?)(c*)", pattern):
                break
        assert match, "with the channel axes last, every pattern fits"
        sizes = tuple(batch.x.shape[axis] for axis in order)
        return cls(order, sizes, tuple(math.prod(sizes[slice(*match.span(group))]) for group in range(1, 6)))

    def full(self, array: jax.Array) -> jax.Array:
        return jnp.broadcast_to(array.transpose(self.order), self.transposed).reshape(self.shape)

    def per_channel(self, array: jax.Array) -> jax.Array:
        return cast(array, FLOAT32).reshape(self.shape[2::2])

    def restore(self, y: jax.Array) -> jax.Array:
        return y.reshape(self.transposed).transpose(np.argsort(self.order).tolist())
