"""Checks and type rules for the arguments of every operation, native or not."""

import dataclasses
import operator
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

Value = TypeVar("Value")
Arrays = dict[str, jax.Array]
Shape = tuple[int, ...]

FLOAT32 = np.dtype(np.float32)
BFLOAT16 = np.dtype(jnp.bfloat16)
NATIVE_FLOATS = (FLOAT32, BFLOAT16)


def static(default: Any = dataclasses.MISSING) -> Any:
    """Marks a field of a registered dataclass as an option, not an array."""
    return dataclasses.field(default=default, metadata={"static": True})


def cast(array: jax.Array, dtype: np.dtype) -> jax.Array:
    """Under an eager `grad`, `astype` takes as long as a layer even when it changes nothing."""
    return array if array.dtype == dtype else array.astype(dtype)


def _within(integers: Any, dtype: DTypeLike) -> Any:
    own, other = jnp.iinfo(integers.dtype), jnp.iinfo(dtype)
    return integers if own.max <= other.max else integers.clip(max(own.min, other.min), other.max)


def saturated_int32(integers: jax.Array) -> jax.Array:
    return _within(integers, np.int32).astype(np.int32)


def array(name: str, value: Any, shape: Shape | None = None) -> jax.Array:
    """`value` as an array, which must have `shape` if that is given."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "iu":
        value = _within(value, jax.dtypes.canonicalize_dtype(value.dtype))  # JAX would wrap 64-bit integers around.
    try:
        result = value if isinstance(value, jax.Array) else jnp.asarray(value)
    except OverflowError as error:
        raise ValueError(f"{name} holds an integer that is too large: {error}") from error
    except (TypeError, ValueError) as error:
        elements = f" of {value.dtype}" if isinstance(value, np.ndarray) else ""
        raise TypeError(f"{name} must be an array, got {type(value).__name__}{elements}") from error
    if shape is not None and result.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {result.shape}")
    return result


def optional(name: str, value: ArrayLike | None, shape: Shape | None = None) -> jax.Array | None:
    return None if value is None else array(name, value, shape)


def flags(name: str, value: ArrayLike, shape: Shape) -> jax.Array:
    """Booleans, from numbers too."""
    result = array(name, value, shape)
    if result.dtype == bool:
        return result
    if not jnp.issubdtype(result.dtype, jnp.number) or jnp.iscomplexobj(result):
        raise TypeError(f"{name} must be booleans or real numbers, got {result.dtype}")
    return jax.lax.stop_gradient(result) != 0


def counts(name: str, value: ArrayLike, shape: Shape | None = None) -> jax.Array:
    """int32, from whole numbers of any type. A traced fraction cannot raise, so it counts the indices below it."""
    result = array(name, value, shape)
    if jnp.issubdtype(result.dtype, jnp.integer):
        return saturated_int32(result)
    if not jnp.issubdtype(result.dtype, jnp.floating):
        raise TypeError(f"{name} must be integers, or whole numbers in a float type; got {result.dtype}")
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    if not traced and not (np.ceil(value) == np.asarray(value)).all():
        raise ValueError(f"{name} must be whole numbers, got {value}")
    return jnp.ceil(jax.lax.stop_gradient(result)).astype(np.int32)


def broadcastable(name: str, value: ArrayLike, shape: Shape) -> jax.Array:
    result = array(name, value)
    if result.ndim > len(shape) or any(own not in (1, full) for own, full in zip(result.shape[::-1], shape[::-1])):
        raise ValueError(f"{name} must broadcast to shape {shape}, got {result.shape}")
    return result


def number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a number that is known while tracing, got {value!r}") from error


def epsilon(value: Any) -> float:
    if not (result := number("epsilon", value)) >= 0:
        raise ValueError(f"epsilon must not be negative, got {result}")
    return result


def axes(name: str, value: Any, shape: Shape) -> tuple[int, ...]:
    """One axis of `x` or several, in rising order."""
    try:
        given = [operator.index(one) for one in np.atleast_1d(np.array(value, object))]
    except TypeError as error:
        raise TypeError(f"{name} must be an integer or a sequence of integers, got {value!r}") from error
    if not all(-len(shape) <= one < len(shape) for one in given):
        raise ValueError(f"{name} {value} is out of range for x of shape {shape}")
    result = tuple(sorted({one % len(shape) for one in given}))
    if len(result) < len(given):
        raise ValueError(f"{name} {value} repeats an axis of x, whose shape is {shape}")
    return result


def present(**arrays: jax.Array | None) -> Arrays:
    return {name: value for name, value in arrays.items() if value is not None}


def only(arrays: Mapping[str, Value], *names: str) -> dict[str, Value]:
    return {name: arrays[name] for name in names if name in arrays}


def total(*terms: jax.Array | None) -> jax.Array | None:
    """The sum of derivatives, where None is 0."""
    given = [term for term in terms if term is not None]
    return sum(given[1:], given[0]) if given else None


def any_type(name: str, dtype: DTypeLike) -> np.dtype:
    try:
        return jax.dtypes.canonicalize_dtype(jnp.dtype(dtype))
    except TypeError as error:
        raise TypeError(f"{name} must be a type such as float32 or bfloat16, got {dtype!r}") from error


def float_type(name: str, dtype: DTypeLike) -> np.dtype:
    result = any_type(name, dtype)
    if not jnp.issubdtype(result, jnp.inexact):
        raise TypeError(f"{name} must have a floating-point type, got {result}")
    return result


def layer_types(dtype: DTypeLike | None, out_dtype: DTypeLike | None, **operands: Any) -> tuple[np.dtype, np.dtype]:
    """The compute type and the output type of a layer that multiplies these operands."""
    if dtype is None:
        compute = float_type(" or ".join(operands), jnp.result_type(*operands.values()))
    else:
        compute = float_type("dtype", dtype)
    result = compute if out_dtype is None else float_type("out_dtype", out_dtype)
    require_real(compute, **operands)
    require_real(result, **operands)
    return compute, result


def require_real(dtype: np.dtype, **operands: Any) -> None:
    """A real type would silently drop the imaginary part of an operand."""
    for name, operand in operands.items():
        if operand is not None and jnp.iscomplexobj(operand) and not jnp.issubdtype(dtype, jnp.complexfloating):
            raise TypeError(f"{name} is complex, and would lose its imaginary part in {dtype}")


def sum_type(compute: np.dtype) -> np.dtype:
    """The type of sums, statistics and states: float32, unless the compute type is wider."""
    return compute if compute.itemsize > 4 else FLOAT32


def native_operand(operand: jax.Array, compute: np.dtype) -> jax.Array:
    """The kernels convert between float32 and bfloat16 as they pack; XLA converts any other type."""
    return operand if operand.dtype in NATIVE_FLOATS else operand.astype(compute)


def native_result(out_dtype: np.dtype) -> np.dtype:
    """The type that the kernels write for a result that is wanted in `out_dtype`."""
    return out_dtype if out_dtype in NATIVE_FLOATS else FLOAT32
