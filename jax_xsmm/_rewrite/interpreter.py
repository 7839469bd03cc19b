"""Runs a graph under the current trace, with what the patterns find in the place of the nodes that computed it.

A pattern only offers another way to make some values. Nothing is deleted: a node runs if what it makes is still read.
So no pattern needs to know who else reads its intermediate values, except to judge whether it gains anything.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import jaxpr_as_fun

from jax_xsmm._core.fallback import default_algorithm
from jax_xsmm._core.machine import always_native
from jax_xsmm._rewrite.channels import Arrays
from jax_xsmm._rewrite.graph import Graph, Node, Value, bodies_of, opened, primitive_of

ACCELERATED = "jax_xsmm_accelerated"  # The name scope of a rewritten program.
LEFT = "jax_xsmm_left: "  # Starts the name scope of a node that was left, and is followed by the reason.

# By the identity of JAX's jaxpr. Never by its content: two different derivative rules print alike.
_KEPT: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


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


def _own_precision() -> Any:
    """A traced product holds its precision already. The operations would take a default algorithm instead."""
    return jax.default_matmul_precision(None) if default_algorithm() else contextlib.nullcontext()


def _as_weak_as(value: Value, array: Any) -> Any:
    if not value.is_array or jax.typeof(array).weak_type == value.aval.weak_type:
        return array
    return jax.lax.convert_element_type_p.bind(
        array, new_dtype=value.dtype, weak_type=value.aval.weak_type, sharding=None
    )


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
                with _own_precision():
                    results, channels = self.found.function(*map(env.read, self.found.inputs)), self.found.channels
                results = list(map(_as_weak_as, self.found.outputs, results))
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
    eager: bool = False  # Whether it runs operation by operation. A new function would then be compiled at each call.
    _relevant: dict[Any, bool] = dataclasses.field(default_factory=dict)
    _shared: dict[Any, Callable[..., Any]] = dataclasses.field(default_factory=dict)

    def shared(self, key: Hashable, function: Callable[..., Any]) -> Callable[..., Any]:
        """The first function that was given this key, so that layers which are spelt alike are traced once."""
        if key not in self._shared:
            self._shared[key] = function if self.eager else jax.jit(function, inline=True)
        return self._shared[key]

    def kept(self, original: Any, key: Hashable, function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        """The jaxpr of `function(rewriter, *arrays)`, traced once for as long as JAX keeps the original jaxpr."""
        forms, key = _KEPT.setdefault(original, {}), (key, self.dtype, self.native, always_native.value)
        if key not in forms:
            staging = dataclasses.replace(self, eager=False, _shared={}) if self.eager else self
            forms[key] = jax.make_jaxpr(lambda *arrays: function(staging, *arrays))(*inputs)
        return forms[key]

    def is_relevant(self, jaxpr: Any) -> bool:
        """Whether any pattern could find something in it."""
        jaxpr, _ = opened(jaxpr)
        if jaxpr not in self._relevant:
            self._relevant[jaxpr] = any(
                any(map(self.is_relevant, bodies_of(one))) if primitive_of(one) in CALLS else True
                for one in jaxpr.eqns
                if primitive_of(one) in PATTERNS
            )
        return self._relevant[jaxpr]

    def rewritten(self, jaxpr: Any) -> Any:
        """A jaxpr of the same type. One that many equations share is rewritten once."""
        if not self.is_relevant(jaxpr):
            return jaxpr
        inputs = [variable.aval for variable in opened(jaxpr)[0].invars]
        closed = self.kept(jaxpr, None, lambda rewriter, *arrays: rewriter.run(Graph.of(jaxpr), arrays), inputs)
        if closed.consts and not opened(jaxpr)[1]:
            # The caller has no place for constants. A call of its own holds them.
            inner = jax.jit(jaxpr_as_fun(closed))
            closed = self.kept(jaxpr, "without constants", lambda _, *arrays: inner(*arrays), inputs)
        return closed if hasattr(jaxpr, "consts") else closed.jaxpr

    def run(self, graph: Graph, arrays: Sequence[Any]) -> list[Any]:
        steps, makers, site = {}, {}, Site(self, graph, set())
        by_products: list[Value] = []
        for node in graph.nodes:
            steps[node] = step = _Step(node, _look(node, site))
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
        last_readers = {value: step for step in schedule for value in step.ends.inputs if value not in graph.returned}
        for step in schedule:
            step.run(env, makers)
            env.forget(value for value in step.ends.inputs if last_readers.get(value) is step)
        return [*map(env.read, graph.outputs)]


def _look(node: Node, site: Site) -> Replacement | str | None:
    if node.primitive not in PATTERNS:
        return None
    if node.primitive not in CALLS:
        if node.oddity:
            return f"it has {node.oddity}"
        if site.rewriter.eager and any(value.aval.sharding.mesh.explicit_axes for value in node.inputs + node.outputs):
            # There, an operation would be compiled anew at each call.
            site = dataclasses.replace(site, rewriter=dataclasses.replace(site.rewriter, native=False))
    return PATTERNS[node.primitive](node, site)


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

    effects = [steps[node] for node in graph.nodes if node.has_effects]
    live = set(after_their_inputs([*effects, *(makers[value] for value in graph.outputs if value in makers)], set()))
    done: set[_Step] = set()
    for node in graph.nodes:
        own = [steps[node]] if node.has_effects else [makers[value] for value in node.outputs if value in makers]
        yield from after_their_inputs([step for step in own if step in live], done)
