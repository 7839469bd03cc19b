"""Batch-reduce GEMM: its arguments, its sum and its epilogue."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_xsmm import _activations, _arguments
from jax_xsmm._activations import Activation
from jax_xsmm._arguments import FLOAT32, Arrays, static
from jax_xsmm._sharding import on_auto_axes, product_spec, spec_of

PostOp = Activation | tuple[str, ArrayLike]

# A name's position is part of its code in the native call, and so in exported programs: only append.
BINARY_OPS = {"add": jnp.add, "mul": jnp.multiply, "max": jnp.maximum, "min": jnp.minimum}
BYTES = (np.dtype(np.int8), np.dtype(np.uint8))
INTEGER_RESULTS = (*BYTES, np.dtype(np.int32))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Product:
    # a and b, and as matrices those given of alpha, c with beta, bias, scale, the zero points and post_op_0, ...
    arrays: Arrays
    post_ops: tuple[str | None, ...] = static()
    out_dtype: np.dtype = static()

    @property
    def integer(self) -> bool:
        return self.arrays["a"].dtype in BYTES

    @property
    def exact(self) -> bool:
        """Whether the result never passes through floating point."""
        integers = all(jnp.issubdtype(array.dtype, jnp.integer) for array in self.arrays.values())
        return integers and self.out_dtype == np.int32 and not self.post_ops


def _scalar_or_vector(name: str, value: ArrayLike, size: int) -> jax.Array:
    result = _arguments.array(name, value)
    if result.shape not in ((), (size,)):
        raise ValueError(f"{name} must be a scalar or have shape ({size},), got {result.shape}")
    return result


def _checked_operands(a: ArrayLike, b: ArrayLike) -> tuple[jax.Array, jax.Array]:
    a, b = _arguments.array("a", a), _arguments.array("b", b)
    if a.ndim != 3:
        raise ValueError(f"a must have shape [B, M, K], got {a.shape}")
    if b.ndim != 3 or b.shape[:2] != (a.shape[0], a.shape[2]):
        raise ValueError(f"b must have shape [{a.shape[0]}, {a.shape[2]}, N] to match a {a.shape}, got {b.shape}")
    floats = jnp.issubdtype(a.dtype, jnp.inexact) and jnp.issubdtype(b.dtype, jnp.inexact)
    if not floats and not (a.dtype in BYTES and b.dtype in BYTES):
        raise TypeError(f"a and b must both be floating point, or both int8 or uint8; got {a.dtype} and {b.dtype}")
    # The type of a weakly typed operand is the other's.
    a, b = (one.astype(jnp.result_type(a, b)) if jax.typeof(one).weak_type else one for one in (a, b))
    return a, b


def checked(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None,
    alpha: ArrayLike,
    beta: ArrayLike,
    bias: ArrayLike | None,
    scale: ArrayLike | None,
    post_ops: Sequence[PostOp],
    a_zero_point: ArrayLike | None,
    b_zero_point: ArrayLike | None,
    out_zero_point: ArrayLike | None,
    out_dtype: DTypeLike | None,
) -> Product:
    a, b = _checked_operands(a, b)
    (_, m, k), n, integer = a.shape, b.shape[2], a.dtype in BYTES
    compute = FLOAT32 if integer else jnp.result_type(a, b)

    floats = _arguments.present(c=_arguments.optional("c", c, (m, n)), bias=_arguments.optional("bias", bias, (n,)))
    if not (isinstance(alpha, int | float | np.number) and alpha == 1):
        factor = _arguments.array("alpha", alpha, ())
        floats |= {"alpha": factor} if a.shape[0] != 0 else {}
    if c is not None:
        floats["beta"] = _arguments.array("beta", beta, ())
    if scale is not None:
        floats["scale"] = _scalar_or_vector("scale", scale, n)
    if isinstance(post_ops, str) or not isinstance(post_ops, Sequence):
        raise TypeError(f"post_ops must be a sequence of activations and (op, array) pairs, got {post_ops!r}")
    names: list[str | None] = []
    for index, post_op in enumerate(post_ops):
        argument = f"post_ops[{index}]"
        if not isinstance(post_op, tuple | list):
            names.append(_activations.name_of(post_op, argument))
            continue
        if len(post_op) != 2 or not isinstance(post_op[0], str) or post_op[0] not in BINARY_OPS:
            raise ValueError(f"{argument} must be (op, array) with op in {tuple(BINARY_OPS)}, got {post_op!r}")
        names.append(post_op[0])
        floats[f"post_op_{index}"] = _arguments.broadcastable(argument, post_op[1], (m, n))

    points = _arguments.present(b_zero_point=_arguments.optional("b_zero_point", b_zero_point, ()))
    if a_zero_point is not None:
        points["a_zero_point"] = _scalar_or_vector("a_zero_point", a_zero_point, k)
    for name, point in points.items():
        if integer and not jnp.issubdtype(point.dtype, jnp.integer):
            raise TypeError(f"{name} must be an integer when a and b are, got {point.dtype}")
    if out_zero_point is not None:
        points["out_zero_point"] = _scalar_or_vector("out_zero_point", out_zero_point, n)
    for name, point in points.items():
        whole = integer and jnp.issubdtype(point.dtype, jnp.integer)
        (points if whole else floats)[name] = _arguments.saturated_int32(point) if whole else point

    out_dtype = compute if out_dtype is None else _arguments.any_type("out_dtype", out_dtype)
    if out_dtype not in INTEGER_RESULTS and not jnp.issubdtype(out_dtype, jnp.inexact):
        raise TypeError(f"out_dtype must be floating point, int8, uint8 or int32; got {out_dtype}")
    _arguments.require_real(compute, **floats)
    _arguments.require_real(out_dtype, a=a, b=b)
    floats = {name: value.astype(_arguments.sum_type(compute)) for name, value in floats.items()}
    matrices = {name: jnp.atleast_2d(array) for name, array in (points | floats).items()}
    return Product({"a": a, "b": b} | matrices, tuple(names), out_dtype)


def _sums(arrays: Arrays, wide: np.dtype) -> jax.Array:
    a, b = arrays["a"].astype(wide), arrays["b"].astype(wide)
    if "a_zero_point" in arrays:
        a -= arrays["a_zero_point"][None].astype(wide)
    if "b_zero_point" in arrays:
        b -= arrays["b_zero_point"][None].astype(wide)
    return jnp.einsum("imk,ikn->mn", a, b, precision="highest")


def _convert(values: jax.Array, out_dtype: np.dtype) -> jax.Array:
    # XLA's conversion to an integer saturates, and takes NaN to 0.
    return (jnp.round(values) if out_dtype in INTEGER_RESULTS else values).astype(out_dtype)


def epilogue(product: Product, sums: jax.Array) -> jax.Array:
    arrays = product.arrays
    y = sums * arrays.get("alpha", 1)
    if "c" in arrays:
        y += arrays["beta"] * jnp.where((arrays["beta"] == 0) & ~jnp.isfinite(arrays["c"]), 0, arrays["c"])
    y = (y + arrays.get("bias", 0)) * arrays.get("scale", 1)
    for index, name in enumerate(product.post_ops):
        y = BINARY_OPS[name](y, arrays[f"post_op_{index}"]) if name in BINARY_OPS else _activations.activate(name, y)
    if "out_zero_point" in arrays:
        y += arrays["out_zero_point"].astype(y.dtype)
    return _convert(y, product.out_dtype)


def evaluate(product: Product) -> jax.Array:
    arrays = product.arrays
    if not product.integer:
        return epilogue(product, _sums(arrays, _arguments.sum_type(jnp.result_type(arrays["a"], arrays["b"]))))
    # int32 sums are exact but wrap. float32 sums are rough, but tell how often.
    wrapped, rough = _sums(arrays, np.dtype(np.int32)), _sums(arrays, FLOAT32)
    if product.exact and "out_zero_point" in arrays:
        point = arrays["out_zero_point"]
        wrapped, rough = wrapped + point, rough + point.astype(FLOAT32)
    wraps = jnp.round((rough - wrapped.astype(FLOAT32)) / 2.0**32)
    sums = wrapped.astype(FLOAT32) + wraps * 2.0**32
    return jnp.where(wraps == 0, wrapped, sums.astype(np.int32)) if product.exact else epilogue(product, sums)


def _refuse_tangents(*_: object) -> NoReturn:
    raise TypeError("brgemm cannot be differentiated when a and b, or the result, are integers such as int8")


def run(implementation: Callable[[Product], jax.Array], product: Product) -> jax.Array:
    if product.integer or product.out_dtype in INTEGER_RESULTS:
        implementation = jax.custom_jvp(implementation)
        implementation.defjvp(_refuse_tangents)
    spec = product_spec(spec_of(product.arrays["a"])[1:2], spec_of(product.arrays["b"])[2])
    return on_auto_axes(implementation, product, spec)


def brgemm(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1.0,
    beta: ArrayLike = 1.0,
    bias: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    post_ops: Sequence[PostOp] = (),
    a_zero_point: ArrayLike | None = None,
    b_zero_point: ArrayLike | None = None,
    out_zero_point: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
) -> jax.Array:
    """`jax_xsmm.brgemm` in plain JAX: `[B, M, K]` and `[B, K, N]` give `[M, N]`."""
    zero_points = a_zero_point, b_zero_point, out_zero_point
    return run(evaluate, checked(a, b, c, alpha, beta, bias, scale, post_ops, *zero_points, out_dtype))
