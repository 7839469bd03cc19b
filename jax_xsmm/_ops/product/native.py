"""The product as an operation. Either operand may be transposed, and neither is copied for it."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_xsmm._core.arguments import NATIVE_FLOATS, Arrays, total
from jax_xsmm._core.native_call import NativeCall, Spec, Specs
from jax_xsmm._core.operation import LEAST_WORK, Names
from jax_xsmm._ops.product.bilinear import Bilinear
from jax_xsmm._ops.product.equations import rounded

_AXES = {"x": "nc", "kernel": "ck", "y": "nk"}


def product_work(rows: int, depth: int, columns: int) -> float:
    """Multiply-adds, and as many more as it takes to pass over the rows."""
    return rows * (depth + 4) * (columns + 4)


def lone_product_work(rows: int, depth: int, columns: int) -> float:
    """Outside a loop, XLA fuses a kernel of one number into its neighbours for nothing."""
    return 0 if depth == columns == 1 else product_work(rows, depth, columns)


def is_kernel_large(rows: int, depth: int, columns: int) -> bool:
    return depth * columns > rows * (depth + columns)


@dataclasses.dataclass(frozen=True)
class Product(Bilinear):
    """`y = x @ kernel`, `x = y @ kernel.T` or `kernel = x.T @ y`."""

    @property
    def name(self) -> str:
        return "product"

    def _sizes(self, operands: Specs) -> dict[str, int]:
        return {axis: size for name in self.factors() for axis, size in zip(_AXES[name], operands[name].shape)}

    def shapes(self, operands: Specs) -> Specs:
        sizes = self._sizes(operands)
        return {self.result: Spec(tuple(sizes[axis] for axis in _AXES[self.result]), self.out_dtype)}

    def work(self, operands: Specs) -> float:
        sizes = self._sizes(operands)
        return lone_product_work(sizes["n"], sizes["c"], sizes["k"])

    def multiply_adds(self, operands: Specs) -> float:
        return math.prod(self._sizes(operands).values())

    def has_large_kernel(self, operands: Specs) -> bool:
        sizes = self._sizes(operands)
        return is_kernel_large(sizes["n"], sizes["c"], sizes["k"])

    def equations(self, operands: Arrays, outputs: Names) -> Arrays:
        formula = f"{','.join(_AXES[name] for name in self.factors())}->{_AXES[self.result]}"
        factors = [rounded(operands[name], self.compute) for name in self.factors()]
        return {self.result: jnp.einsum(formula, *factors, precision="highest").astype(self.out_dtype)}

    def forward(self, call: NativeCall, operands: Arrays, outputs: Specs) -> Arrays:
        which, given, results = self.as_layer_pass(operands, outputs)
        (array,) = call(
            f"dense_{which}", given, results, activation=0, compute=NATIVE_FLOATS.index(self.compute)
        ).values()
        return {self.result: array}


def multiply(left: jax.Array, right: jax.Array, compute: np.dtype, least_work: float = LEAST_WORK) -> jax.Array:
    """`[..., C]` by `[C, K]`, in float32."""
    *batch, depth = left.shape
    return Product("y", compute, least_work=least_work)(x=left.reshape(math.prod(batch), depth), kernel=right).reshape(
        *batch, right.shape[1]
    )


def push(
    factors: tuple[jax.Array, jax.Array],
    tangents: tuple[jax.Array | None, ...],
    compute: np.dtype,
    least_work: float = LEAST_WORK,
) -> jax.Array | None:
    """The tangent of `multiply`, without its value. None is 0."""
    (left, right), (dleft, dright) = factors, tangents
    return total(
        None if dleft is None else multiply(dleft, right, compute, least_work),
        None if dright is None else multiply(left, dright, compute, least_work),
    )
