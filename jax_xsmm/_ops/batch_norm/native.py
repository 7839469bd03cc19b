"""The kernels pass over the data; what is per channel is done here, between their calls."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_xsmm._core import activations
from jax_xsmm._core.arguments import FLOAT32, Arrays, Shape, cast, only, present
from jax_xsmm._core.fallback import on_reference, reason_to_fall_back
from jax_xsmm._core.native_call import NativeCall, Spec, Specs
from jax_xsmm._core.operation import Names, Operand, Operation, Role, operands_of
from jax_xsmm._core.passes import apply
from jax_xsmm._core.public import public_function
from jax_xsmm._ops.batch_norm import equations, spec
from jax_xsmm._ops.batch_norm.statistics import Statistics, inverse_deviation, large_unit, merge_stacked
from jax_xsmm._ops.batch_norm.view import Squeezed, View

_WORK_PER_ELEMENT = 256  # XLA takes the equations in many passes, and sums over a few rows slowly.
_OPERANDS = [
    Operand("x", Role.INPUT, row_axis=0),
    Operand("mask", Role.FLAGS, row_axis=0),
    *operands_of(Role.INTERNAL, "scaled_var", "multiplier", "plain", "weighted", "shift", "slope", "unit"),
]


def _per_channel(x: Shape, *names: str) -> dict[str, Spec]:
    return dict.fromkeys(names, Spec(x[2::2], FLOAT32))


def _measure_in_parts(call: NativeCall, arrays: Arrays, *more: str) -> Arrays:
    results = _per_channel(call.shape(arrays["x"]), *Statistics._fields, *more)
    return call.in_parts("batch_statistics", only(arrays, "x", "mask"), results)


def _through_statistics(arrays: Arrays, dmean: ArrayLike, dvar: ArrayLike, unit: ArrayLike = 1) -> Arrays:
    """A counted element's gradient through the statistics is `shift + slope * unit * (x - mean)`."""
    count = jnp.maximum(arrays["count"], 1)
    dvar = dvar + arrays["dvar"] / unit if "dvar" in arrays else dvar
    return {"shift": (dmean + arrays.get("dmean", 0)) / count, "slope": 2 * dvar / count}


@dataclasses.dataclass(frozen=True)
class BatchStatistics(Operation):
    @property
    def name(self) -> str:
        return "batch_statistics"

    def declare(self) -> list[Operand]:
        return [*_OPERANDS, Operand("bias", Role.INTERNAL), *operands_of(Role.RESULT, *Statistics._fields)]

    def shapes(self, operands: Specs) -> Specs:
        return _per_channel(operands["x"].shape, *Statistics._fields)

    def work(self, operands: Specs) -> float:
        return _WORK_PER_ELEMENT * math.prod(operands["x"].shape)

    def speedup(self, operands: Specs) -> float:
        return 8

    def saves(self, moving: Names) -> Names:
        return "mean", "count"

    def equations(self, operands: Arrays, outputs: Names) -> Arrays:
        squeezed = Squeezed(operands["x"].shape)
        return squeezed.restore(equations.measure(squeezed.batch(squeezed(operands)))._asdict())

    def tangents(self, kept: Arrays, moving: Arrays, outputs: Names) -> Arrays:
        squeezed = Squeezed(kept["x"].shape)
        kept, moving = squeezed(kept), squeezed(moving)
        return squeezed.restore(
            equations.statistics_tangents(squeezed.batch(kept), kept["mean"], kept["count"], moving["x"])
        )

    def forward(self, call: NativeCall, operands: Arrays, outputs: Specs) -> Arrays:
        return merge_stacked(Statistics(**_measure_in_parts(call, operands)))._asdict()

    def backward(self, call: NativeCall, arrays: Arrays, wanted: Specs) -> Arrays:
        unused = dict.fromkeys(("multiplier", "bias"), jnp.zeros_like(arrays["mean"]))
        operands = only(arrays, "x", "mask", "mean") | unused | _through_statistics(arrays, 0, 0)
        return call("batch_gradient", operands, wanted, activation=0)


@dataclasses.dataclass(frozen=True)
class BatchNorm(Operation):
    """Without `measures`, the mean and the variance are operands rather than results."""

    measures: bool
    activation: activations.Fused
    epsilon: float
    has_residual: bool
    dtype: np.dtype

    @property
    def name(self) -> str:
        return "batch_norm"

    def declare(self) -> list[Operand]:
        return [
            *_OPERANDS,
            *operands_of(Role.INPUT, "scale", "bias"),
            Operand("residual", Role.INPUT, row_axis=0),
            *operands_of(Role.RESULT if self.measures else Role.INPUT, *Statistics._fields),
            Operand("y", Role.RESULT, row_axis=0),
            Operand("inverse", Role.SAVED),  # Of the deviation.
            Operand("signs", Role.SAVED, row_axis=0),  # One bit for each element, whether y > 0.
        ]

    def shapes(self, operands: Specs) -> Specs:
        shape = operands["x"].shape
        signs = Spec((shape[0], -(-math.prod(shape[1:]) // 8)), np.dtype(np.uint8))
        return {"y": operands["x"], "signs": signs} | _per_channel(shape, *self._measured)

    @property
    def _measured(self) -> Names:
        return (*Statistics._fields, "inverse") if self.measures else ()

    def work(self, operands: Specs) -> float:
        return _WORK_PER_ELEMENT * math.prod(operands["x"].shape)

    def speedup(self, operands: Specs) -> float:
        return 8

    def features(self, operands: Specs) -> Names:
        return tuple(map(str, filter(None, ["residual" * self.has_residual, self.activation])))

    def joins_rows(self, groups: int, changing: set[str]) -> bool:
        return not self.measures

    def is_linear_in(self, names: set[str]) -> bool:
        return self.activation is None and (names <= {"scale", "bias", "residual"})

    def unaffected_by(self, names: set[str]) -> Names:
        return self._measured if names <= {"scale", "bias", "residual"} else ()

    def forgets(self) -> Names:
        """With ReLU the signs of `y` replace the residual. With no residual they are recomputed from `x`."""
        return ("residual",) if self.activation == "relu" and self.has_residual else ()

    def recall(self, inputs: Specs) -> Specs:
        return dict.fromkeys(self.forgets(), inputs["x"])

    def saves(self, moving: Names) -> Names:
        if self.activation in ("sigmoid", "tanh") and self.dtype == FLOAT32:
            return *self._measured, "y"  # So that a tangent need not compute it again.
        return (*self._measured, "signs") if self.forgets() else self._measured

    def _layer(self, squeezed: Squeezed, arrays: Arrays) -> spec.Layer:
        given = None if self.measures else Statistics(arrays["mean"], arrays["var"])
        scale, bias, residual = map(arrays.get, ("scale", "bias", "residual"))
        return spec.Layer(squeezed.batch(arrays), scale, bias, residual, given, self.activation, self.epsilon)

    def _inverse(self, arrays: Arrays) -> jax.Array:
        return arrays["inverse"] if self.measures else inverse_deviation(arrays["var"], None, self.epsilon)

    def equations(self, operands: Arrays, outputs: Names) -> Arrays:
        squeezed = Squeezed(operands["x"].shape)
        layer = self._layer(squeezed, squeezed(operands))
        statistics, inverse = equations.statistics_and_inverse(layer)
        y = equations.normalize(layer, statistics.mean, inverse)
        signs = {"signs": _pack_bits((y > 0).reshape(y.shape[0], math.prod(y.shape[1:])))} if "signs" in outputs else {}
        return squeezed.restore({"y": y} | only({"inverse": inverse} | statistics._asdict(), *self._measured) | signs)

    def tangents(self, kept: Arrays, moving: Arrays, outputs: Names) -> Arrays:
        squeezed = Squeezed(kept["x"].shape)
        kept = squeezed(kept | {"inverse": self._inverse(kept)})
        positive = _unpack_bits(kept["signs"], squeezed.shape) if "signs" in kept else None
        return squeezed.restore(equations.tangents(self._layer(squeezed, kept), kept, positive, squeezed(moving)))

    def _normalization(self, arrays: Arrays) -> Arrays:
        """What the kernels make `z = (x - mean) * multiplier + bias` from."""
        multiplier = self._inverse(arrays) * arrays.get("scale", 1)
        bias = arrays.get("bias", jnp.zeros_like(multiplier))
        return only(arrays, "x", "mean") | {"multiplier": multiplier, "bias": bias}

    def _measure(self, call: NativeCall, operands: Arrays) -> Arrays:
        parts = _measure_in_parts(call, operands, "scaled_var")
        statistics = merge_stacked(Statistics(parts["mean"], parts["var"], parts["count"]))
        scaled = merge_stacked(Statistics(parts["mean"] / large_unit(FLOAT32), parts["scaled_var"], parts["count"]))
        return statistics._asdict() | {"inverse": inverse_deviation(statistics.var, scaled.var, self.epsilon)}

    def forward(self, call: NativeCall, operands: Arrays, outputs: Specs) -> Arrays:
        measured = self._measure(call, operands) if self.measures else {}
        inputs = self._normalization(operands | measured) | only(operands, "residual")
        function = activations.attributes(self.activation)
        return measured | call("batch_normalize", inputs, only(outputs, "y", "signs"), **function)

    def backward(self, call: NativeCall, arrays: Arrays, wanted: Specs) -> Arrays:
        function = activations.attributes(self.activation)
        operands = self._normalization(arrays) | only(arrays, "dy", "signs")
        if self.activation not in (None, "relu"):
            operands |= only(arrays, "residual")
        specs = _per_channel(call.shape(arrays["x"]), "plain", "weighted")
        if "dy" in arrays:
            sums = call("batch_gradient_sums", operands, specs, **function)
        else:
            sums = {name: jnp.zeros(call.groups + shape, dtype) for name, (shape, dtype) in specs.items()}
        inverse, multiplier = self._inverse(arrays), operands["multiplier"]
        # The gradient of a huge variance would underflow.
        unit = jnp.minimum(inverse, 1) if self.measures else jnp.ones_like(inverse)
        dscale = sums["weighted"] * inverse
        dmean, dvar = -sums["plain"] * multiplier, -0.5 * dscale * (multiplier * (inverse / unit))
        gradients = {"dscale": dscale, "dbias": sums["plain"], "dmean": dmean, "dvar": dvar}
        if results := only(wanted, "dx", "dresidual"):
            if self.measures:
                operands |= _through_statistics(arrays, dmean, dvar, unit) | only(arrays, "mask") | {"unit": unit}
            gradients |= call("batch_gradient", operands, results, **function)
        return gradients


def _pack_bits(flags: jax.Array) -> jax.Array:
    rows, count = flags.shape
    padded = jnp.pad(flags.astype(np.uint8), [(0, 0), (0, -count % 8)]).reshape(rows, -(-count // 8), 8)
    return (padded << np.arange(8, dtype=np.uint8)[None, None]).sum(-1, np.uint8)


def _unpack_bits(bits: jax.Array, shape: Shape) -> jax.Array:
    flags = bits[..., None] >> np.arange(8, dtype=np.uint8)[None, None] & 1 != 0
    return jax.lax.collapse(flags, 1)[:, : math.prod(shape[1:])].reshape(shape)


def _statistics_in(results: Arrays, batch: spec.Batch) -> Statistics:
    return Statistics(*(results[name].reshape(batch.channels) for name in Statistics._fields))


def measure(batch: spec.Batch) -> Statistics:
    if reason := reason_to_fall_back(batch.x.dtype, multiplies=False):
        return on_reference("batch_statistics", equations.measure, batch, reason)
    operands = jax.tree.map(View.of(batch).full, present(x=batch.x, mask=batch.mask))
    return _statistics_in(apply(BatchStatistics(), **operands), batch)


def evaluate(layer: spec.Layer) -> tuple[jax.Array, Statistics]:
    batch, given = layer.batch, layer.statistics
    if reason := reason_to_fall_back(batch.x.dtype, multiplies=False):
        return on_reference("batch_norm", equations.evaluate, layer, reason)
    view = View.of(batch)
    full = present(x=batch.x, residual=layer.residual)
    if len({array.dtype for array in full.values()}) > 1:  # The kernels take one type, and float32 holds both.
        full = {name: array.astype(FLOAT32) for name, array in full.items()}
    per_channel = present(scale=layer.scale, bias=layer.bias) | (
        {"mean": given.mean, "var": given.var} if given else {}
    )
    results = apply(
        BatchNorm(given is None, layer.activation, layer.epsilon, layer.residual is not None, full["x"].dtype),
        **jax.tree.map(view.full, full | present(mask=batch.mask)),
        **jax.tree.map(view.per_channel, per_channel),
    )
    return cast(view.restore(results["y"]), batch.x.dtype), given or _statistics_in(results, batch)


batch_statistics = public_function(spec.Functions(measure, evaluate).batch_statistics)
batch_norm = public_function(spec.Functions(measure, evaluate).batch_norm)
