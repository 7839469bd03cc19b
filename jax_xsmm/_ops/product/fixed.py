"""A product whose kernel is the same at every step of a loop, and is packed before it for both directions."""

import dataclasses
import math

import jax
import numpy as np

from jax_xsmm._core.arguments import FLOAT32, NATIVE_FLOATS, Arrays, cast, only, total
from jax_xsmm._core.native_call import NativeCall, Spec, Specs
from jax_xsmm._core.operation import Names, Operand, Operation, Role, operands_of
from jax_xsmm._core.passes import apply
from jax_xsmm._ops.kernels.layouts import pack
from jax_xsmm._ops.product.native import Product, is_kernel_large, product_work

_PANELS = "panels", "transposed_panels"


@dataclasses.dataclass(frozen=True)
class FixedProduct(Operation):
    """`y = x @ kernel`, or `x @ kernel.T`, in float32. The panels only repeat the kernel, so derivatives are its."""

    compute: np.dtype
    transposed: bool = False

    @property
    def name(self) -> str:
        return "packed_product"

    def declare(self) -> list[Operand]:
        return [
            Operand("x", Role.INPUT, row_axis=0),
            Operand("kernel", Role.INPUT),
            *operands_of(Role.FLAGS, *_PANELS),
            Operand("packed_kernel", Role.INTERNAL),
            Operand("y", Role.RESULT, row_axis=0),
        ]

    def shapes(self, operands: Specs) -> Specs:
        return {"y": Spec((operands["x"].shape[0], operands["kernel"].shape[not self.transposed]), FLOAT32)}

    def work(self, operands: Specs) -> float:
        return product_work(operands["x"].shape[0], *operands["kernel"].shape)

    def multiply_adds(self, operands: Specs) -> float:
        return operands["x"].shape[0] * math.prod(operands["kernel"].shape)

    def has_large_kernel(self, operands: Specs) -> bool:
        return is_kernel_large(operands["x"].shape[0], *operands["kernel"].shape)

    def factors(self) -> tuple[str, str]:
        return "x", "kernel"

    def is_linear_in(self, names: set[str]) -> bool:
        return len(names) <= 1

    def _plainly(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        if self.transposed:
            return Product("x", self.compute)(y=x, kernel=kernel)
        return Product("y", self.compute)(x=x, kernel=kernel)

    def _of(self, x: jax.Array, arrays: Arrays) -> jax.Array:
        return apply(self, x=x, **only(arrays, "kernel", *_PANELS))["y"]

    def equations(self, operands: Arrays, outputs: Names) -> Arrays:
        return {"y": self._plainly(operands["x"], operands["kernel"])}

    def tangents(self, kept: Arrays, moving: Arrays, outputs: Names) -> Arrays:
        dy = total(
            self._of(moving["x"], kept) if "x" in moving else None,
            self._plainly(kept["x"], moving["kernel"]) if "kernel" in moving else None,
        )
        return {} if dy is None else {"y": dy}

    def gradients(self, kept: Arrays, cotangents: Arrays, wanted: Names) -> Arrays:
        x, dy, gradients = kept["x"], cotangents["y"], {}
        if "x" in wanted:
            gradients["x"] = cast(dataclasses.replace(self, transposed=not self.transposed)._of(dy, kept), x.dtype)
        if "kernel" in wanted:
            outer = Product("kernel", self.compute, out_dtype=kept["kernel"].dtype)
            gradients["kernel"] = outer(x=dy, y=x) if self.transposed else outer(x=x, y=dy)
        return gradients

    def forward(self, call: NativeCall, operands: Arrays, outputs: Specs) -> Arrays:
        given = {"x": operands["x"], "packed_kernel": operands[_PANELS[self.transposed]]}
        return call("dense_forward", given, outputs, activation=0, compute=NATIVE_FLOATS.index(self.compute))


def prepared(kernel: jax.Array, compute: np.dtype) -> Arrays:
    """All that `multiply` needs of a kernel. XLA drops the second panels unless there is a backward pass."""
    constant = jax.lax.stop_gradient(kernel)
    return {
        "kernel": kernel,
        **{name: pack(one, dtype=compute).panels for name, one in zip(_PANELS, (constant, constant.T))},
    }


def multiply(x: jax.Array, kernel: Arrays, compute: np.dtype) -> jax.Array:
    return apply(FixedProduct(compute), x=x, **kernel)["y"]
