"""The product as an operation. Either operand may be transposed, and neither is copied for it."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_xsmm._core.arguments import FLOAT32, NATIVE_FLOATS, Arrays, total
from jax_xsmm._core.native_call import NativeCall, Spec, Specs
from jax_xsmm._core.operation import LEAST_WORK, Names, Operand, Operation, Role, derivative
from jax_xsmm._core.passes import apply
from jax_xsmm._ops.product.equations import rounded

_AXES = {"x": "nc", "kernel": "ck", "y": "nk"}


def product_work(rows: int, depth: int, columns: int) -> float:
    """Multiply-adds, and as many more as it takes to pass over the rows."""
    return rows * (depth + 4) * (columns + 4)


@dataclasses.dataclass(frozen=True)
class Product(Operation):
    """One of three matrices from the other two: `y = x @ kernel`, `x = y @ kernel.T` or `kernel = x.T @ y`.

    So the gradients of each of these products are the other two.
    """

    result: str
    compute: np.dtype
    out_dtype: np.dtype = FLOAT32

    @property
    def name(self) -> str:
        return "product"

    def declare(self) -> list[Operand]:
        roles = dict.fromkeys(self.factors(), Role.INPUT) | {self.result: Role.RESULT}
        return [Operand(name, role, 0 if "n" in _AXES[name] else None) for name, role in roles.items()]

    def _sizes(self, operands: Specs) -> dict[str, int]:
        return {axis: size for name in self.factors() for axis, size in zip(_AXES[name], operands[name].shape)}

    def shapes(self, operands: Specs) -> Specs:
        sizes = self._sizes(operands)
        return {self.result: Spec(tuple(sizes[axis] for axis in _AXES[self.result]), self.out_dtype)}

    def work(self, operands: Specs) -> float:
        sizes = self._sizes(operands)
        return product_work(sizes["n"], sizes["c"], sizes["k"])

    def factors(self) -> tuple[str, str]:
        left, right = (name for name in _AXES if name != self.result)
        return left, right

    def is_linear_in(self, names: set[str]) -> bool:
        return len(names) <= 1

    def equations(self, operands: Arrays, outputs: Names) -> Arrays:
        formula = f"{','.join(_AXES[name] for name in self.factors())}->{_AXES[self.result]}"
        factors = [rounded(operands[name], self.compute) for name in self.factors()]
        return {self.result: jnp.einsum(formula, *factors, precision="highest").astype(self.out_dtype)}

    def forward(self, call: NativeCall, operands: Arrays, outputs: Specs) -> Arrays:
        """They are the three products of a dense layer."""
        attributes = {"activation": 0, "compute": NATIVE_FLOATS.index(self.compute)}
        if self.result == "y":
            return call("dense_forward", operands, outputs, **attributes)
        factors = {derivative(name) if name == "y" else name: array for name, array in operands.items()}
        (array,) = call(
            "dense_backward", factors, {derivative(self.result): outputs[self.result]}, **attributes
        ).values()
        return {self.result: array}

    def tangents(self, kept: Arrays, moving: Arrays, outputs: Names) -> Arrays:
        unrounded = dataclasses.replace(self, out_dtype=FLOAT32)
        terms = [unrounded(**kept | {name: tangent}) for name, tangent in moving.items()]
        return {self.result: sum(terms[1:], terms[0]).astype(self.out_dtype)}

    def gradients(self, kept: Arrays, cotangents: Arrays, wanted: Names) -> Arrays:
        arrays = kept | cotangents
        return {name: dataclasses.replace(self, result=name, out_dtype=kept[name].dtype)(**arrays) for name in wanted}

    def __call__(self, **arrays: jax.Array) -> jax.Array:
        return apply(self, **{name: arrays[name] for name in self.factors()})[self.result]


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
