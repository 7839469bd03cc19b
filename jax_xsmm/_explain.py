"""Which parts of a function run on the kernels, and why the others do not.

Everything is read from the traced program, so a function that `jit` has already cached is explained like any other.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import jaxprs_in_params

from jax_xsmm._machine import cpu_info
from jax_xsmm._primitive import Pass

Operands = TypeVar("Operands")
Results = TypeVar("Results")

_FALLBACK = "jax_xsmm_fallback"


class Entry(NamedTuple):
    """One operation or layer. `reason` says what it runs on and, if that is not the kernels, why."""

    name: str
    arrays: str
    native: bool
    reason: str


class Explanation(tuple[Entry, ...]):
    """The entries, in the order met. It prints as a table."""

    def __repr__(self) -> str:
        width = max((len(entry.name) for entry in self), default=0)
        lines = [f"{entry.name:{width}}  {entry.reason}\n{'':{width}}  {entry.arrays}" for entry in self]
        return "\n".join(lines) or "no layers or matrix products"


def _describe(array: Any) -> str:
    return f"{array.dtype}[{','.join(map(str, array.shape))}]"


def falling_back(name: str, reason: str, operands: Any, function: Callable[[], Results]) -> Results:
    """Calls `function`, which does not use the kernels, and leaves a note of that for `explain`."""
    with jax.named_scope(_FALLBACK):
        leaves, tree = jax.tree.flatten(function())
    arrays = ", ".join(_describe(leaf) for leaf in jax.tree.leaves(operands) if hasattr(leaf, "shape"))
    leaves[:1] = checkpoint_name(leaves[:1], "\n".join((_FALLBACK, name, arrays, reason)))
    results: Results = jax.tree.unflatten(tree, leaves)
    return results


def on_reference(name: str, evaluate: Callable[[Operands], Results], operands: Operands, dtype: np.dtype) -> Results:
    return falling_back(name, f"jx.reference, as the kernels have no {dtype}", operands, lambda: evaluate(operands))


def _operation_entry(step: Pass, inputs: list[Any]) -> Entry:
    name = step.operation.name + (" backward" if step.wanted else "")
    arrays = ", ".join(f"{name} {_describe(array)}" for name, array in zip(step.operands, inputs))
    results = step.outputs(inputs)
    arrays += " -> " + ", ".join(f"{name} {_describe(array)}" for name, array in results.items())
    if (platform := jax.default_backend()) != "cpu":
        return Entry(name, arrays, False, f"fallback: jx.reference, as the platform is {platform}")
    compute = f", in {step.operation.compute}" if hasattr(step.operation, "compute") else ""
    return Entry(name, arrays, True, f"native ({cpu_info().isa}{compute})")


def _entries(jaxpr: Any) -> Iterator[Entry]:
    for equation in jaxpr.eqns:
        primitive, scope = equation.primitive.name, str(equation.source_info.name_stack)
        inputs = [variable.aval for variable in equation.invars]
        if primitive == "jax_xsmm_tangent":
            step = equation.params["step"]
            arrays = ", ".join(map(_describe, inputs[-len(equation.params["moving"]) :]))
            yield Entry(
                f"{step.operation.name} tangent", arrays, False, "fallback: jx.reference, as in all forward mode"
            )
        elif primitive.startswith("jax_xsmm_"):
            yield _operation_entry(equation.params["step"], inputs)
        elif primitive == "name" and equation.params["name"].startswith(_FALLBACK):
            _, name, arrays, reason = equation.params["name"].split("\n")
            yield Entry(name, arrays, False, f"fallback: {reason}")
        elif primitive == "dot_general" and _FALLBACK not in scope:
            where = f" in {scope}" if scope else ""
            yield Entry(
                primitive, ", ".join(map(_describe, inputs)), False, f"XLA: a product{where} that is no layer of ours"
            )
        for inner in jaxprs_in_params(equation.params):
            yield from (entry for entry in _entries(inner) if _FALLBACK not in scope or entry.name != "dot_general")


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Traces `fn(*args, **kwargs)`, without running it, and lists each operation or layer that it meets.

    Print the result to see each one's shapes and types, and whether it is native or why not. Matrix products that are
    left to XLA, such as those of stock Flax layers, are listed too. Arrays may be `jax.ShapeDtypeStruct`s.
    """
    leaves, tree = jax.tree.flatten((fn, args, kwargs))
    arrays = {
        i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
    }

    def traced(arrays: dict[int, Any]) -> None:
        fn, args, kwargs = jax.tree.unflatten(tree, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
        fn(*args, **kwargs)

    return Explanation(_entries(jax.make_jaxpr(traced)(arrays).jaxpr))
