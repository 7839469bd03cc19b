"""Runs a graph under the current trace, with what the patterns find in the place of the nodes that computed it.

A pattern only offers another way to make some values. Nothing is deleted: a node runs if what it makes is still read.
So no pattern needs to know who else reads its intermediate values, except to judge whether it gains anything.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import jaxprs_in_params

from jax_xsmm._rewrite.channels import Arrays
from jax_xsmm._rewrite.graph import Graph, Node, Value, opened

ACCELERATED = "jax_xsmm_accelerated"  # The name scope of a rewritten program.
LEFT = "jax_xsmm_left: "  # Starts the name scope of a node that was left, and is followed by the reason.


class Replacement(NamedTuple):
    """`function` takes the inputs' arrays, and gives a sequence of the outputs'."""

    inputs: Sequence[Value]
    outputs: Sequence[Value]
    function: Callable[..., Sequence[jax.Array]]
    by_products: Sequence[Value] = ()  # Those of the outputs that the program made from only some of the inputs.
    channels: range = range(0)  # The axes of the first output that the kernels had last.


@dataclasses.dataclass(frozen=True)
class Site:
    """Where a pattern looks."""

    rewriter: "Rewriter"
    graph: Graph
    replaced: set[Value]  # By the patterns of earlier nodes.


# A pattern gives a replacement, or the reason why it leaves the node, or None if that is not worth telling.
Pattern = Callable[[Node, Site], Replacement | str | None]
PATTERNS: dict[str, Pattern] = {}
CALLS: set[str] = set()  # The primitives whose patterns matter only for what is inside them.


def pattern(*primitives: str, is_call: bool = False) -> Callable[[Pattern], Pattern]:
    def register(function: Pattern) -> Pattern:
        PATTERNS.update(dict.fromkeys(primitives, function))
        CALLS.update(primitives if is_call else ())
        return function

    return register


def bind(node: Node, arrays: Sequence[Any], **changes: Any) -> Sequence[jax.Array]:
    primitive = node.equation.primitive
    results = primitive.bind(*arrays, **primitive.get_bind_params(node.params | changes))
    return results if primitive.multiple_results else [results]


def noting(reason: str | None) -> Any:
    """A context that tells `explain` why the nodes bound in it were left."""
    return jax.named_scope(LEFT + reason) if reason else contextlib.nullcontext()


@dataclasses.dataclass(eq=False, slots=True)
class _Step:
    node: Node
    found: Replacement | str | None

    @property
    def ends(self) -> Node | Replacement:
        return self.found if isinstance(self.found, Replacement) else self.node

    def run(self, env: Arrays, makers: dict[Value, "_Step"]) -> None:
        source = self.node.source
        names = source_info_util.current_name_stack() + source.name_stack
        with source_info_util.user_context(source.traceback, name_stack=names), self.node.equation.ctx.manager:
            if isinstance(self.found, Replacement):
                results, channels = self.found.function(*map(env.read, self.found.inputs)), self.found.channels
            else:
                with noting(self.found):
                    if env.run_in_place(self.node, functools.partial(bind, self.node)):
                        return
                    results, channels = bind(self.node, [*map(env.read, self.node.inputs)]), range(0)
            for value, array in zip(self.ends.outputs, results, strict=True):
                if makers.get(value) is self:
                    env.write(value, array, channels if value is self.ends.outputs[0] else range(0))


@dataclasses.dataclass(frozen=True)
class Rewriter:
    dtype: np.dtype | None  # That float32 products are to be computed in.
    native: bool  # Whether the program will run on a CPU.
    _relevant: dict[Any, bool] = dataclasses.field(default_factory=dict)
    _rewritten: dict[Any, Any] = dataclasses.field(default_factory=dict)
    _shared: dict[Any, Callable[..., Any]] = dataclasses.field(default_factory=dict)

    def shared(self, key: Hashable, function: Callable[..., Any]) -> Callable[..., Any]:
        """The first function that was given this key, so that layers which are spelt alike are traced once."""
        if key not in self._shared:
            self._shared[key] = jax.jit(function, inline=True)
        return self._shared[key]

    def is_relevant(self, jaxpr: Any) -> bool:
        """Whether any pattern could find something in it."""
        jaxpr, _ = opened(jaxpr)
        if jaxpr not in self._relevant:
            self._relevant[jaxpr] = any(
                any(map(self.is_relevant, jaxprs_in_params(one.params))) if one.primitive.name in CALLS else True
                for one in jaxpr.eqns
                if one.primitive.name in PATTERNS
            )
        return self._relevant[jaxpr]

    def rewritten(self, jaxpr: Any) -> Any:
        """A jaxpr of the same type. One that many equations share is rewritten once."""
        if not self.is_relevant(jaxpr):
            return jaxpr
        if jaxpr not in self._rewritten:
            graph = Graph.of(jaxpr)
            closed = jax.make_jaxpr(lambda *arrays: self.run(graph, arrays))(*(value.aval for value in graph.inputs))
            self._rewritten[jaxpr] = closed if hasattr(jaxpr, "consts") else closed.jaxpr
        return self._rewritten[jaxpr]

    def run(self, graph: Graph, arrays: Sequence[Any]) -> list[Any]:
        steps, makers, site = {}, {}, Site(self, graph, set())
        by_products: list[Value] = []
        for node in graph.nodes:
            look = PATTERNS.get(node.name)
            steps[node] = step = _Step(node, look(node, site) if look else None)
            own = dict.fromkeys(node.outputs, _Step(node, None)) | dict.fromkeys(step.ends.outputs, step)
            makers.update({value: maker for value, maker in own.items() if value not in site.replaced})
            if isinstance(step.found, Replacement):
                site.replaced.update(step.found.outputs)
                by_products += step.found.by_products

        env = Arrays()
        for value, array in zip(graph.inputs, arrays, strict=True):
            env.write(value, array)
            makers.pop(value, None)

        try:
            schedule = list(_schedule(graph, steps, makers))
        except _Circular:
            makers.update({value: steps[graph.makers[value]] for value in by_products})
            schedule = list(_schedule(graph, steps, makers))
        for step in schedule:
            step.run(env, makers)
        return [*map(env.read, graph.outputs)]


class _Circular(Exception):
    """Replacements wait for each other's by-products, as two norms do that swap their statistics."""


def _schedule(graph: Graph, steps: dict[Node, _Step], makers: dict[Value, _Step]) -> Iterator[_Step]:
    """The steps that matter, each where the program first made one of its values, and after those that it reads."""

    def after_their_inputs(roots: Sequence[_Step], done: set[_Step]) -> Iterator[_Step]:
        pending, waited = list(roots), set[_Step]()
        while pending:
            step = pending[-1]
            if step not in done:
                if waiting := [makers[one] for one in step.ends.inputs if one in makers and makers[one] not in done]:
                    if step in waited:
                        raise _Circular
                    waited.add(step)
                    pending += waiting
                    continue
                done.add(step)
                yield step
            pending.pop()

    effects = [steps[node] for node in graph.nodes if node.equation.effects]
    live = set(after_their_inputs([*effects, *(makers[value] for value in graph.outputs if value in makers)], set()))
    done: set[_Step] = set()
    for node in graph.nodes:
        own = [steps[node]] if node.equation.effects else [makers[value] for value in node.outputs if value in makers]
        yield from after_their_inputs([step for step in own if step in live], done)
