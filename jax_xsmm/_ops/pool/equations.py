"""The pools in plain JAX."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_xsmm._core.arguments import sum_type
from jax_xsmm._core.public import public_function
from jax_xsmm._ops.pool import spec
from jax_xsmm._ops.windows.geometry import Geometry


def _padded(x: jax.Array, geometry: Geometry, value: Any) -> jax.Array:
    return jax.lax.pad(x, np.array(value, x.dtype), [(0, 0, 0), *((*pair, 0) for pair in geometry.padding), (0, 0, 0)])


def _reduce(x: jax.Array, geometry: Geometry, identity: Any, function: Callable[..., Any]) -> jax.Array:
    window, strides = ((1, *geometry.each(field), 1) for field in ("window", "stride"))
    return jax.lax.reduce_window(_padded(x, geometry, identity), np.array(identity, x.dtype), function, window, strides)


def maxima(x: jax.Array, geometry: Geometry) -> jax.Array:
    return _reduce(
        x, geometry, -np.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min, jax.lax.max
    )


def sums(x: jax.Array, geometry: Geometry, factor: float) -> jax.Array:
    return (_reduce(x.astype(sum_type(x.dtype)), geometry, 0, jax.lax.add) * factor).astype(x.dtype)


def _pixels(geometry: Geometry, counts: str, steps: Sequence[int]) -> np.ndarray:
    """A grid of pixels of the padded image, by their numbers."""
    grid = np.meshgrid(*(np.arange(count) * step for count, step in zip(geometry.each(counts), steps)), indexing="ij")
    return np.ravel_multi_index([axis.ravel() for axis in grid], geometry.each("padded")).astype(np.int32)


def _flattened(x: jax.Array, geometry: Geometry, padding: float) -> tuple[jax.Array, np.ndarray, np.ndarray]:
    """The padded images as lists of pixels, where each window starts in them, and how far on each of its places is."""
    pixels = _padded(x, geometry, padding).reshape(x.shape[0], geometry.volume("padded"), x.shape[-1])
    starts = _pixels(geometry, "outputs", geometry.each("stride"))
    return pixels, starts, _pixels(geometry, "window", geometry.each("dilation"))


def places_of_maxima(x: jax.Array, geometry: Geometry) -> jax.Array:
    pixels, starts, offsets = _flattened(x, geometry, -math.inf)
    places = pixels[:, starts[:, None] + offsets].argmax(2)
    return places.reshape(x.shape[0], *geometry.each("outputs"), x.shape[-1])


def at_places(x: jax.Array, geometry: Geometry, places: jax.Array) -> jax.Array:
    pixels, starts, offsets = _flattened(x, geometry, 0)
    chosen = jnp.asarray(offsets)[places.reshape(x.shape[0], len(starts), x.shape[-1]).astype(np.int32)]
    return jnp.take_along_axis(pixels, starts[None, :, None] + chosen, 1, mode="clip").reshape(places.shape)


_functions = spec.Functions(maxima, sums)
max_pool, avg_pool = public_function(_functions.max_pool), public_function(_functions.avg_pool)
