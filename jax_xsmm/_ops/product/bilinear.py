"""What matrix products and convolutions have in common."""

import dataclasses

import jax
import numpy as np

from jax_xsmm._core.arguments import FLOAT32, Arrays
from jax_xsmm._core.native_call import Specs
from jax_xsmm._core.operation import Names, Operand, Operation, Role, derivative
from jax_xsmm._core.passes import apply

_THREE = "x", "kernel", "y"


@dataclasses.dataclass(frozen=True)
class Bilinear(Operation):
    """One of `x`, `kernel` and `y` from the other two: `y` is their product, and the others are its transposes.

    So the gradients of each of the three are the other two.
    """

    result: str
    compute: np.dtype
    out_dtype: np.dtype = dataclasses.field(default=FLOAT32, kw_only=True)

    def declare(self) -> list[Operand]:
        roles = dict.fromkeys(self.factors(), Role.INPUT) | {self.result: Role.RESULT}
        return [Operand(name, role, None if name == "kernel" else 0) for name, role in roles.items()]

    def factors(self) -> tuple[str, str]:
        left, right = (name for name in _THREE if name != self.result)
        return left, right

    def is_linear_in(self, names: set[str]) -> bool:
        return len(names) <= 1

    def as_layer_pass(self, operands: Arrays, outputs: Specs) -> tuple[str, Arrays, Specs]:
        """The pass of a layer with no bias or activation that computes it, and that pass's buffers."""
        if self.result == "y":
            return "forward", operands, outputs
        factors = {derivative(name) if name == "y" else name: array for name, array in operands.items()}
        return "backward", factors, {derivative(self.result): outputs[self.result]}

    def tangents(self, kept: Arrays, moving: Arrays, outputs: Names) -> Arrays:
        unrounded = dataclasses.replace(self, out_dtype=FLOAT32)
        terms = [unrounded(**kept | {name: tangent}) for name, tangent in moving.items()]
        return {self.result: sum(terms[1:], terms[0]).astype(self.out_dtype)}

    def gradients(self, kept: Arrays, cotangents: Arrays, wanted: Names) -> Arrays:
        arrays = kept | cotangents
        return {name: dataclasses.replace(self, result=name, out_dtype=kept[name].dtype)(**arrays) for name in wanted}

    def __call__(self, **arrays: jax.Array) -> jax.Array:
        return apply(self, **{name: arrays[name] for name in self.factors()})[self.result]
