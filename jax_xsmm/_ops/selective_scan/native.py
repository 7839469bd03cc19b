"""The recurrence as an operation: one native call each way. The backward one computes the states again."""

import dataclasses
import math

import jax.numpy as jnp

from jax_xsmm._core.arguments import FLOAT32, Arrays
from jax_xsmm._core.fallback import on_reference
from jax_xsmm._core.native_call import NativeCall, Specs
from jax_xsmm._core.operation import Names, Operand, Operation, Role, operands_of
from jax_xsmm._core.passes import apply
from jax_xsmm._core.public import public_function
from jax_xsmm._ops.selective_scan import equations, spec

_WORK_PER_STATE = 128


@dataclasses.dataclass(frozen=True)
class SelectiveScan(Operation):
    reverse: bool

    @property
    def name(self) -> str:
        return "selective_scan"

    def declare(self) -> list[Operand]:
        return [
            *operands_of(Role.INPUT, "delta", "drive", "a", "b", "c", "initial", row_axis=0),
            Operand("resets", Role.FLAGS, row_axis=0),
            *(Operand(name, Role.RESULT, row_axis=0, optional=True) for name in ("y", "final")),
        ]

    def shapes(self, operands: Specs) -> Specs:
        return {"y": operands["delta"], "final": operands["a"]}

    def work(self, operands: Specs) -> float:
        return _WORK_PER_STATE * self.multiply_adds(operands)

    def speedup(self, operands: Specs) -> float:
        return 4

    def multiply_adds(self, operands: Specs) -> float:
        return math.prod(operands["delta"].shape) * operands["a"].shape[-1]

    def features(self, operands: Specs) -> Names:
        return ("resets",) * ("resets" in operands)

    def is_linear_in(self, names: set[str]) -> bool:
        return names in ({"c"}, {"b"}) or names <= {"drive", "initial"}

    def unaffected_by(self, names: set[str]) -> Names:
        return ("final",) if names <= {"c"} else ()

    def equations(self, operands: Arrays, outputs: Names) -> Arrays:
        return equations.evaluate(operands | {"c": operands.get("c", operands["b"])}, self.reverse)

    def forward(self, call: NativeCall, operands: Arrays, outputs: Specs) -> Arrays:
        return call("selective_scan_forward", {"c": operands["b"]} | operands, outputs, reverse=self.reverse)

    def backward(self, call: NativeCall, arrays: Arrays, wanted: Specs) -> Arrays:
        absent = {"c": arrays["b"], "dy": jnp.zeros_like(arrays["delta"])}
        return call("selective_scan_backward", absent | arrays, wanted, reverse=self.reverse)


def evaluate(arrays: Arrays, reverse: bool) -> Arrays:
    if (dtype := arrays["a"].dtype) != FLOAT32:
        reason = f"the kernels have no {dtype}"
        return on_reference("selective_scan", lambda own: equations.evaluate(own, reverse), arrays, reason)
    return apply(SelectiveScan(reverse), **arrays)


selective_scan = public_function(spec.Functions(evaluate).selective_scan)
