"""The signatures and the checks."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_xsmm._core import arguments
from jax_xsmm._core.arguments import cast, sum_type
from jax_xsmm._ops.windows.geometry import Geometry, Padding, Steps, checked_geometry, integers, over_images


def _checked(x: ArrayLike, window: Sequence[int], strides: Steps, padding: Padding) -> tuple[jax.Array, Geometry]:
    x = arguments.array("x", x)
    if np.ndim(window) != 1 or not len(window):
        raise TypeError(f"window must be a tuple with one size for each spatial axis, got {window!r}")
    return x, checked_geometry(x, integers("window", window, len(window)), strides, padding)


def _pixels_inside(geometry: Geometry, dtype: np.dtype) -> jax.Array:
    """For each window, `[*space', 1]`."""
    counts = jnp.ones((), dtype)
    for axis in geometry:
        first = jnp.arange(axis.outputs) * axis.stride - axis.low
        inside = jnp.clip(first + axis.window, 0, axis.size) - jnp.clip(first, 0, axis.size)
        counts = counts[..., None] * jax.lax.broadcast_to_rank(inside.astype(dtype), counts.ndim + 1)
    return counts[..., None]


@dataclasses.dataclass(frozen=True)
class Functions:
    """What is public, over the native forms or over the equations. Those take images with one batch axis."""

    maxima: Callable[[jax.Array, Geometry], jax.Array]
    sums: Callable[[jax.Array, Geometry, float], jax.Array]  # Times a factor.

    def max_pool(self, x: ArrayLike, window: Sequence[int], strides: Steps, *, padding: Padding = "VALID") -> jax.Array:
        """The largest value in each window, or NaN if there is one. Its first occurrence gets the gradient.

        Args:
            x: `[..., *space, C]`, with one, two or three spatial axes.
            window: Its size on each spatial axis.
            strides: An integer, or one for each spatial axis.
            padding: As for `conv`. It is never the largest value.

        Returns:
            `[..., *space', C]`, in `x`'s type.
        """
        x, geometry = _checked(x, window, strides, padding)
        if not (jnp.issubdtype(x.dtype, jnp.floating) or jnp.issubdtype(x.dtype, jnp.integer)):
            raise TypeError(f"x must be real numbers, got {x.dtype}")
        return over_images(lambda images, _: self.maxima(images, geometry), x, len(geometry), None)

    def avg_pool(
        self,
        x: ArrayLike,
        window: Sequence[int],
        strides: Steps,
        *,
        padding: Padding = "VALID",
        count_include_pad: bool = True,
    ) -> jax.Array:
        """The mean of each window, summed in float32.

        Args:
            x: `[..., *space, C]`, with one, two or three spatial axes.
            window: Its size on each spatial axis.
            strides: An integer, or one for each spatial axis.
            padding: As for `conv`.
            count_include_pad: Whether padding counts, as zeros.

        Returns:
            `[..., *space', C]`, in `x`'s type, or in float32 for integers.
        """
        x, geometry = _checked(x, window, strides, padding)
        dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) else arguments.FLOAT32

        def average(images: jax.Array, _: None) -> jax.Array:
            if count_include_pad or set(geometry.padding) == {(0, 0)}:
                return self.sums(cast(images, dtype), geometry, 1 / geometry.volume("window"))
            sums = self.sums(cast(images, sum_type(dtype)), geometry, 1.0)
            return cast(sums / _pixels_inside(geometry, sums.dtype)[None], dtype)

        return over_images(average, x, len(geometry), None)
