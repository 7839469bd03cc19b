"""Layers that each read the one before, as one forward pass that takes a few rows at a time.

What lies between them never reaches memory. Derivatives need it, so to them these are the layers one by one.
"""

import dataclasses
from collections.abc import Sequence

import jax

from jax_xsmm._core import activations
from jax_xsmm._core.arguments import FLOAT32, Arrays
from jax_xsmm._core.native_call import NativeCall, Spec, Specs
from jax_xsmm._core.operation import Names, Operand, Operation, Role
from jax_xsmm._core.passes import apply
from jax_xsmm._ops.conv import channels, spec
from jax_xsmm._ops.conv.native import Conv, as_operation
from jax_xsmm._ops.product.epilogue import PER_COLUMN
from jax_xsmm._ops.product.numbered import of_layer, outer


@dataclasses.dataclass(frozen=True)
class Chain(Operation):
    """All in float32, on images of two axes. No layer has a gate or a dilated input, and only the last a residual."""

    IS_COMPOSITE = True

    layers: tuple[Conv, ...]
    x_in_planes: bool  # Whether it has its channels first,
    y_in_planes: bool  # and likewise. Then there is no residual.
    least_work: float = dataclasses.field(default=0, kw_only=True, repr=False)

    @property
    def name(self) -> str:
        return "conv"

    @property
    def compute(self) -> object:
        return FLOAT32

    def declare(self) -> list[Operand]:
        own = [
            layer.operands[name]._replace(name=outer(name, index))
            for index, layer in enumerate(self.layers)
            for name in ("kernel", *PER_COLUMN, "residual")
        ]
        return [Operand("x", Role.INPUT, 0), *own, Operand("y", Role.RESULT, 0)]

    def shapes(self, operands: Specs) -> Specs:
        batch, *space, outputs = self.layers[-1].filter.shapes(operands["x"].shape[0])["y"]
        return {"y": Spec((batch, outputs, *space) if self.y_in_planes else (batch, *space, outputs), FLOAT32)}

    def work(self, operands: Specs) -> float:
        return sum(layer.work(operands) for layer in self.layers)

    def multiply_adds(self, operands: Specs) -> float:
        return sum(layer.multiply_adds(operands) for layer in self.layers)

    def features(self, operands: Specs) -> Names:
        return "in one pass", *(feature for layer in self.layers for feature in layer.features({}))

    def maps_by_rules(self, changing: set[str]) -> bool:
        return True

    def joins_rows(self, groups: int, changing: set[str]) -> bool:
        return "x" in changing

    def equations(self, operands: Arrays, outputs: Names) -> Arrays:
        x = channels.to_last(operands["x"]) if self.x_in_planes else operands["x"]
        for index, layer in enumerate(self.layers):
            x = apply(layer, **of_layer(operands, index) | {"x": x})["y"]
        return {"y": channels.to_first(x) if self.y_in_planes else x}

    def forward(self, call: NativeCall, operands: Arrays, outputs: Specs) -> Arrays:
        numbers: list[int] = []
        for layer in self.layers:
            numbers += activations.code(layer.activation), layer.filter.groups
            for axis in layer.filter.geometry:
                numbers += axis.outputs, axis.stride, axis.dilation, axis.low
        return call(
            "conv_chain",
            {name: array.astype(FLOAT32) for name, array in operands.items()},
            outputs,
            layers=tuple(numbers),
            x_in_planes=self.x_in_planes,
            y_in_planes=self.y_in_planes,
            **activations.constants(*(layer.activation for layer in self.layers)),
        )


def evaluate(x: jax.Array, layers: Sequence[spec.Layer], x_in_planes: bool, y_in_planes: bool) -> jax.Array:
    operations, own = zip(*map(as_operation, layers))
    operands = {outer(name, index): array for index, arrays in enumerate(own) for name, array in arrays.items()}
    return apply(Chain(operations, x_in_planes, y_in_planes), x=x, **operands)["y"]
