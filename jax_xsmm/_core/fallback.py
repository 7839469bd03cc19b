"""Work that is left to plain JAX, with a note in the traced program that says why."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jax_xsmm._core.arguments import NATIVE_FLOATS

Operands = TypeVar("Operands")
Results = TypeVar("Results")

FALLBACK = "jax_xsmm_fallback"


def describe(array: Any) -> str:
    return f"{array.dtype}[{','.join(map(str, array.shape))}]"


def falling_back(name: str, reason: str, operands: Any, function: Callable[[], Results]) -> Results:
    """Calls `function`, which does not use the kernels, and leaves a note of that for `explain`."""
    with jax.named_scope(FALLBACK):
        leaves, tree = jax.tree.flatten(function())
    arrays = ", ".join(describe(leaf) for leaf in jax.tree.leaves(operands) if hasattr(leaf, "shape"))
    leaves[:1] = checkpoint_name(leaves[:1], "\n".join((FALLBACK, name, arrays, reason)))
    results: Results = jax.tree.unflatten(tree, leaves)
    return results


def is_algorithm(precision: Any) -> bool:
    """XLA's CPU backend ignores a plain precision, but not a dot algorithm."""
    named = isinstance(precision, str) and precision in jax.lax.DotAlgorithmPreset.__members__
    return named or isinstance(precision, jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset)


def default_algorithm() -> str | None:
    precision = jax.default_matmul_precision.value
    return precision if is_algorithm(precision) else None


def reason_to_fall_back(dtype: np.dtype, multiplies: bool = True) -> str | None:
    if dtype not in NATIVE_FLOATS:
        return f"the kernels have no {dtype}"
    return f"the default precision is {default_algorithm()}" if multiplies and default_algorithm() else None


def on_reference(name: str, evaluate: Callable[[Operands], Results], operands: Operands, reason: str) -> Results:
    return falling_back(name, f"jx.reference, as {reason}", operands, lambda: evaluate(operands))
