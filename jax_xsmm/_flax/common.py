"""What the linen and nnx layers have in common: when the kernels can stand in for Flax, and how."""

import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_xsmm._core import activations, arguments
from jax_xsmm._core.activations import Activation
from jax_xsmm._core.arguments import FLOAT32, NATIVE_FLOATS
from jax_xsmm._core.fallback import default_algorithm, falling_back, is_algorithm
from jax_xsmm._core.placement import platform_of
from jax_xsmm._ops.dense.native import dense
from jax_xsmm._rewrite.entry.accelerate import run_rewritten


def first_reason(reasons: dict[str, Any]) -> str | None:
    """The first reason that holds for leaving a layer to Flax."""
    return next((reason for reason, holds in reasons.items() if holds), None)


def on_flax(module: Any, reason: str, inputs: Any, stock: Callable[[], Any]) -> Any:
    return falling_back(type(module).__name__, f"stock Flax, as {reason}", inputs, stock)


def check_keywords(stock: Callable[..., Any], keywords: dict[str, Any]) -> None:
    """Rejects what Flax's own call would, for a call that passes Flax's keywords through."""
    inspect.signature(stock).bind_partial(**keywords)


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


def precision_reasons(precision: Any = None) -> dict[str, bool]:
    if not is_algorithm(precision):
        jax.tree.map(jax.lax.Precision, precision)  # Rejects a misspelt name, as Flax's product would.
    return {"its precision is an algorithm": is_algorithm(precision) or bool(default_algorithm())}


def platform_reason() -> str | None:
    """Off the CPU the operations are plain JAX at the highest precision, which Flax does not ask for."""
    return None if (platform := platform_of()) == "cpu" else f"the default device is a {platform.upper()}"


def reason_to_stand_aside() -> str | None:
    """For a layer of any kind but a row norm or a pool."""
    # Quantisation and LoRA libraries such as Qwix replace JAX's product, or its code, while a model runs.
    source = getattr(getattr(jax.lax.dot_general, "__code__", None), "co_filename", "")
    is_patched = not Path(source).is_relative_to(Path(jax.__file__).parent)
    return "jax.lax.dot_general is patched" if is_patched else platform_reason()


def fused(activation: Activation) -> tuple[str | None, Callable[[jax.Array], jax.Array]]:
    """The activation for the kernels to apply, and what remains to do: any other function is applied after them."""
    if callable(activation) and not any(activation is function for function in activations.FUNCTIONS.values()):
        return None, activation
    return activations.name_of(activation), lambda y: y


def finish(y: jax.Array, activation: Activation, residual: jax.Array | None = None) -> jax.Array:
    """The additions to Flax's layers, on top of a result of Flax's own."""
    name, remainder = fused(activation)
    if residual is not None:
        y = (y + arguments.array("residual", residual, y.shape)).astype(y.dtype)
    return remainder(activations.activate(name, y))


def rewritten_layer(stock: Callable[[], jax.Array], activation: Activation) -> jax.Array:
    """Flax's own code through `accelerate`'s patterns, so that each of its arguments means what it does there."""
    name, remainder = fused(activation)
    return remainder(run_rewritten(lambda: activations.FUNCTIONS[name](stock()) if name else stock()))


def dense_layer(
    x: Any, kernel: Any, bias: Any, activation: Activation, dtype: np.dtype, out_dtype: np.dtype
) -> jax.Array:
    name, remainder = fused(activation)
    return remainder(dense(x, kernel, bias, activation=name, dtype=dtype, out_dtype=out_dtype))
