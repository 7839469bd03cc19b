"""Which parts of a function run on the kernels, and why the others do not.

Everything is read from the traced program, so a function that `jit` has already cached is explained like any other.
"""

import sysconfig
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import source_info_util

from jax_xsmm._core.fallback import FALLBACK, describe
from jax_xsmm._core.machine import cpu_info
from jax_xsmm._core.passes import PRIMITIVES, Forward, Pass, Tangent, forward_p
from jax_xsmm._rewrite.patterns import PATTERNS
from jax_xsmm._rewrite.program.graph import bodies_of, primitive_of
from jax_xsmm._rewrite.program.interpreter import ACCELERATED, LEFT, MISSED

_PRODUCTS = "dot_general", "conv_general_dilated"
_POOLS = "reduce_window_max", "reduce_window_sum", "select_and_scatter_add"
_LOOPS = "scan", "Scan3", "while"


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
    meshes = [array.sharding.mesh for array in inputs]
    if reason := step.reason_to_leave(inputs, max(1 if mesh.manual_axes else mesh.size for mesh in meshes)):
        return Entry(name, arrays, False, f"XLA: {reason}")
    if isinstance(step, Tangent):
        products = [entry for entry in _entries(jax.make_jaxpr(step.by_rules)(*inputs).jaxpr) if entry.native]
        if not products:
            return Entry(name, arrays, False, "XLA: from what the forward pass saved")
        return Entry(name, arrays, True, f"products {products[0].reason}, and the rest in XLA")
    compute = f", in {step.operation.compute}" if hasattr(step.operation, "compute") else ""
    return Entry(name, arrays, True, f"native ({cpu_info().isa}{compute})")


def _user_line(equation: Any) -> str:
    """The innermost frame that belongs to no installed library."""
    traceback, libraries = equation.source_info.traceback, (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"))
    for frame in traceback.frames if traceback else ():
        path = Path(frame.file_name)
        if (
            not any(path.is_relative_to(one) for one in (*libraries, Path(__file__).parents[2]))
            and "site-packages" not in path.parts
        ):
            return f"{frame.file_name}:{frame.line_num}"
    return source_info_util.summarize(equation.source_info)


def _has_product(jaxpr: Any) -> bool:
    return any(
        one.primitive.name in _PRODUCTS or one.primitive in PRIMITIVES or any(map(_has_product, bodies_of(one)))
        for one in jaxpr.eqns
    )


def _left_entry(equation: Any, arrays: str, notes: Sequence[str]) -> Iterator[Entry]:
    """For a product, a pool or a loop over products that `accelerate` has left."""
    primitive = primitive_of(equation)
    if primitive in _PRODUCTS + _POOLS or primitive in _LOOPS and any(map(_has_product, bodies_of(equation))):
        reasons = [note.removeprefix(LEFT) for note in notes if note.startswith(LEFT)]
        reason = reasons[0] if reasons else "it is inside a custom derivative, or another call that is not opened"
        yield Entry(primitive, arrays, False, f"XLA: {reason}, at {_user_line(equation)}")


def _near_misses(equation: Any, arrays: str, notes: Sequence[str]) -> Iterator[Entry]:
    # The node's derivatives have its notes too.
    if primitive_of(equation) in PATTERNS or equation.primitive is forward_p:
        for name, reason in (note.removeprefix(MISSED).split(": ", 1) for note in notes if note.startswith(MISSED)):
            yield Entry(name, arrays, False, f"near miss: {reason}, at {_user_line(equation)}")


def _entries(jaxpr: Any, outer: Sequence[str] = ()) -> Iterator[Entry]:
    for equation in jaxpr.eqns:
        primitive, own = primitive_of(equation), [scope.name for scope in equation.source_info.name_stack.stack]
        inputs, scopes = [variable.aval for variable in equation.invars], [*outer, *own]
        arrays = ", ".join(describe(aval) for aval in inputs if hasattr(aval, "dtype"))
        yield from _near_misses(equation, arrays, own)
        if equation.primitive in PRIMITIVES:
            entry = _pass_entry(equation.params["step"], inputs)
            where = f", at {_user_line(equation)}" if ACCELERATED in scopes else ""
            yield entry._replace(reason=entry.reason + where)
        elif primitive == "name" and equation.params["name"].startswith(FALLBACK):
            _, name, arrays, reason = equation.params["name"].split("\n")
            yield Entry(name, arrays, False, f"fallback: {reason}")
        elif FALLBACK in scopes:
            pass
        elif ACCELERATED in scopes:
            yield from _left_entry(equation, arrays, own)
        elif primitive in _PRODUCTS:
            where = f" in {equation.source_info.name_stack}" if own else ""
            yield Entry(primitive, arrays, False, f"XLA: a product{where} that is no layer of ours")
        for body in bodies_of(equation):
            yield from _entries(body, scopes)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Traces `fn(*args, **kwargs)`, without running it, and lists each operation or layer that it meets.

    Print the result to see each one's shapes and types, and whether it is native or why not. Matrix products that are
    left to XLA, such as those of stock Flax layers, are listed too. Under `accelerate`, so are the loops and
    pools that were left, and what is nearly a layer, each with its reason and source line.
    Arrays may be `jax.ShapeDtypeStruct`s.
    """
    leaves, tree = jax.tree.flatten((fn, args, kwargs))
    arrays = {
        i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
    }

    def traced(arrays: dict[int, Any]) -> None:
        fn, args, kwargs = jax.tree.unflatten(tree, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
        fn(*args, **kwargs)

    return Explanation(_entries(jax.make_jaxpr(traced)(arrays).jaxpr))
