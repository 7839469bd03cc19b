"""The signature and the checks."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_xsmm._core import activations, arguments
from jax_xsmm._core.activations import Activation
from jax_xsmm._core.arguments import FLOAT32, Arrays, static
from jax_xsmm._core.sharding import on_auto_axes, product_spec, spec_of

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
    result = arguments.array(name, value)
    if result.shape not in ((), (size,)):
        raise ValueError(f"{name} must be a scalar or have shape ({size},), got {result.shape}")
    return result


def _checked_operands(a: ArrayLike, b: ArrayLike) -> tuple[jax.Array, jax.Array]:
    a, b = arguments.array("a", a), arguments.array("b", b)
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


def _refuse_tangents(*_: object) -> NoReturn:
    raise TypeError("brgemm cannot be differentiated when a and b, or the result, are integers such as int8")


@dataclasses.dataclass(frozen=True)
class Functions:
    """What is public, over the native form or over the equations."""

    evaluate: Callable[[Product], jax.Array]

    def brgemm(
        self,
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
        """`alpha * sum((a[i] - a_zero_point) @ (b[i] - b_zero_point)) + beta * c` and an epilogue.

        Args:
            a: `[B, M, K]`: float32, bfloat16, int8 or uint8.
            b: `[B, K, N]`: floating point if `a` is, and else int8 or uint8.
            c: `[M, N]`; ignored, NaN included, if `beta` is 0.
            alpha: A scalar.
            beta: A scalar.
            bias: `[N]`, added first.
            scale: A scalar or `[N]`, multiplied next.
            post_ops: Applied next, in order: an activation, or `(op, array)` with op "add", "mul", "max" or "min" and
                an array that broadcasts to `[M, N]`.
            a_zero_point: A scalar or `[K]`.
            b_zero_point: A scalar.
            out_zero_point: A scalar or `[N]`, added last.
            out_dtype: By default the operands' floating-point type, or float32. int8, uint8 and int32 round half to
                even and saturate; int32 with nothing but zero points is exact.

        Returns:
            `[M, N]`.
        """
        a, b = _checked_operands(a, b)
        (_, m, k), n, integer = a.shape, b.shape[2], a.dtype in BYTES
        compute = FLOAT32 if integer else jnp.result_type(a, b)

        floats = arguments.present(c=arguments.optional("c", c, (m, n)), bias=arguments.optional("bias", bias, (n,)))
        if not (isinstance(alpha, int | float | np.number) and alpha == 1):
            factor = arguments.array("alpha", alpha, ())
            floats |= {"alpha": factor} if a.shape[0] != 0 else {}
        if c is not None:
            floats["beta"] = arguments.array("beta", beta, ())
        if scale is not None:
            floats["scale"] = _scalar_or_vector("scale", scale, n)
        if isinstance(post_ops, str) or not isinstance(post_ops, Sequence):
            raise TypeError(f"post_ops must be a sequence of activations and (op, array) pairs, got {post_ops!r}")
        names: list[str | None] = []
        for index, post_op in enumerate(post_ops):
            argument = f"post_ops[{index}]"
            if not isinstance(post_op, tuple | list):
                names.append(activations.name_of(post_op, argument))
                continue
            if len(post_op) != 2 or not isinstance(post_op[0], str) or post_op[0] not in BINARY_OPS:
                raise ValueError(f"{argument} must be (op, array) with op in {tuple(BINARY_OPS)}, got {post_op!r}")
            names.append(post_op[0])
            floats[f"post_op_{index}"] = arguments.broadcastable(argument, post_op[1], (m, n))

        points = arguments.present(b_zero_point=arguments.optional("b_zero_point", b_zero_point, ()))
        if a_zero_point is not None:
            points["a_zero_point"] = _scalar_or_vector("a_zero_point", a_zero_point, k)
        for name, point in points.items():
            if integer and not jnp.issubdtype(point.dtype, jnp.integer):
                raise TypeError(f"{name} must be an integer when a and b are, got {point.dtype}")
        if out_zero_point is not None:
            points["out_zero_point"] = _scalar_or_vector("out_zero_point", out_zero_point, n)
        for name, point in points.items():
            whole = integer and jnp.issubdtype(point.dtype, jnp.integer)
            (points if whole else floats)[name] = arguments.saturated_int32(point) if whole else point

        out_dtype = compute if out_dtype is None else arguments.any_type("out_dtype", out_dtype)
        if out_dtype not in INTEGER_RESULTS and not jnp.issubdtype(out_dtype, jnp.inexact):
            raise TypeError(f"out_dtype must be floating point, int8, uint8 or int32; got {out_dtype}")
        arguments.require_real(compute, **floats)
        arguments.require_real(out_dtype, a=a, b=b)
        floats = {name: value.astype(arguments.sum_type(compute)) for name, value in floats.items()}
        matrices = {name: jnp.atleast_2d(array) for name, array in (points | floats).items()}
        product = Product({"a": a, "b": b} | matrices, tuple(names), out_dtype)

        evaluate = self.evaluate
        if integer or out_dtype in INTEGER_RESULTS:
            evaluate = jax.custom_jvp(evaluate)
            evaluate.defjvp(_refuse_tangents)
        return on_auto_axes(evaluate, product, product_spec(spec_of(a)[1:2], spec_of(b)[2]))
