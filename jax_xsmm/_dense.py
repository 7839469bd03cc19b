"""The fully connected layer."""

import dataclasses
import math

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_xsmm import _activations
from jax_xsmm._activations import Activation
from jax_xsmm._arguments import FLOAT32, NATIVE_FLOATS, Arrays, native_operand, native_result
from jax_xsmm._explain import on_reference
from jax_xsmm._kernel_layouts import KernelLike
from jax_xsmm._kernel_operands import KernelOperand
from jax_xsmm._native_call import NativeCall
from jax_xsmm._primitive import Names, Operation
from jax_xsmm.reference import _dense as reference


@dataclasses.dataclass(frozen=True)
class Dense(Operation):
    kernel: KernelOperand
    activation: str | None
    compute: np.dtype
    out_dtype: np.dtype

    ROW_AXES = {"x": 0, "y": 0, "kept": 0}

    @property
    def name(self) -> str:
        return "dense"

    @property
    def _attributes(self) -> dict[str, int]:
        return {"activation": _activations.NAMES.index(self.activation), "compute": NATIVE_FLOATS.index(self.compute)}

    def is_linear_in(self, names: set[str]) -> bool:
        return self.activation is None and len(names - {"bias"}) <= 1

    def saved_results(self) -> Names:
        """The output gives the derivative, unless that needs the input or the digits that rounding took."""
        exact = self.activation in ("sigmoid", "tanh") and self.out_dtype == FLOAT32
        return ("y",) if exact or self.activation == "relu" else ()

    def reference(self, operands: Arrays) -> Arrays:
        arrays = operands["x"], self.kernel.plain(operands), operands.get("bias")
        return {"y": reference.evaluate(reference.Layer(*arrays, self.activation, self.compute, self.out_dtype))}

    def forward(self, call: NativeCall, operands: Arrays, for_backward: bool) -> Arrays:
        shape = call.shape(operands["x"])[0], self.kernel.shape[1]
        keeps = for_backward and self.activation and not self.saved_results()
        results = {"y": (shape, self.out_dtype)} | ({"kept": (shape, FLOAT32)} if keeps else {})
        bias = {"bias": operands["bias"].astype(FLOAT32)} if "bias" in operands else {}
        return call("dense_forward", operands | bias, results, **self._attributes)

    def backward(self, call: NativeCall, arrays: Arrays, wanted: Names) -> Arrays:
        operands, results = {"dy": arrays["dy"]}, self.kernel.gradient_spec(arrays, wanted)
        if self.activation:
            operands["kept"] = arrays["y" if self.saved_results() else "kept"]
        if results:
            operands["x"] = arrays["x"]
        if "x" in wanted:
            operands |= self.kernel.for_backward(arrays)
            results |= call.gradient_specs(arrays, ["x"])
        if "bias" in wanted:
            results["dbias"] = self.kernel.shape[1:], FLOAT32
        gradients = call("dense_backward", operands, results, **self._attributes)
        if "bias" in wanted:
            gradients["dbias"] = gradients["dbias"].astype(arrays["bias"].dtype)
        return self.kernel.encode_gradient(gradients, wanted)


def _evaluate(layer: reference.Layer) -> jax.Array:
    if layer.compute not in NATIVE_FLOATS:
        return on_reference("dense", reference.evaluate, layer, layer.compute)
    *batch, inputs = layer.x.shape
    kernel = KernelOperand("kernel", (inputs, layer.kernel.shape[1]))
    results = Dense(kernel, layer.activation, layer.compute, native_result(layer.out_dtype))(
        x=native_operand(layer.x, layer.compute).reshape(math.prod(batch), inputs),
        **kernel.encode(layer.kernel, layer.compute, may_be_compressed=True),
        bias=None if layer.bias is None else native_operand(layer.bias, FLOAT32),
    )
    return results["y"].reshape(*batch, kernel.shape[1]).astype(layer.out_dtype)


def dense(
    x: ArrayLike,
    kernel: KernelLike,
    bias: ArrayLike | None = None,
    *,
    activation: Activation = None,
    dtype: DTypeLike | None = None,
    out_dtype: DTypeLike | None = None,
) -> jax.Array:
    """`activation(x @ kernel + bias)`, in one native call each way.

    Args:
        x: `[..., C]`.
        kernel: `[C, K]`: an array, a `PackedKernel` or a `CompressedKernel`.
        bias: `[K]`, added in float32.
        activation: None, "relu", "sigmoid", "tanh", "gelu" or "silu", or that function of `jax.nn`.
        dtype: The type that `x` and `kernel` are rounded to; by default their promotion. Sums are float32.
        out_dtype: The result's type; by default `dtype`.

    Returns:
        `[..., K]`.
    """
    return reference.run(_evaluate, reference.checked(x, kernel, bias, activation, dtype, out_dtype))
