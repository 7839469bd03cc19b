"""What the linen and nnx layers have in common: when the kernels can stand in for Flax, and how."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from jax_xsmm import _activations, _arguments
from jax_xsmm._activations import Activation
from jax_xsmm._arguments import BFLOAT16, FLOAT32, NATIVE_FLOATS
from jax_xsmm._batch_norm import batch_norm, batch_statistics
from jax_xsmm._dense import dense
from jax_xsmm._explain import falling_back
from jax_xsmm._statistics import Statistics, merge_across


def first_reason(reasons: dict[str, Any]) -> str | None:
    """The first reason that holds for leaving a layer to Flax."""
    return next((reason for reason, holds in reasons.items() if holds), None)


def on_flax(module: Any, reason: str, inputs: Any, stock: Callable[[], Any]) -> Any:
    return falling_back(type(module).__name__, f"stock Flax, as {reason}", inputs, stock)


def check_keywords(stock: Callable[..., Any], arguments: dict[str, Any]) -> None:
    """Rejects what Flax's own call would, for a call that passes Flax's keywords through."""
    inspect.signature(stock).bind_partial(**arguments)


def promoted(dtype: Any, *operands: Any) -> np.dtype:
    """Flax's compute type, for arrays or types that may be None."""
    common = jnp.result_type(*(one for one in operands if one is not None)) if dtype is None else dtype
    result = jax.dtypes.canonicalize_dtype(common)
    return result if dtype is not None or jnp.issubdtype(result, jnp.inexact) else FLOAT32


def type_reasons(types: Iterable[np.dtype], *inputs: Any) -> dict[str, bool]:
    complex_input = any(jnp.iscomplexobj(one) for one in inputs)
    return {f"the kernels have no {one}": one not in NATIVE_FLOATS for one in types} | {
        "its input is complex": complex_input
    }


def is_algorithm(precision: Any) -> bool:
    """XLA's CPU backend ignores a plain precision, but not a dot algorithm."""
    named = isinstance(precision, str) and precision in jax.lax.DotAlgorithmPreset.__members__
    if named or isinstance(precision, jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset):
        return True
    jax.tree.map(jax.lax.Precision, precision)  # Rejects a misspelt name, as Flax's product would.
    return False


def fused(activation: Activation) -> tuple[str | None, Callable[[jax.Array], jax.Array]]:
    """The activation for the kernels to apply, and what remains to do: any other function is applied after them."""
    if callable(activation) and not any(activation is getattr(jax.nn, str(name)) for name in _activations.NAMES[1:]):
        return None, activation
    return _activations.name_of(activation), lambda y: y


def finish(y: jax.Array, activation: Activation, residual: jax.Array | None = None) -> jax.Array:
    """The additions to Flax's layers, on top of a result of Flax's own."""
    name, remainder = fused(activation)
    if residual is not None:
        y = (y + _arguments.array("residual", residual, y.shape)).astype(y.dtype)
    return remainder(_activations.activate(name, y))


def dense_layer(
    x: Any, kernel: Any, bias: Any, activation: Activation, dtype: np.dtype, out_dtype: np.dtype
) -> jax.Array:
    name, remainder = fused(activation)
    return remainder(dense(x, kernel, bias, activation=name, dtype=dtype, out_dtype=out_dtype))


def feature_axes(axis: int | Sequence[int], rank: int) -> tuple[int, ...]:
    return tuple(sorted(set(normalize_axis_tuple(axis, rank, "axis", allow_duplicate=True))))


def epsilon_reasons(epsilon: Any) -> dict[str, bool]:
    return {"its epsilon is traced": isinstance(epsilon, jax.core.Tracer), "its epsilon has axes": np.ndim(epsilon) > 0}


def normalization_layer(
    module: Any,
    x: jax.Array,
    scale: Any,
    bias: Any,
    *,
    activation: Activation,
    residual: Any,
    mask: Any,
    running: Statistics | None,
    axis_name: Hashable,
    out_dtype: np.dtype,
) -> tuple[jax.Array, Statistics]:
    """Normalises with the running statistics if they are given, and else with the batch's."""
    x = x.astype(BFLOAT16 if x.dtype == out_dtype == BFLOAT16 else FLOAT32)
    axis, mask = feature_axes(module.axis, x.ndim), None if running else mask
    statistics = running
    if running is None and axis_name is not None:
        statistics = merge_across(batch_statistics(x, axis=axis, mask=mask), axis_name, module.axis_index_groups)
    name, remainder = fused(activation)
    options = {"residual": residual, "activation": name, "epsilon": module.epsilon, "axis": axis, "mask": mask}
    y, statistics = batch_norm(x, scale, bias, statistics=statistics, **options)
    return remainder(y.astype(out_dtype)), statistics


def running_average(old: jax.Array, new: jax.Array, count: Any, momentum: float) -> jax.Array:
    """A channel in which nothing was counted keeps its old value."""
    return jnp.where(count > 0, momentum * old + (1 - momentum) * new, old)
