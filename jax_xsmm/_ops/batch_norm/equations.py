"""Batch normalisation and its tangents in plain JAX."""

import jax
import jax.numpy as jnp

from jax_xsmm._core import activations
from jax_xsmm._core.arguments import Arrays, present, sum_type, total
from jax_xsmm._core.public import public_function
from jax_xsmm._ops.batch_norm import spec
from jax_xsmm._ops.batch_norm.spec import Batch, Layer
from jax_xsmm._ops.batch_norm.statistics import Statistics, inverse_deviation, large_unit, squared_magnitude


def _wide(array: jax.Array) -> jax.Array:
    return array.astype(sum_type(array.dtype))


def _average(batch: Batch, values: jax.Array, count: jax.Array) -> jax.Array:
    return batch.counted(values).sum(batch.reduced_axes) / jnp.maximum(count, 1).astype(values.dtype)


def moments(batch: Batch) -> tuple[Statistics, jax.Array]:
    """The statistics, and the variance in `large_unit`s, which cannot overflow."""
    x = _wide(batch.x)
    count = batch.counted(jnp.ones_like(x, int)).sum(batch.reduced_axes).astype(x.real.dtype)
    # Offsets from a first estimate are small, so their sums neither cancel nor lose digits.
    estimate = jax.lax.stop_gradient(_average(batch, x, count))
    offset = _average(batch, x - batch.spread(estimate), count)
    centred = batch.counted(x - batch.spread(estimate) - batch.spread(offset))
    # XLA would move a constant factor to where it makes the gradient underflow.
    scaled = centred * jax.lax.optimization_barrier(jnp.asarray(1 / large_unit(x.dtype), x.dtype))
    var, scaled_var = (_average(batch, squared_magnitude(one), count) for one in (centred, scaled))
    return Statistics(estimate + offset, var, count), scaled_var


def measure(batch: Batch) -> Statistics:
    return moments(batch)[0]


def _junk(layer: Layer) -> jax.Array | None:
    """What is neither counted nor finite. It is normalised too, but 0 * NaN must not spread it to gradients."""
    x = _wide(layer.batch.x)
    if layer.batch.mask is None:
        return None
    return ~layer.batch.mask & ~jnp.isfinite(x if layer.residual is None else x + layer.residual.astype(x.dtype))


def _before_activation(layer: Layer, normalized: jax.Array, residual: jax.Array | None) -> jax.Array:
    z = normalized if layer.scale is None else normalized * layer.batch.spread(layer.scale.astype(normalized.dtype))
    z = z if layer.bias is None else z + layer.batch.spread(layer.bias.astype(z.dtype))
    return z if residual is None else z + residual.astype(z.dtype)


def normalize(layer: Layer, mean: jax.Array, inverse: jax.Array) -> jax.Array:
    batch, x, junk = layer.batch, _wide(layer.batch.x), _junk(layer)

    def finish(x: jax.Array, residual: jax.Array | None) -> jax.Array:
        z = _before_activation(layer, (x - batch.spread(mean)) * batch.spread(inverse.astype(x.dtype)), residual)
        return activations.activate(layer.activation, z).astype(batch.x.dtype)

    if junk is None:
        return finish(x, layer.residual)
    clean = jax.tree.map(lambda values: jnp.where(junk, 0, values), (x, layer.residual))
    return jnp.where(junk, jax.lax.stop_gradient(finish(x, layer.residual)), finish(*clean))


def statistics_and_inverse(layer: Layer) -> tuple[Statistics, jax.Array]:
    statistics, scaled_var = (layer.statistics, None) if layer.statistics else moments(layer.batch)
    return statistics, inverse_deviation(statistics.var, scaled_var, layer.epsilon)


def evaluate(layer: Layer) -> tuple[jax.Array, Statistics]:
    statistics, inverse = statistics_and_inverse(layer)
    return normalize(layer, statistics.mean, inverse), statistics


def statistics_tangents(batch: Batch, mean: jax.Array, count: jax.Array, dx: jax.Array) -> Arrays:
    centred = batch.counted(_wide(batch.x) - batch.spread(mean))
    return {"mean": _average(batch, _wide(dx), count), "var": 2 * _average(batch, centred * _wide(dx), count)}


def tangents(layer: Layer, kept: Arrays, positive: jax.Array | None, moving: Arrays) -> Arrays:
    """Of `y` and, unless they are given, of the statistics. `positive` may stand in for ReLU's input."""
    batch, spread, junk, inverse = layer.batch, layer.batch.spread, _junk(layer), kept["inverse"]

    def clean(values: jax.Array) -> jax.Array:
        return values if junk is None else jnp.where(junk, 0, values)

    # `stretch` is the inverse's tangent over the inverse, which does not underflow where the variance is huge.
    normalized = clean((_wide(batch.x) - spread(kept["mean"])) * spread(inverse))
    dx, outputs = _wide(moving["x"]) if "x" in moving else None, {}
    dmean: jax.Array | None
    stretch: jax.Array | None
    if layer.statistics is None and dx is not None:
        dmean, projection = (_average(batch, one, kept["count"]) for one in (dx, batch.counted(normalized) * dx))
        stretch = -inverse * projection
        outputs = {"mean": dmean, "var": 2 * projection / inverse, "inverse": inverse * stretch}
    else:
        dmean, stretch = moving.get("mean"), -0.5 * inverse * (inverse * moving["var"]) if "var" in moving else None

    def times(array: jax.Array | None, factor: jax.Array | None) -> jax.Array | None:
        return None if array is None or factor is None else array * spread(factor)

    dcentred = total(dx, None if dmean is None else -spread(dmean))
    dnormalized = total(times(dcentred, inverse), times(normalized, stretch))
    dz = total(
        dnormalized if layer.scale is None else times(dnormalized, layer.scale),
        times(normalized, moving.get("scale")),
        spread(moving["bias"]) if "bias" in moving else None,
        _wide(moving["residual"]) if "residual" in moving else None,
    )
    assert dz is not None
    dz = jnp.broadcast_to(dz, normalized.shape)
    if positive is not None:
        dy = jnp.where(positive, dz, 0)
    elif "y" in kept:
        dy = activations.push(layer.activation, clean(kept["y"]), dz)
    else:
        z = _before_activation(layer, normalized, None if layer.residual is None else clean(layer.residual))
        dy = jax.jvp(lambda z: activations.activate(layer.activation, z), [z], [dz])[1]
    return outputs | present(y=clean(dy).astype(batch.x.dtype))


batch_statistics = public_function(spec.Functions(measure, evaluate).batch_statistics)
batch_norm = public_function(spec.Functions(measure, evaluate).batch_norm)
