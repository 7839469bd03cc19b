"""Runs a graph under the current trace, with what the patterns find in the place of the nodes that computed it."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import jaxpr_as_fun

from jax_xsmm._core.fallback import default_algorithm
from jax_xsmm._core.machine import always_native
from jax_xsmm._rewrite.program.graph import Graph, Node, Value, bind, bodies_of, opened, primitive_of
from jax_xsmm._rewrite.program.layouts import Environment
from jax_xsmm._rewrite.program.offers import Declined, Fixed, Pattern, Replacement, Site
from jax_xsmm._rewrite.program.schedule import Step, schedule

Patterns = Mapping[str, Sequence[Pattern]]  # For each primitive, in the order that they are tried.

# Name scopes, from which `explain` reads what happened.
ACCELERATED = "jax_xsmm_accelerated"  # That of a rewritten program.
LEFT = "jax_xsmm_left: "  # Followed by the reason why a node was left.
MISSED = "jax_xsmm_missed: "  # Followed by a layer that a node is nearly part of, ": ", and the reason why it is not.

# Newer releases take True for inlining at lowering, which hides from a backward pass how its operands lie.
_WHILE_TRACING: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True

# By the identity of JAX's jaxpr. Never by its content: two different derivative rules print alike.
_KEPT: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def _note_of(declined: Declined) -> str:
    return f"{MISSED}{declined.missed}: {declined}" if declined.missed else f"{LEFT}{declined}"


@dataclasses.dataclass(frozen=True)
class Rewriter:
    patterns: Patterns
    dtype: np.dtype | None  # That float32 products are to be computed in.
    native: bool = True  # Whether the program will run on a CPU.
    eager: bool = False  # Whether it runs operation by operation. A new function would then be compiled at each call.
    made: dict[Hashable, Any] = dataclasses.field(default_factory=dict)  # From constants, by patterns.
    _relevant: dict[Any, bool] = dataclasses.field(default_factory=dict)
    _shared: dict[Any, Callable[..., Any]] = dataclasses.field(default_factory=dict)

    def shared(self, key: Hashable, function: Callable[..., Any]) -> Callable[..., Any]:
        """The first function that was given this key, so that layers which are spelt alike are traced once."""
        if key not in self._shared:
            self._shared[key] = function if self.eager else jax.jit(function, inline=_WHILE_TRACING)
        return self._shared[key]

    def kept(self, original: Any, key: Hashable, function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        """The jaxpr of `function(rewriter, *arrays)`, traced once for as long as JAX keeps the original jaxpr."""
        forms = _KEPT.setdefault(original, {})
        key = key, tuple(self.patterns), self.dtype, self.native, always_native.value
        if key not in forms:
            staging = dataclasses.replace(self, eager=False, _shared={}) if self.eager else self
            forms[key] = jax.make_jaxpr(lambda *arrays: function(staging, *arrays))(*inputs)
        return forms[key]

    def is_relevant(self, jaxpr: Any) -> bool:
        """Whether any pattern could find something in it."""
        jaxpr, _ = opened(jaxpr)
        if jaxpr not in self._relevant:
            self._relevant[jaxpr] = any(
                not pattern.is_call or pattern.may_match(equation) or any(map(self.is_relevant, bodies_of(equation)))
                for equation in jaxpr.eqns
                for pattern in self.patterns.get(primitive_of(equation), ())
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

    def run(
        self,
        graph: Graph,
        arrays: Sequence[Any],
        settled: Mapping[Node, Replacement] | None = None,
        fixed: Fixed | None = None,
    ) -> list[Any]:
        """No pattern is asked about a node whose replacement is `settled`."""
        constants = {
            value: array for value, array in zip(graph.inputs, arrays) if not isinstance(array, jax.core.Tracer)
        }
        site, notes, replacements = Site(self, graph, set(), fixed or Fixed(constants)), {}, {}
        for node in graph.nodes:
            notes[node], found = ([], settled[node]) if settled and node in settled else self._ask_patterns(node, site)
            if found:
                replacements[node] = found
                inside = graph.ancestors(found.outputs, set(found.inputs))
                site.covered.update(value for one in inside for value in one.outputs)
                site.images.update({found.outputs[0]: found.channels} if found.channels else {})
        steps, makers = schedule(graph, replacements)

        environment = Environment()
        for value, array in zip(graph.inputs, arrays, strict=True):
            environment.write(value, array)
        last_readers = {value: step for step in steps for value in step.inputs if value not in graph.returned}
        for step in steps:
            with _where_it_was(step.node, notes[step.node]):
                _run(step, environment, makers)
            environment.forget(value for value in step.inputs if last_readers.get(value) is step)
        return [*map(environment.read, graph.outputs)]

    def _ask_patterns(self, node: Node, site: Site) -> tuple[list[str], Replacement | None]:
        """A note from each pattern that declines, and then the first replacement."""
        notes: list[str] = []
        for pattern in self.patterns.get(node.primitive, ()):
            try:
                self._check_is_open_to(pattern, node)
                return notes, pattern.find(node, site)
            except Declined as declined:
                notes += [_note_of(declined)] if declined.missed or not pattern.is_rare else []
        return notes, None

    def _check_is_open_to(self, pattern: Pattern, node: Node) -> None:
        if node.oddity and not pattern.is_call:
            raise Declined(f"it has {node.oddity}")
        if pattern.needs_cpu and not self.native:
            raise Declined("it is not on a CPU")
        if pattern.needs_cpu and self.eager and not pattern.is_call:
            if any(value.aval.sharding.mesh.explicit_axes for value in node.inputs + node.outputs):
                raise Declined("outside jit, on an Explicit mesh, it would be compiled anew at each call")


@contextlib.contextmanager
def _where_it_was(node: Node, notes: Sequence[str]) -> Iterator[None]:
    """The node's source line, its name scopes and its settings."""
    names = source_info_util.current_name_stack() + node.source.name_stack
    for note in dict.fromkeys(notes):
        names = names.extend(note)
    with source_info_util.user_context(node.source.traceback, name_stack=names), node.equation.ctx.manager:
        yield


def _run(step: Step, environment: Environment, makers: Mapping[Value, Step]) -> None:
    if step.replacement:
        # A traced product holds its precision already. The operations would take a default algorithm instead.
        with jax.default_matmul_precision(None) if default_algorithm() else contextlib.nullcontext():
            results = step.replacement.function(*map(environment.read, step.inputs))
        results, channels = list(map(_as_weak_as, step.outputs, results)), step.replacement.channels
    elif environment.run_in_place(step.node, functools.partial(bind, step.node)):
        return
    else:
        results, channels = bind(step.node, [*map(environment.read, step.inputs)]), range(0)
    for value, array in zip(step.outputs, results, strict=True):
        if makers.get(value) is step:
            environment.write(value, array, channels if value is step.outputs[0] else range(0))


def _as_weak_as(value: Value, array: Any) -> Any:
    if not value.is_array or jax.typeof(array).weak_type == value.aval.weak_type:
        return array
    return jax.lax.convert_element_type_p.bind(
        array, new_dtype=value.dtype, weak_type=value.aval.weak_type, sharding=None
    )
