"""Batch-reduce GEMM, for users' own fused layers."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_xsmm import _activations
from jax_xsmm._arguments import FLOAT32, NATIVE_FLOATS, Arrays, native_operand, native_result
from jax_xsmm._explain import on_reference
from jax_xsmm._native_call import NativeCall
from jax_xsmm._primitive import Names, Operation
from jax_xsmm.reference import _brgemm as reference

_POST_OP_CODES = {name: code for code, name in (*enumerate(_activations.NAMES), *enumerate(reference.BINARY_OPS, 64))}


@dataclasses.dataclass(frozen=True)
class Brgemm(Operation):
    """It has no rows: every mapped axis is a group axis, along which no operand is ever copied."""

    post_ops: tuple[str | None, ...]
    out_dtype: np.dtype

    @property
    def name(self) -> str:
        return "brgemm"

    def is_linear_in(self, names: set[str]) -> bool:
        return set(self.post_ops) <= {None, "add", "mul"} and names - {"c", "bias"} in (set(), {"a"}, {"b"})

    def _product(self, arrays: Arrays) -> reference.Product:
        return reference.Product(arrays, self.post_ops, self.out_dtype)

    def reference(self, operands: Arrays) -> Arrays:
        return {"y": reference.evaluate(self._product(operands))}

    def forward(self, call: NativeCall, operands: Arrays, for_backward: bool) -> Arrays:
        operands = dict(operands)
        if "out_zero_point" in operands and self._product(operands).exact:
            operands["exact_out_zero_point"] = operands.pop("out_zero_point")
        elif "out_zero_point" in operands:
            operands["out_zero_point"] = operands["out_zero_point"].astype(FLOAT32)
        results = {"y": ((operands["a"].shape[-2], operands["b"].shape[-1]), self.out_dtype)}
        return call("brgemm", operands, results, post_ops=tuple(_POST_OP_CODES[name] for name in self.post_ops))

    def backward(self, call: NativeCall, arrays: Arrays, wanted: Names) -> Arrays:
        """JAX differentiates the epilogue, at sums that are recomputed if it needs them. The products are dense's."""
        a, b = arrays["a"], arrays["b"]
        sums = Brgemm((), FLOAT32).forward(call, {"a": a, "b": b}, False)["y"]
        moved = {name: arrays[name] for name in wanted if name not in ("a", "b")}
        y, pullback = jax.vjp(
            lambda sums, moved: reference.epilogue(self._product(arrays | moved), sums),
            sums,
            {name: jnp.broadcast_to(array, call.groups + call.shape(array)) for name, array in moved.items()},
        )
        dsums, dmoved = pullback(jnp.broadcast_to(arrays["dy"], y.shape))
        gradients = {f"d{name}": gradient for name, gradient in dmoved.items()}

        each = dataclasses.replace(call, groups=(*call.groups, a.shape[-3]))
        compute = NATIVE_FLOATS.index(jnp.result_type(a, b))
        for name, own, other, array in (("a", "dx", "kernel", b), ("b", "dkernel", "x", a)):
            if name in wanted:
                operands = {"dy": dsums[..., None, :, :], other: array}
                results = {own: (arrays[name].shape[-2:], arrays[name].dtype)}
                gradients[f"d{name}"] = each("dense_backward", operands, results, activation=0, compute=compute)[own]
        return gradients


def _evaluate(product: reference.Product) -> jax.Array:
    arrays = dict(product.arrays)
    if not product.integer:
        if (compute := jnp.result_type(arrays["a"], arrays["b"])) not in NATIVE_FLOATS:
            return on_reference("brgemm", reference.evaluate, product, compute)
        for name in ("a", "b"):
            arrays[name] = native_operand(arrays[name], compute)
            if f"{name}_zero_point" in arrays:
                arrays[name] -= arrays.pop(f"{name}_zero_point")[None]
    written = product.out_dtype if product.out_dtype in reference.INTEGER_RESULTS else native_result(product.out_dtype)
    return Brgemm(product.post_ops, written)(**arrays)["y"].astype(product.out_dtype)


def brgemm(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1.0,
    beta: ArrayLike = 1.0,
    bias: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    post_ops: Sequence[reference.PostOp] = (),
    a_zero_point: ArrayLike | None = None,
    b_zero_point: ArrayLike | None = None,
    out_zero_point: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
) -> jax.Array:
    """`alpha * sum((a[i] - a_zero_point) @ (b[i] - b_zero_point)) + beta * c` and an epilogue, in one native call.

    Args:
        a: `[B, M, K]`: float32, bfloat16, int8 or uint8.
        b: `[B, K, N]`: floating point if `a` is, and else int8 or uint8.
        c: `[M, N]`; ignored, NaN included, if `beta` is 0.
        alpha: A scalar.
        beta: A scalar.
        bias: `[N]`, added first.
        scale: A scalar or `[N]`, multiplied next.
        post_ops: Applied next, in order: an activation, or `(op, array)` with op "add", "mul", "max" or "min" and an
            array that broadcasts to `[M, N]`.
        a_zero_point: A scalar or `[K]`.
        b_zero_point: A scalar.
        out_zero_point: A scalar or `[N]`, added last.
        out_dtype: By default the operands' floating-point type, or float32. int8, uint8 and int32 round half to even
            and saturate; int32 with nothing but zero points is exact.

    Returns:
        `[M, N]`.
    """
    epilogue = alpha, beta, bias, scale, post_ops
    zero_points = a_zero_point, b_zero_point, out_zero_point
    return reference.run(_evaluate, reference.checked(a, b, c, *epilogue, *zero_points, out_dtype))
