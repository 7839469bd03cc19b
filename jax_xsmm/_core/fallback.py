"""Work that is left to plain JAX, with a note in the traced program that says why."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name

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


def on_reference(name: str, evaluate: Callable[[Operands], Results], operands: Operands, dtype: np.dtype) -> Results:
    return falling_back(name, f"jx.reference, as the kernels have no {dtype}", operands, lambda: evaluate(operands))
