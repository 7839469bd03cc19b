"""The layer as an operation: one native call each way."""

import dataclasses
import math

import jax
import jax.export

from jax_xsmm._core.arguments import FLOAT32, Arrays, Shape, cast, native_operand, native_result, only, present
from jax_xsmm._core.fallback import on_reference, reason_to_fall_back
from jax_xsmm._core.machine import always_native
from jax_xsmm._core.native_call import NativeCall, Spec, Specs
from jax_xsmm._core.operation import LEAST_WORK, Operand, Role, derivative
from jax_xsmm._core.passes import apply
from jax_xsmm._core.public import public_function
from jax_xsmm._ops.dense import equations, spec
from jax_xsmm._ops.kernels.operands import KernelOperand
from jax_xsmm._ops.product import native as product
from jax_xsmm._ops.product.epilogue import LIKE_Y, PER_COLUMN
from jax_xsmm._ops.product.equations import rounded
from jax_xsmm._ops.product.fused import FusedLayer

_NARROW = 4  # Times fewer columns than rows and inputs.
# XLA fuses a layer's neighbours into its own bias and activation, which a foreign call takes this much work to make up.
_LEAST_GAINFUL_WORK = 1 << 20
_TRANSPOSED = "kernel", -2


@dataclasses.dataclass(frozen=True)
class Dense(FusedLayer):
    kernel: KernelOperand

    @property
    def name(self) -> str:
        return "dense"

    def declare(self) -> list[Operand]:
        return [
            Operand("x", Role.INPUT, row_axis=0),
            *self.kernel.declare(),
            Operand("transposed_kernel", Role.INTERNAL, column_axis=0),
            Operand("dx_so_far", Role.INTERNAL, row_axis=0, reused_by="dx"),  # From other layers that read x.
            *self._declare_epilogue(has_columns=True),
        ]

    def _y_shape(self, rows: int) -> Shape:
        return rows, self.kernel.shape[1]

    def work(self, operands: Specs) -> float:
        rows = operands["x"].shape[0]
        return product.lone_product_work(rows, *self.kernel.shape) + self.kernel.unpacking_work(operands)

    def multiply_adds(self, operands: Specs) -> float:
        return operands["x"].shape[0] * math.prod(self.kernel.shape)

    def has_large_kernel(self, operands: Specs) -> bool:
        return "kernel" in operands and product.is_kernel_large(operands["x"].shape[0], *self.kernel.shape)

    def maps_by_rules(self, changing: set[str]) -> bool:
        """Members that share the kernel are rows of one product, though their epilogues differ."""
        return not changing & {name for one in self.kernel.declare() for name in (one.name, derivative(one.name))}

    def side_by_side(self, count: int, operands: Specs) -> "Dense | None":
        """Narrow members that share `x` read it once, and sum its gradient in the product. Their kernels are copied."""
        inputs, outputs = self.kernel.shape
        rows = operands["x"].shape[0]
        if any(map(jax.export.is_symbolic_dim, (count, rows, inputs, outputs))) or "kernel" not in operands:
            return None
        if _NARROW * outputs > min(rows, inputs):
            return None
        return dataclasses.replace(self, kernel=dataclasses.replace(self.kernel, shape=(inputs, count * outputs)))

    def _product(self, operands: Arrays) -> jax.Array:
        return product.multiply(operands["x"], self.kernel.plain(operands), self.compute, self.least_work)

    def _push_product(self, kept: Arrays, moving: Arrays) -> jax.Array | None:
        factors = kept["x"], self.kernel.plain(kept)
        return product.push(factors, (moving.get("x"), self.kernel.tangent(moving)), self.compute, self.least_work)

    def _call(self, call: NativeCall, target: str, operands: Arrays, results: Specs) -> Arrays:
        """Reads a plain kernel, and writes its gradient, as it lies in memory."""
        inputs, outputs = self.kernel.shape
        if _TRANSPOSED not in call.context.swapped:
            return call(target, operands, results, **self._attributes)
        operands, results = dict(operands), dict(results)
        if "kernel" in operands:
            operands["transposed_kernel"] = operands.pop("kernel").mT  # XLA cancels the two transpositions.
        if "dkernel" in results:
            results["dtransposed_kernel"] = Spec((outputs, inputs), results.pop("dkernel").dtype)
        written = call(target, operands, results, **self._attributes)
        return written | ({"dkernel": written["dtransposed_kernel"].mT} if "dtransposed_kernel" in written else {})

    def forward(self, call: NativeCall, operands: Arrays, outputs: Specs) -> Arrays:
        if "panels" in operands:
            operands = only(operands, "x", *PER_COLUMN, *LIKE_Y) | {"packed_kernel": operands["panels"]}
        return self._call(call, "dense_forward", self._with_float32_columns(operands), outputs)

    def backward(self, call: NativeCall, arrays: Arrays, wanted: Specs) -> Arrays:
        operands, results = self._backward_buffers(arrays, wanted)
        results = only(self.kernel.plain_specs(wanted), "dx", "dkernel") | results
        # For one row the kernel's gradient is `x` times the bias's, which XLA fuses into whatever adds it up.
        is_outer = call.shape(arrays["x"])[0] == 1 and "scale" not in self.epilogue and not always_native.value
        if outer := results.pop("dkernel", None) if is_outer else None:
            results["dbias"] = Spec(self.kernel.shape[1:], FLOAT32)
        if "dkernel" in results:
            operands["x"] = arrays["x"]
        if "dx" in results:
            operands |= self.kernel.for_backward(arrays) | only(arrays, "dx_so_far")
        gradients = self._call(call, "dense_backward", operands, results) if results else {}
        if outer:
            x, dz = rounded(arrays["x"].mT, self.compute), rounded(gradients["dbias"][..., None, :], self.compute)
            dkernel = (dz.mT * x.mT).mT if _TRANSPOSED in call.context.swapped else x * dz
            gradients["dkernel"] = dkernel.astype(outer.dtype)
        return self.kernel.encode_gradient(gradients, wanted) | self._epilogue_gradients(
            call, arrays, gradients, wanted
        )


def as_operation(layer: spec.Layer, optional: bool) -> tuple[Dense, Arrays]:
    """With its operands. An `optional` layer stands in for the user's own, and so must be large enough to gain."""
    *batch, inputs = layer.x.shape
    rows, kernel = math.prod(batch), KernelOperand("kernel", (inputs, layer.kernel.shape[1]))
    epilogue = layer.epilogue.reshaped(lambda array: array.reshape(rows, kernel.shape[1])).in_native_types()
    operation = Dense(
        epilogue.steps,
        layer.compute,
        native_result(layer.out_dtype),
        kernel,
        added=epilogue.added,
        least_work=_LEAST_GAINFUL_WORK if optional else LEAST_WORK,
    )
    operands = (
        {"x": native_operand(layer.x, layer.compute).reshape(rows, inputs)}
        | epilogue.arrays
        | present(panels=layer.panels)
    )
    return operation, operands | kernel.encode(layer.kernel, layer.compute, may_be_compressed=True)


def evaluate(layer: spec.Layer, optional: bool = False) -> jax.Array:
    if reason := reason_to_fall_back(layer.compute):
        return on_reference("dense", equations.evaluate, layer, reason)
    operation, operands = as_operation(layer, optional)
    return cast(apply(operation, **operands)["y"].reshape(*layer.x.shape[:-1], layer.kernel.shape[1]), layer.out_dtype)


dense = public_function(spec.Functions(evaluate).dense)
