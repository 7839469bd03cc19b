"""Moving the channels of float32 images from first to last, or back. XLA is slower at it."""

import dataclasses
import math

import jax

from jax_xsmm._core.arguments import FLOAT32, Arrays
from jax_xsmm._core.native_call import NativeCall, Spec, Specs
from jax_xsmm._core.operation import Names, Operand, Operation, Role
from jax_xsmm._core.passes import apply

_WORK_PER_ELEMENT = 16


@dataclasses.dataclass(frozen=True)
class Transposition(Operation):
    """`[N, rows, columns]` to `[N, columns, rows]`."""

    rows: int
    columns: int

    @property
    def name(self) -> str:
        return "transposition"

    def declare(self) -> list[Operand]:
        return [Operand("x", Role.INPUT, 0), Operand("y", Role.RESULT, 0)]

    def _batch(self, arrays: Specs) -> int:
        return next(iter(arrays.values())).shape[0]

    def shapes(self, operands: Specs) -> Specs:
        return {"y": Spec((self._batch(operands), self.columns, self.rows), FLOAT32)}

    def work(self, operands: Specs) -> float:
        return _WORK_PER_ELEMENT * self._batch(operands) * self.rows * self.columns

    def forgets(self) -> Names:
        return ("x",)

    def recall(self, inputs: Specs) -> Specs:
        return {"x": Spec((self._batch(inputs), self.rows, self.columns), FLOAT32)}

    def is_linear_in(self, names: set[str]) -> bool:
        return True

    def equations(self, operands: Arrays, outputs: Names) -> Arrays:
        return {"y": operands["x"].mT}

    def tangents(self, kept: Arrays, moving: Arrays, outputs: Names) -> Arrays:
        return apply(self, **moving)

    def gradients(self, kept: Arrays, cotangents: Arrays, wanted: Names) -> Arrays:
        return {"x": _transposed(cotangents["y"])}

    def forward(self, call: NativeCall, operands: Arrays, outputs: Specs) -> Arrays:
        return call("transpose", operands, outputs)


def _transposed(x: jax.Array) -> jax.Array:
    return apply(Transposition(*x.shape[1:]), x=x)["y"]


def to_last(x: jax.Array) -> jax.Array:
    batch, channels, *space = x.shape
    return _transposed(x.reshape(batch, channels, math.prod(space))).reshape(batch, *space, channels)


def to_first(x: jax.Array) -> jax.Array:
    batch, *space, channels = x.shape
    return _transposed(x.reshape(batch, math.prod(space), channels)).reshape(batch, channels, *space)
