"""The pools as operations. Neither keeps its input for the gradient."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jax_xsmm._core.arguments import Arrays
from jax_xsmm._core.fallback import on_reference, reason_to_fall_back
from jax_xsmm._core.native_call import NativeCall, Spec, Specs
from jax_xsmm._core.operation import Names, Operand, Operation, Role, zeros_among
from jax_xsmm._core.passes import apply
from jax_xsmm._core.public import public_function
from jax_xsmm._ops.pool import equations, spec
from jax_xsmm._ops.windows.geometry import Geometry

MOST_PLACES = 0xFFFF  # In a window.
_WORK_PER_TAP = 32  # XLA's windows are loops over single numbers.


@dataclasses.dataclass(frozen=True)
class _Pool(Operation):
    geometry: Geometry
    dtype: np.dtype

    def _image(self, name: str, others: Specs) -> Spec:
        """The spec of `x` or of `y`, from any array of the pass."""
        batch, *_, channels = next(iter(others.values())).shape
        return Spec((batch, *self.geometry.each("size" if name == "x" else "outputs"), channels), self.dtype)

    def work(self, operands: Specs) -> float:
        return _WORK_PER_TAP * self.geometry.volume("window") * float(np.prod(self._image("y", operands).shape))

    def recall(self, inputs: Specs) -> Specs:
        return {name: self._image(name, inputs) for name in self.forgets()}

    def _slide(self, call: NativeCall, target: str, operands: Arrays, results: Specs, **attributes: float) -> Arrays:
        window = self.geometry.each("window")
        return call(target, operands, results, geometry=self.geometry.attribute, window=window, **attributes)


@dataclasses.dataclass(frozen=True)
class MaxPool(_Pool):
    least_work: float = dataclasses.field(default=0, kw_only=True, repr=False)  # Its equations gather, which is slow.

    @property
    def name(self) -> str:
        return "max_pool"

    def declare(self) -> list[Operand]:
        return [Operand("x", Role.INPUT, 0), Operand("y", Role.RESULT, 0), Operand("places", Role.SAVED, 0)]

    @property
    def _place_type(self) -> np.dtype:
        return np.min_scalar_type(self.geometry.volume("window"))

    def shapes(self, operands: Specs) -> Specs:
        y = self._image("y", operands)
        return {"y": y, "places": Spec(y.shape, self._place_type)}

    def saves(self, moving: Names) -> Names:
        return ("places",)

    def forgets(self) -> Names:
        return ("x",)

    def equations(self, operands: Arrays, outputs: Names) -> Arrays:
        results = {"y": equations.maxima(operands["x"], self.geometry)}
        if "places" in outputs:
            results["places"] = equations.places_of_maxima(operands["x"], self.geometry).astype(self._place_type)
        return results

    def tangents(self, kept: Arrays, moving: Arrays, outputs: Names) -> Arrays:
        return {"y": equations.at_places(moving["x"], self.geometry, kept["places"])}

    def forward(self, call: NativeCall, operands: Arrays, outputs: Specs) -> Arrays:
        return self._slide(call, "max_pool", operands, outputs)

    def backward(self, call: NativeCall, arrays: Arrays, wanted: Specs) -> Arrays:
        return self._slide(call, "max_pool_gradient", arrays, wanted)


@dataclasses.dataclass(frozen=True)
class SumPool(_Pool):
    """`y` from `x`, or the transpose of that. Each is its own tangent, and the other's gradient."""

    factor: float
    result: str = "y"

    @property
    def source(self) -> str:
        return "x" if self.result == "y" else "y"

    @property
    def name(self) -> str:
        return "avg_pool" if self.result == "y" else "avg_pool gradient"

    def declare(self) -> list[Operand]:
        return [Operand(self.source, Role.INPUT, 0), Operand(self.result, Role.RESULT, 0)]

    def shapes(self, operands: Specs) -> Specs:
        return {self.result: self._image(self.result, operands)}

    def forgets(self) -> Names:
        return (self.source,)

    def is_linear_in(self, names: set[str]) -> bool:
        return True

    def equations(self, operands: Arrays, outputs: Names) -> Arrays:
        if self.result == "y":
            return {"y": equations.sums(operands["x"], self.geometry, self.factor)}
        point = zeros_among(self._image("x", {"y": Spec(operands["y"].shape, self.dtype)}), operands)
        return {"x": jax.vjp(lambda x: equations.sums(x, self.geometry, self.factor), point)[1](operands["y"])[0]}

    def tangents(self, kept: Arrays, moving: Arrays, outputs: Names) -> Arrays:
        return apply(self, **moving)

    def gradients(self, kept: Arrays, cotangents: Arrays, wanted: Names) -> Arrays:
        if self.result == "y" and all(axis[1:] == (axis.size, 1, 1, 1, 0, 0) for axis in self.geometry):
            dy = cotangents["y"]  # Of a global pool, which XLA broadcasts as it adds it to the other gradients.
            return {"x": jnp.broadcast_to(dy * self.factor, self._image("x", {"y": Spec(dy.shape, dy.dtype)}).shape)}
        return apply(dataclasses.replace(self, result=self.source), **cotangents)

    def forward(self, call: NativeCall, operands: Arrays, outputs: Specs) -> Arrays:
        return self._slide(call, "sum_pool", operands, outputs, factor=self.factor)


def _evaluate(pool: _Pool, x: jax.Array, reference: Callable[[jax.Array], jax.Array]) -> jax.Array:
    reason = reason_to_fall_back(x.dtype, multiplies=False) or pool.geometry.reason_to_fall_back
    if reason or pool.geometry.volume("window") > MOST_PLACES:
        return on_reference(pool.name, reference, x, reason or f"the window has over {MOST_PLACES} places")
    return apply(pool, x=x)["y"] if pool.geometry.volume("outputs") else reference(x)


def maxima(x: jax.Array, geometry: Geometry) -> jax.Array:
    return _evaluate(MaxPool(geometry, x.dtype), x, lambda x: equations.maxima(x, geometry))


def sums(x: jax.Array, geometry: Geometry, factor: float) -> jax.Array:
    return _evaluate(SumPool(geometry, x.dtype, factor), x, lambda x: equations.sums(x, geometry, factor))


_functions = spec.Functions(maxima, sums)
max_pool, avg_pool = public_function(_functions.max_pool), public_function(_functions.avg_pool)
