"""`x` as [examples, outer, channels, inner, channels], which fits channels first, last and blocked."""

import dataclasses
import math
import re

import jax
import jax.numpy as jnp
import numpy as np

from jax_xsmm._core.arguments import FLOAT32, Shape
from jax_xsmm._ops.batch_norm.spec import Batch

CHANNEL_AXES = (2, 4)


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
        return array.astype(FLOAT32).reshape(self.shape[2::2])

    def restore(self, y: jax.Array) -> jax.Array:
        return y.reshape(self.transposed).transpose(np.argsort(self.order).tolist())
