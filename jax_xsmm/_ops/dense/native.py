"""The layer as an operation: one native call each way."""

import dataclasses
import math

import jax
import numpy as np

from jax_xsmm._core import activations
from jax_xsmm._core.arguments import FLOAT32, NATIVE_FLOATS, Arrays, native_operand, native_result, only
from jax_xsmm._core.fallback import on_reference
from jax_xsmm._core.native_call import NativeCall, Spec, Specs
from jax_xsmm._core.operation import Names, Operand, Operation, Role
from jax_xsmm._core.passes import apply
from jax_xsmm._core.public import public_function
from jax_xsmm._ops.dense import equations, spec
from jax_xsmm._ops.kernels.operands import KernelOperand
from jax_xsmm._ops.product import native as product


@dataclasses.dataclass(frozen=True)
class Dense(Operation):
    kernel: KernelOperand
    activation: str | None
    compute: np.dtype
    out_dtype: np.dtype

    @property
    def name(self) -> str:
        return "dense"

    def declare(self) -> list[Operand]:
        return [
            Operand("x", Role.INPUT, row_axis=0),
            *self.kernel.declare(),
            Operand("bias", Role.INPUT),
            Operand("y", Role.RESULT, row_axis=0),
            Operand("kept", Role.SAVED, row_axis=0),  # What the activation's derivative is a function of.
        ]

    def shapes(self, operands: Specs) -> Specs:
        shape = operands["x"].shape[0], self.kernel.shape[1]
        return {"y": Spec(shape, self.out_dtype), "kept": Spec(shape, FLOAT32)}

    def is_linear_in(self, names: set[str]) -> bool:
        return self.activation is None and len(names - {"bias"}) <= 1

    def saves(self, moving: Names) -> Names:
        return () if self.activation is None else (self._kept,)

    @property
    def _kept(self) -> str:
        """The output gives the derivative, unless that needs the input or the digits that rounding took."""
        exact = not activations.KEEPS_INPUT[self.activation] and self.out_dtype == FLOAT32
        return "y" if exact or self.activation == "relu" else "kept"

    def equations(self, operands: Arrays, outputs: Names) -> Arrays:
        sums = product.multiply(operands["x"], self.kernel.plain(operands), self.compute)
        z = equations.plus_bias(sums, operands.get("bias"))
        y = activations.activate(self.activation, z)
        return {"y": y.astype(self.out_dtype), "kept": z if activations.KEEPS_INPUT[self.activation] else y}

    def tangents(self, kept: Arrays, moving: Arrays, outputs: Names) -> Arrays:
        factors = kept["x"], self.kernel.plain(kept)
        dsums = product.push(factors, (moving.get("x"), self.kernel.tangent(moving)), self.compute)
        if dsums is None:
            dz = jax.lax.broadcast(moving["bias"], kept["x"].shape[:1])
        else:
            dz = equations.plus_bias(dsums, moving.get("bias"))
        dy = dz if self.activation is None else activations.push(self.activation, kept[self._kept], dz)
        return {"y": dy.astype(self.out_dtype), "kept": dz if activations.KEEPS_INPUT[self.activation] else dy}

    @property
    def _attributes(self) -> dict[str, int]:
        return {"activation": activations.NAMES.index(self.activation), "compute": NATIVE_FLOATS.index(self.compute)}

    def forward(self, call: NativeCall, operands: Arrays, outputs: Specs) -> Arrays:
        return call("dense_forward", operands, outputs, **self._attributes)

    def backward(self, call: NativeCall, arrays: Arrays, wanted: Specs) -> Arrays:
        operands, results = only(arrays, "dy"), self.kernel.plain_specs(wanted)
        if self.activation:
            operands["kept"] = arrays[self._kept]
        if "dkernel" in results:
            operands["x"] = arrays["x"]
        if "dx" in results:
            operands |= self.kernel.for_backward(arrays)
        return self.kernel.encode_gradient(call("dense_backward", operands, results, **self._attributes), wanted)


def evaluate(layer: spec.Layer) -> jax.Array:
    if layer.compute not in NATIVE_FLOATS:
        return on_reference("dense", equations.evaluate, layer, layer.compute)
    *batch, inputs = layer.x.shape
    kernel = KernelOperand("kernel", (inputs, layer.kernel.shape[1]))
    results = apply(
        Dense(kernel, layer.activation, layer.compute, native_result(layer.out_dtype)),
        x=native_operand(layer.x, layer.compute).reshape(math.prod(batch), inputs),
        **kernel.encode(layer.kernel, layer.compute, may_be_compressed=True),
        bias=None if layer.bias is None else layer.bias.astype(FLOAT32),
    )
    return results["y"].reshape(*batch, kernel.shape[1]).astype(layer.out_dtype)


dense = public_function(spec.Functions(evaluate).dense)
