"""The norms and their tangents in plain JAX."""

import math

import jax
import jax.numpy as jnp

from jax_xsmm._core import activations
from jax_xsmm._core.arguments import Arrays, Shape, sum_type, total
from jax_xsmm._core.public import public_function
from jax_xsmm._ops.batch_norm.statistics import inverse_deviation, large_unit, squared_magnitude
from jax_xsmm._ops.row_norm import spec


class _Groups:
    """Arrays as [examples, outer, groups, channels, inner], less the axes of size 1, with which XLA sums slowly."""

    def __init__(self, norm: spec.Norm, x: jax.Array) -> None:
        examples, outer, channels, inner = x.shape
        sizes = {"outer": outer, "groups": norm.groups, "channels": channels // norm.groups, "inner": inner}
        self._sizes = {"examples": examples} | {name: size for name, size in sizes.items() if size != 1}
        self._wide, self._rows = sum_type(x.dtype), (examples, norm.groups)
        self._reduced = [axis for axis, name in enumerate(self._sizes) if name not in ("examples", "groups")]
        self._count = jax.core.max_dim(math.prod([outer, sizes["channels"], inner]), 1)

    def _shape(self, *names: str) -> Shape:
        return tuple(size if name in names else 1 for name, size in self._sizes.items())

    def view(self, arrays: Arrays) -> Arrays:
        shapes = dict.fromkeys(("scale", "bias"), self._shape("groups", "channels"))
        shapes |= dict.fromkeys(("x", "residual"), self._shape(*self._sizes))
        return {name: arrays[name].astype(self._wide).reshape(shapes[name]) for name in shapes if name in arrays}

    def mean(self, values: jax.Array) -> jax.Array:
        return values.sum(self._reduced, keepdims=True) / self._count

    def stacked(self, *statistics: jax.Array) -> jax.Array:
        return jnp.stack([one.reshape(self._rows) for one in statistics], -1)

    def unstacked(self, statistics: jax.Array) -> list[jax.Array]:
        return [one.reshape(self._shape("examples", "groups")) for one in jnp.unstack(statistics, axis=-1)]


def _times(left: jax.Array | None, right: jax.Array | None) -> jax.Array | None:
    return None if left is None or right is None else left * right


def _affine(normalized: jax.Array, arrays: Arrays) -> jax.Array:
    scaled = normalized * arrays["scale"] if "scale" in arrays else normalized
    return sum((arrays[name] for name in ("bias", "residual") if name in arrays), scaled)


def run(norm: spec.Norm, operands: Arrays) -> Arrays:
    """`y`, and the statistics: a centre and an offset, whose sum is the mean, and the inverse of the deviation."""
    groups = _Groups(norm, operands["x"])
    arrays = groups.view(operands)
    x = arrays["x"]
    centre = offset = jnp.zeros_like(groups.mean(x))
    if norm.centred:
        # Offsets from a first estimate are small, so their sums neither cancel nor lose digits.
        first = jax.lax.slice(x, [0] * x.ndim, centre.shape) if x.size != 0 else 0
        centre = jax.lax.stop_gradient(first + groups.mean(x - first))  # Exact for a row that is constant.
        centre = jnp.where(jnp.isfinite(centre), centre, 0)  # Also stops XLA from using it unrounded in some places.
        offset = groups.mean(x - centre)
        x = x - centre - offset
    # XLA would move a constant factor to where it makes the gradient underflow.
    scaled = x * jax.lax.optimization_barrier(jnp.asarray(1 / large_unit(x.dtype), x.dtype))
    inverse = inverse_deviation(groups.mean(squared_magnitude(x)), groups.mean(squared_magnitude(scaled)), norm.epsilon)
    y = activations.activate(norm.activation, _affine(x * inverse.astype(x.dtype), arrays))
    return {
        "y": y.astype(operands["x"].dtype).reshape(operands["x"].shape),
        "statistics": groups.stacked(centre, offset, inverse.astype(x.dtype)),
    }


def tangents(norm: spec.Norm, kept: Arrays, moving: Arrays) -> Arrays:
    groups = _Groups(norm, kept["x"])
    arrays, moving, outputs = groups.view(kept), groups.view(moving), {}
    centre, offset, inverse = groups.unstacked(kept["statistics"])
    normalized, dnormalized = (arrays["x"] - centre - offset) * inverse, None
    if (dx := moving.get("x")) is not None:
        projection = groups.mean(normalized * dx)
        dmean = groups.mean(dx) if norm.centred else jnp.zeros_like(projection)
        dnormalized = (dx - dmean - normalized * projection) * inverse
        outputs["statistics"] = groups.stacked(jnp.zeros_like(dmean), dmean, -inverse * (inverse * projection))
    dz = total(
        _times(dnormalized, arrays["scale"]) if "scale" in arrays else dnormalized,
        _times(normalized, moving.get("scale")),
        moving.get("bias"),
        moving.get("residual"),
    )
    assert dz is not None
    point, direction = _affine(normalized, arrays), jnp.broadcast_to(dz, normalized.shape)
    _, dy = jax.jvp(lambda z: activations.activate(norm.activation, z), [point], [direction])
    return outputs | {"y": dy.astype(kept["x"].dtype).reshape(kept["x"].shape)}


def evaluate(norm: spec.Norm, operands: Arrays) -> jax.Array:
    return run(norm, operands)["y"]


layer_norm = public_function(spec.Functions(evaluate).layer_norm)
rms_norm = public_function(spec.Functions(evaluate).rms_norm)
group_norm = public_function(spec.Functions(evaluate).group_norm)
