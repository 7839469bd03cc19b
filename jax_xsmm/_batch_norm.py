"""Batch normalisation. The kernels pass over the data; what is per channel is done here, between their calls."""

import dataclasses
import math
import re
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_xsmm import _activations
from jax_xsmm._activations import Activation
from jax_xsmm._arguments import FLOAT32, NATIVE_FLOATS, Arrays, Shape, present
from jax_xsmm._explain import on_reference
from jax_xsmm._native_call import NativeCall, Specs
from jax_xsmm._primitive import Names, Operation
from jax_xsmm._statistics import Statistics, merge_stacked
from jax_xsmm.reference import _batch_norm as reference

# Operations see x as [examples, outer, channels, inner, channels], which fits channels first, last and blocked.
_CHANNEL_AXES = (2, 4)


def _per_channel(call: NativeCall, x: jax.Array, names: Names) -> Specs:
    return dict.fromkeys(names, (call.shape(x)[2::2], FLOAT32))


def _only(arrays: Arrays, *names: str) -> Arrays:
    return {name: arrays[name] for name in names if name in arrays}


def _measure_natively(call: NativeCall, arrays: Arrays) -> Arrays:
    results = _per_channel(call, arrays["x"], Statistics._fields)
    return merge_stacked(Statistics(**call.in_parts("batch_statistics", _only(arrays, "x", "mask"), results)))._asdict()


def _through_statistics(arrays: Arrays, dmean: ArrayLike, dvar: ArrayLike) -> Arrays:
    """The gradient that a counted element gets through the statistics is `shift + slope * (x - mean)`."""
    count = jnp.maximum(arrays["count"], 1)
    return {"shift": (dmean + arrays.get("dmean", 0)) / count, "slope": 2 * (dvar + arrays.get("dvar", 0)) / count}


@dataclasses.dataclass(frozen=True)
class BatchStatistics(Operation):
    ROW_AXES = {"x": 0, "mask": 0}

    @property
    def name(self) -> str:
        return "batch_statistics"

    def saved_results(self) -> Names:
        return "mean", "count"

    def reference(self, operands: Arrays) -> Arrays:
        return reference.measure(reference.Batch(operands["x"], operands.get("mask"), _CHANNEL_AXES))._asdict()

    def forward(self, call: NativeCall, operands: Arrays, for_backward: bool) -> Arrays:
        return _measure_natively(call, operands)

    def backward(self, call: NativeCall, arrays: Arrays, wanted: Names) -> Arrays:
        unused = dict.fromkeys(("multiplier", "bias"), jnp.zeros_like(arrays["mean"]))
        operands = _only(arrays, "x", "mask", "mean") | unused | _through_statistics(arrays, 0, 0)
        return call("batch_gradient", operands, call.gradient_specs(arrays, wanted), activation=0)


@dataclasses.dataclass(frozen=True)
class BatchNorm(Operation):
    """Without `measures`, the mean and the variance are operands rather than results."""

    measures: bool
    activation: str | None
    epsilon: float
    has_residual: bool

    ROW_AXES = dict.fromkeys(("x", "mask", "residual", "y", "signs"), 0)

    @property
    def name(self) -> str:
        return "batch_norm"

    def mixes_rows(self) -> bool:
        return self.measures

    def saved_results(self) -> Names:
        return Statistics._fields if self.measures else ()

    def forgotten(self) -> Names:
        """With ReLU the signs of `y` replace the residual. With no residual they are recomputed from `x`."""
        return ("residual",) if self.activation == "relu" and self.has_residual else ()

    def recall(self, arrays: Arrays) -> Arrays:
        if not self.forgotten():
            return {}
        example, signs = arrays["x"].shape[-4:], arrays["signs"]
        bits = jnp.stack([signs >> bit & 1 for bit in range(8)], axis=-1)
        positive = jax.lax.collapse(bits, -2)[..., : math.prod(example)]
        residual = jnp.where(positive, 1e30, -1e30).astype(arrays["x"].dtype)
        return {"residual": residual.reshape(*positive.shape[:-1], *example)}

    def reference(self, operands: Arrays) -> Arrays:
        batch = reference.Batch(operands["x"], operands.get("mask"), _CHANNEL_AXES)
        given = None if self.measures else Statistics(operands["mean"], operands["var"])
        scale, bias, residual = map(operands.get, ("scale", "bias", "residual"))
        y, statistics = reference.evaluate(
            reference.Layer(batch, scale, bias, residual, given, self.activation, self.epsilon)
        )
        return {"y": y} | (statistics._asdict() if self.measures else {})

    def _normalization(self, arrays: Arrays) -> Arrays:
        """What the kernels make `z = (x - mean) * multiplier + bias` from."""
        multiplier = jax.lax.rsqrt(arrays["var"] + self.epsilon) * arrays.get("scale", 1)
        return _only(arrays, "x", "mean") | {
            "multiplier": multiplier,
            "bias": arrays.get("bias", jnp.zeros_like(multiplier)),
        }

    def forward(self, call: NativeCall, operands: Arrays, for_backward: bool) -> Arrays:
        statistics = _measure_natively(call, operands) if self.measures else {}
        shape = call.shape(operands["x"])
        results = {"y": (shape, operands["x"].dtype)}
        if for_backward and self.forgotten():
            results["signs"] = (shape[0], -(-math.prod(shape[1:]) // 8)), np.dtype(np.uint8)
        inputs = self._normalization(operands | statistics) | _only(operands, "residual")
        return statistics | call(
            "batch_normalize", inputs, results, activation=_activations.NAMES.index(self.activation)
        )

    def backward(self, call: NativeCall, arrays: Arrays, wanted: Names) -> Arrays:
        code = _activations.NAMES.index(self.activation)
        operands = self._normalization(arrays) | _only(arrays, "dy", "signs")
        if self.activation not in (None, "relu"):
            operands |= _only(arrays, "residual")
        specs = _per_channel(call, arrays["x"], ("plain", "weighted"))
        if "dy" in arrays:
            sums = call("batch_gradient_sums", operands, specs, activation=code)
        else:
            sums = {name: jnp.zeros(call.groups + shape, dtype) for name, (shape, dtype) in specs.items()}
        inverse, multiplier = jax.lax.rsqrt(arrays["var"] + self.epsilon), operands["multiplier"]
        dscale = sums["weighted"] * inverse
        dmean, dvar = -sums["plain"] * multiplier, -0.5 * dscale * (multiplier * inverse)
        gradients = {"dscale": dscale, "dbias": sums["plain"], "dmean": dmean, "dvar": dvar}
        if results := call.gradient_specs(arrays, [name for name in ("x", "residual") if name in wanted]):
            if self.measures:
                operands |= _through_statistics(arrays, dmean, dvar) | _only(arrays, "mask")
            gradients |= call("batch_gradient", operands, results, activation=code)
        return {f"d{name}": gradients[f"d{name}"] for name in wanted}


@dataclasses.dataclass(frozen=True)
class _View:
    """`x` as the operations see it. Only a pattern of axes that no usual layout has takes a transpose."""

    order: tuple[int, ...]
    transposed: Shape
    shape: Shape

    @classmethod
    def of(cls, batch: reference.Batch) -> "_View":
        for order in (tuple(range(batch.x.ndim)), batch.reduced_axes + batch.axes):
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


def _statistics_in(results: Arrays, batch: reference.Batch) -> Statistics:
    return Statistics(*(results[name].reshape(batch.channels) for name in Statistics._fields))


def _measure(batch: reference.Batch) -> Statistics:
    if batch.x.dtype not in NATIVE_FLOATS:
        return on_reference("batch_statistics", reference.measure, batch, batch.x.dtype)
    operands = jax.tree.map(_View.of(batch).full, present(x=batch.x, mask=batch.mask))
    return _statistics_in(BatchStatistics()(**operands), batch)


def _evaluate(layer: reference.Layer) -> tuple[jax.Array, Statistics]:
    batch, given = layer.batch, layer.statistics
    if batch.x.dtype not in NATIVE_FLOATS:
        return on_reference("batch_norm", reference.evaluate, layer, batch.x.dtype)
    view = _View.of(batch)
    full = present(x=batch.x, residual=layer.residual)
    if len({array.dtype for array in full.values()}) > 1:  # The kernels take one type, and float32 holds both.
        full = {name: array.astype(FLOAT32) for name, array in full.items()}
    per_channel = present(scale=layer.scale, bias=layer.bias) | (
        {"mean": given.mean, "var": given.var} if given else {}
    )
    results = BatchNorm(given is None, layer.activation, layer.epsilon, layer.residual is not None)(
        **jax.tree.map(view.full, full | present(mask=batch.mask)),
        **jax.tree.map(view.per_channel, per_channel),
    )
    return view.restore(results["y"]).astype(batch.x.dtype), given or _statistics_in(results, batch)


def batch_statistics(
    x: ArrayLike, *, axis: reference.Axis = -1, mask: ArrayLike | None = None, axis_name: Hashable = None
) -> Statistics:
    """The mean, biased variance and count of each channel of `x`, each with the shape of the channel axes.

    The arguments are `batch_norm`'s. With nothing to count, all three are 0.
    """
    return reference.run_statistics(_measure, reference.checked_batch(x, axis, mask), axis_name)


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    residual: ArrayLike | None = None,
    activation: Activation = None,
    epsilon: float = 1e-5,
    axis: reference.Axis = -1,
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
    batch = reference.checked_batch(x, axis, mask)
    layer = reference.checked(batch, scale, bias, residual, activation, epsilon, statistics)
    return reference.run(_measure, _evaluate, layer, axis_name)
