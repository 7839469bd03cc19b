"""The norms as an operation: one native call each way."""

import dataclasses
import functools
import math

import jax

from jax_xsmm._core import activations
from jax_xsmm._core.arguments import FLOAT32, Arrays, cast, only
from jax_xsmm._core.fallback import on_reference, reason_to_fall_back
from jax_xsmm._core.native_call import NativeCall, Spec, Specs
from jax_xsmm._core.operation import Names, Operand, Operation, Role, operands_of
from jax_xsmm._core.passes import apply
from jax_xsmm._core.public import public_function
from jax_xsmm._ops.row_norm import equations, spec

_WORK_PER_ELEMENT = 128  # XLA takes the equations in many passes.


@dataclasses.dataclass(frozen=True)
class RowNorm(Operation):
    norm: spec.Norm
    has_residual: bool

    @property
    def name(self) -> str:
        return self.norm.name

    def declare(self) -> list[Operand]:
        return [
            *operands_of(Role.INPUT, "x", "residual", row_axis=0),
            *operands_of(Role.INPUT, "scale", "bias"),
            Operand("y", Role.RESULT, row_axis=0),
            Operand("statistics", Role.SAVED, row_axis=0),
        ]

    def shapes(self, operands: Specs) -> Specs:
        return {"y": operands["x"], "statistics": Spec((operands["x"].shape[0], self.norm.groups, 3), FLOAT32)}

    def work(self, operands: Specs) -> float:
        return _WORK_PER_ELEMENT * math.prod(operands["x"].shape)

    def speedup(self, operands: Specs) -> float:
        return 4

    def features(self, operands: Specs) -> Names:
        return tuple(map(str, filter(None, ["residual" * self.has_residual, self.norm.activation])))

    def saves(self, moving: Names) -> Names:
        return ("statistics",)

    def is_linear_in(self, names: set[str]) -> bool:
        return self.norm.activation is None and "x" not in names

    def forgets(self) -> Names:
        return ("residual",) if self.has_residual and self.norm.activation is None else ()

    def recall(self, inputs: Specs) -> Specs:
        return dict.fromkeys(self.forgets(), inputs["x"])

    def equations(self, operands: Arrays, outputs: Names) -> Arrays:
        return equations.run(self.norm, operands)

    def tangents(self, kept: Arrays, moving: Arrays, outputs: Names) -> Arrays:
        return equations.tangents(self.norm, kept, moving)

    @property
    def _attributes(self) -> dict[str, int]:
        activation = activations.attributes(self.norm.activation)
        return {"channel_groups": self.norm.groups, "centred": self.norm.centred, **activation}

    def forward(self, call: NativeCall, operands: Arrays, outputs: Specs) -> Arrays:
        return call("row_norm_forward", operands, outputs, epsilon=self.norm.epsilon, **self._attributes)

    def backward(self, call: NativeCall, arrays: Arrays, wanted: Specs) -> Arrays:
        return call("row_norm_backward", arrays, wanted, **self._attributes)


def evaluate(norm: spec.Norm, arrays: Arrays) -> jax.Array:
    dtype = arrays["x"].dtype
    if reason := reason_to_fall_back(dtype, multiplies=False):
        return on_reference(norm.name, functools.partial(equations.evaluate, norm), arrays, reason)
    full = only(arrays, "x", "residual")
    # The kernels take one type for both, and float32 holds either.
    types = dict.fromkeys(full, dtype) if all(array.dtype == dtype for array in full.values()) else {}
    operands = {name: cast(array, types.get(name, FLOAT32)) for name, array in arrays.items()}
    return cast(apply(RowNorm(norm, "residual" in arrays), **operands)["y"], dtype)


layer_norm = public_function(spec.Functions(evaluate).layer_norm)
rms_norm = public_function(spec.Functions(evaluate).rms_norm)
group_norm = public_function(spec.Functions(evaluate).group_norm)
