"""The layers as an operation: one native call each way, and one for the steps of their tangents."""

import dataclasses
import math

import jax
import numpy as np

from jax_xsmm._core import activations
from jax_xsmm._core.arguments import FLOAT32, NATIVE_FLOATS, Arrays, cast, native_operand, native_result, only, present
from jax_xsmm._core.fallback import on_reference, reason_to_fall_back
from jax_xsmm._core.native_call import NativeCall, Spec, Specs
from jax_xsmm._core.operation import Names, Operand, Operation, Role, operands_of
from jax_xsmm._core.passes import apply
from jax_xsmm._core.public import public_function
from jax_xsmm._ops.kernels.operands import KernelOperand
from jax_xsmm._ops.product import native as product
from jax_xsmm._ops.recurrent import equations, spec
from jax_xsmm._ops.recurrent.cells import Cell, Rnn
from jax_xsmm._ops.recurrent.tangents import Shares, as_inputs, shares_of, step_through

_SCALES = "factors", "dropout"  # They are nearly always data, so only the rules have their gradients.
_FLAGS = "lengths", "resets", "mask"
_WITHIN_STEPS = "peepholes", "attention", "factors", "projection"  # Their tangents enter a step after its products.


@dataclasses.dataclass(frozen=True)
class Recurrent(Operation):
    cell: Cell
    kernels: tuple[KernelOperand, ...]  # Those that it has of kernel, recurrent_kernel and projection.
    reverse: bool
    time_major: bool
    compute: np.dtype
    out_dtype: np.dtype

    @property
    def name(self) -> str:
        return self.cell.kind

    def declare(self) -> list[Operand]:
        rows = int(self.time_major)
        return [
            Operand("x", Role.INPUT, rows),
            *(operand for kernel in self.kernels for operand in kernel.declare()),
            *operands_of(Role.INPUT, "bias", "recurrent_bias", "peepholes"),
            *operands_of(Role.INPUT, "attention", "factors", row_axis=rows),
            Operand("dropout", Role.INPUT, row_axis=0),
            *(Operand(f"initial_{name}", Role.INPUT, row_axis=0, reused_by=f"final_{name}") for name in ("c", "h")),
            Operand("lengths", Role.FLAGS, row_axis=0),
            *operands_of(Role.FLAGS, "resets", "mask", row_axis=rows),
            *(Operand(name, Role.RESULT, rows, optional=True) for name in ("c", "h")),
            *operands_of(Role.RESULT, "final_c", "final_h", row_axis=0),
            Operand("record", Role.SAVED, row_axis=1),  # In the order that the steps are taken.
        ]

    @property
    def _recurrent_shape(self) -> tuple[int, int]:
        return next(kernel.shape for kernel in self.kernels if kernel.name == "recurrent_kernel")

    def shapes(self, operands: Specs) -> Specs:
        (h_size, width), sequence = self._recurrent_shape, operands["x"].shape[:2]
        steps, rows = sequence if self.time_major else sequence[::-1]
        sizes = {"h": h_size, "c": width // self.cell.gates}
        return (
            {name: Spec((*sequence, sizes[name]), self.out_dtype) for name in self.cell.outputs}
            | {f"final_{name}": Spec((rows, sizes[name]), FLOAT32) for name in self.cell.states}
            | {"record": Spec((steps, rows, self.cell.slots * sizes["c"]), FLOAT32)}
        )

    def work(self, operands: Specs) -> float:
        rows = math.prod(operands["x"].shape[:2])
        return sum(product.product_work(rows, *one.shape) + one.unpacking_work(operands) for one in self.kernels)

    def multiply_adds(self, operands: Specs) -> float:
        return math.prod(operands["x"].shape[:2]) * sum(math.prod(kernel.shape) for kernel in self.kernels)

    def derivative_cost(self, moving: Names) -> float:
        """The state moves with any operand."""
        return 2

    def features(self, operands: Specs) -> Names:
        return tuple(name for name in ("peepholes", "attention", *_FLAGS, *_SCALES) if name in operands)

    def factors(self) -> tuple[str, str]:
        return "x", self.kernels[0].name

    def is_linear_in(self, names: set[str]) -> bool:
        is_linear = isinstance(self.cell, Rnn) and self.cell.activation is None
        kernels = {name for name in names if "kernel" in name}
        return (
            is_linear
            and not names & {*_SCALES}
            and not any("recurrent" in name for name in kernels)
            and not (kernels and "x" in names)
        )

    def saves(self, moving: Names) -> Names:
        return "h", "record"

    def _layer(self, arrays: Arrays) -> spec.Layer:
        kernels = {kernel.name: kernel.plain(arrays) for kernel in self.kernels}
        options = self.reverse, self.time_major, self.compute, self.out_dtype
        return spec.Layer(
            kernels.get("kernel"), kernels["recurrent_kernel"], kernels.get("projection"), arrays, self.cell, *options
        )

    def equations(self, operands: Arrays, outputs: Names) -> Arrays:
        return equations.run(self._layer(operands), product.multiply, "record" in outputs)

    def tangents(self, kept: Arrays, moving: Arrays, outputs: Names) -> Arrays:
        moving = moving | present(**{kernel.name: kernel.tangent(moving) for kernel in self.kernels})
        layer, record = self._layer(kept), kept["record"]
        shares = shares_of(layer, kept["h"], record, moving)
        if "record" in outputs or only(moving, *_WITHIN_STEPS):
            return step_through(layer, record, shares, moving, "record" in outputs)
        kernels = tuple(kernel for kernel in self.kernels if kernel.name != "kernel")
        operands = only(kept, *(one.name for kernel in kernels for one in kernel.declare()))
        operands |= only(kept, "record", "dropout", *_FLAGS, *_WITHIN_STEPS) | only(moving, "initial_c", "initial_h")
        operation = TangentSteps(self.cell, kernels, self.reverse, self.time_major, self.compute, self.out_dtype)
        return apply(operation, x=as_inputs(layer, record, shares), **operands)

    @property
    def _attributes(self) -> dict[str, int]:
        return {
            "cell": self.cell.code,
            **activations.attributes(self.cell.activation),
            "compute": NATIVE_FLOATS.index(self.compute),
            "reverse": self.reverse,
            "time_major": self.time_major,
        }

    def forward(self, call: NativeCall, operands: Arrays, outputs: Specs) -> Arrays:
        return call("recurrent_forward", operands, outputs, forget_bias=self.cell.forget_bias, **self._attributes)

    def has_backward_kernel(self, wanted: Names) -> bool:
        return not {*wanted} & {*_SCALES}

    def backward(self, call: NativeCall, arrays: Arrays, wanted: Specs) -> Arrays:
        operands = only(arrays, "x", "h", "record", "initial_h", *_FLAGS, "peepholes", "attention")
        operands |= only(arrays, "factors", "dropout", "dh", "dc", "dfinal_h", "dfinal_c")
        results = wanted
        for kernel in self.kernels:
            operands, results = operands | kernel.for_backward(arrays), kernel.plain_specs(results)
        gradients = call("recurrent_backward", operands, results, **self._attributes)
        for kernel in self.kernels:
            gradients = kernel.encode_gradient(gradients, wanted)
        return gradients


@dataclasses.dataclass(frozen=True)
class TangentSteps(Recurrent):
    """The states' tangents, from the record and the tangents of `x`, which is projected already, and of the first."""

    IS_COMPOSITE = True

    @property
    def name(self) -> str:
        return f"{self.cell.kind} tangent"

    def declare(self) -> list[Operand]:
        return [one._replace(role=Role.INPUT) if one.name == "record" else one for one in super().declare()]

    def shapes(self, operands: Specs) -> Specs:
        return {name: one for name, one in super().shapes(operands).items() if name != "record"}

    def equations(self, operands: Arrays, outputs: Names) -> Arrays:
        layer = self._layer(operands)
        shares = Shares(equations.Timeline.of(layer).read(operands["x"]), [None] * len(self.cell.phases))
        return step_through(layer, operands["record"], shares, only(operands, "initial_c", "initial_h"), False)

    def forward(self, call: NativeCall, operands: Arrays, outputs: Specs) -> Arrays:
        return call("recurrent_tangent", operands, outputs, **self._attributes)


def evaluate(layer: spec.Layer) -> Arrays:
    is_empty = layer.projection is not None and 0 in layer.projection.shape
    if reason := reason_to_fall_back(layer.compute) or ("its projection is empty" if is_empty else None):
        return on_reference(layer.cell.kind, equations.evaluate, layer, reason)
    given = {"kernel": layer.kernel, "recurrent_kernel": layer.recurrent_kernel, "projection": layer.projection}
    kernels = {
        KernelOperand(name, (one.shape[0], one.shape[1]), 1 if name == "projection" else layer.cell.gates): one
        for name, one in given.items()
        if one is not None
    }
    # The backward pass reads the outputs, so they must not be coarser than what the products saw.
    out_dtype = FLOAT32 if layer.compute == FLOAT32 else native_result(layer.out_dtype)
    operation = Recurrent(layer.cell, tuple(kernels), layer.reverse, layer.time_major, layer.compute, out_dtype)

    def rebatched(name: str, array: jax.Array, old: tuple[int, ...], new: tuple[int, ...]) -> jax.Array:
        axis = operation.operands[name].row_axis
        return array if axis is None else array.reshape(*array.shape[:axis], *new, *array.shape[axis + len(old) :])

    def typed(name: str, array: jax.Array) -> jax.Array:
        if operation.operands[name].role is Role.FLAGS:
            return array
        return native_operand(array, x_type) if name == "x" else cast(array, FLOAT32)

    rows, x_type = (math.prod(layer.batch),), FLOAT32 if layer.kernel is None else layer.compute
    operands = {name: typed(name, rebatched(name, array, layer.batch, rows)) for name, array in layer.arrays.items()}
    for operand, kernel in kernels.items():
        operands |= operand.encode(kernel, layer.compute)
    results = {name: rebatched(name, array, rows, layer.batch) for name, array in apply(operation, **operands).items()}
    return results | {name: cast(results[name], layer.out_dtype) for name in layer.cell.outputs}


lstm = public_function(spec.Functions(evaluate).lstm)
gru = public_function(spec.Functions(evaluate).gru)
rnn = public_function(spec.Functions(evaluate).rnn)
