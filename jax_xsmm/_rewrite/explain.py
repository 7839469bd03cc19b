"""Which parts of a function run on the kernels, and why the others do not.

Everything is read from the traced program, so a function that `jit` has already cached is explained like any other.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from jax_xsmm._core.fallback import FALLBACK, describe
from jax_xsmm._core.machine import cpu_info
from jax_xsmm._core.passes import PRIMITIVES, Forward, Pass, Tangent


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


def _pass_entry(step: Pass, inputs: list[Any]) -> Entry:
    name = step.operation.name + ("" if isinstance(step, Forward) else f" {type(step).__name__.lower()}")
    sides = dict(zip(step.inputs, inputs)), step.specs(inputs)
    arrays = " -> ".join(", ".join(f"{name} {describe(array)}" for name, array in side.items()) for side in sides)
    if (platform := jax.default_backend()) != "cpu":
        return Entry(name, arrays, False, f"fallback: jx.reference, as the platform is {platform}")
    if step.is_small(inputs):
        return Entry(name, arrays, False, "XLA: too small to pay for a foreign call")
    if isinstance(step, Tangent):
        products = [entry for entry in _entries(jax.make_jaxpr(step.by_rules)(*inputs).jaxpr) if entry.native]
        if not products:
            return Entry(name, arrays, False, "XLA: from what the forward pass saved")
        return Entry(name, arrays, True, f"products {products[0].reason}, and the rest in XLA")
    compute = f", in {step.operation.compute}" if hasattr(step.operation, "compute") else ""
    return Entry(name, arrays, True, f"native ({cpu_info().isa}{compute})")


def _entries(jaxpr: Any) -> Iterator[Entry]:
    for equation in jaxpr.eqns:
        primitive, scope = equation.primitive.name, str(equation.source_info.name_stack)
        inputs = [variable.aval for variable in equation.invars]
        if equation.primitive in PRIMITIVES:
            yield _pass_entry(equation.params["step"], inputs)
        elif primitive == "name" and equation.params["name"].startswith(FALLBACK):
            _, name, arrays, reason = equation.params["name"].split("\n")
            yield Entry(name, arrays, False, f"fallback: {reason}")
        elif primitive == "dot_general" and FALLBACK not in scope:
            where = f" in {scope}" if scope else ""
            yield Entry(
                primitive, ", ".join(map(describe, inputs)), False, f"XLA: a product{where} that is no layer of ours"
            )
        for inner in jaxprs_in_params(equation.params):
            yield from (entry for entry in _entries(inner) if FALLBACK not in scope or entry.name != "dot_general")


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
