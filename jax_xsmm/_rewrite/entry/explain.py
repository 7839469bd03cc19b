"""`explain`: which parts of a function run on the kernels, and why the others do not."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_xsmm._core.placement import platform_of
from jax_xsmm._rewrite.entry.accelerate import JITTED
from jax_xsmm._rewrite.entry.nnx_models import as_pytree
from jax_xsmm._rewrite.entry.switch import programs
from jax_xsmm._rewrite.report.findings import Finding, Verdict, findings_in
from jax_xsmm._rewrite.report.places import paths_in
from jax_xsmm._rewrite.report.summary import summarise


class Entry(NamedTuple):
    """One operation or layer. `reason` says what it runs on and, if that is not the kernels, why."""

    name: str
    arrays: str
    native: bool
    reason: str


class Explanation(tuple[Entry, ...]):
    """The entries, in the order met. It prints as its `summary`, and then as a table."""

    summary = ""

    def __repr__(self) -> str:
        width = max((len(entry.name) for entry in self), default=0)
        lines = [f"{entry.name:{width}}  {entry.reason}\n{'':{width}}  {entry.arrays}".rstrip() for entry in self]
        return "\n\n".join(filter(None, [self.summary, "\n".join(lines)])) or "no layers or matrix products"


def _entry(found: Finding) -> Entry:
    where = f",{' ' + found.label if found.label else ''} at {found.line}" if found.is_accelerated else ""
    return Entry(found.name, found.arrays, found.verdict is Verdict.NATIVE, found.reason + where)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Traces `fn(*args, **kwargs)`, without running it, and lists each operation or layer that it meets.

    Print the result for a summary, followed by each one's shapes and types, and whether it is native or why not. Its
    `summary` is the first part alone. Matrix products that are left to XLA, such as those of stock Flax layers, are
    listed too. Under `accelerate` or after `enable`, so are the loops and pools that were left, and what is nearly a
    layer, each with its reason and source line. Arrays may be `jax.ShapeDtypeStruct`s.
    """
    call_tree, restored = as_pytree((fn, args, kwargs))
    leaves, tree = jax.tree.flatten(call_tree)
    arrays = {
        i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
    }
    platform = platform_of(arrays)
    paths: list[str | None] = []

    def traced(arrays: dict[int, Any]) -> None:
        def rebuilt() -> Any:
            return restored(jax.tree.unflatten(tree, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]))

        def call() -> list[Any]:
            fn, args, kwargs = rebuilt()
            return jax.tree.leaves(fn(*args, **kwargs))

        own, args, kwargs = rebuilt()
        paths.extend(map(paths_in([own, *args, *kwargs.values()]).get, map(id, arrays.values())))
        # A function of that type was jitted before `enable`.
        if programs.enabled is None or platform != "cpu" or type(fn) is JITTED:
            call()
        else:
            programs.run_program(programs.title_of(fn), programs.enabled, call, call)

    jaxpr = jax.make_jaxpr(traced)(arrays).jaxpr
    findings = findings_in(jaxpr, dict(zip(jaxpr.invars, paths)), platform)
    explanation = Explanation(_entry(one) for one in findings if one.verdict is not Verdict.UNLISTED)
    explanation.summary = summarise(findings) if findings else ""
    return explanation
