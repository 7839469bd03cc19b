"""Which nodes and replacements run, and in what order."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from jax_xsmm._rewrite.program.graph import Graph, Node, Value
from jax_xsmm._rewrite.program.offers import Replacement


@dataclasses.dataclass(eq=False, slots=True)
class Step:
    """A node, or the replacement that was found from it."""

    node: Node
    replacement: Replacement | None

    @property
    def inputs(self) -> Sequence[Value]:
        return (self.replacement or self.node).inputs

    @property
    def outputs(self) -> Sequence[Value]:
        return (self.replacement or self.node).outputs


def schedule(graph: Graph, replacements: Mapping[Node, Replacement]) -> tuple[list[Step], dict[Value, Step]]:
    """The steps that matter, in order, and the one that makes each value.

    A value comes from the first replacement that offers it, or else from its own node.
    """
    plain = {node: Step(node, None) for node in graph.nodes}
    replaced = {node: Step(node, replacement) for node, replacement in replacements.items()}
    makers = {value: plain[node] for value, node in graph.makers.items()}
    for step in reversed(replaced.values()):
        makers.update({value: step for value in step.outputs if value in graph.makers})
    effects = {node: replaced.get(node, plain[node]) for node in graph.nodes if node.has_effects}
    try:
        return list(_in_order(graph, effects, makers)), makers
    except _Circular:
        by_products = (value for one in replacements.values() for value in one.by_products)
        makers.update({value: plain[graph.makers[value]] for value in by_products})
        return list(_in_order(graph, effects, makers)), makers


class _Circular(Exception):
    """Replacements wait for each other's by-products, as two norms do that swap their statistics."""


def _in_order(graph: Graph, effects: Mapping[Node, Step], makers: Mapping[Value, Step]) -> Iterator[Step]:
    """Each step runs where the program first made one of its values, and after those that it reads."""

    def after_their_inputs(roots: Sequence[Step], done: set[Step]) -> Iterator[Step]:
        pending, waited = list(roots), set[Step]()
        while pending:
            step = pending[-1]
            if step not in done:
                if waiting := [makers[one] for one in step.inputs if one in makers and makers[one] not in done]:
                    if step in waited:
                        raise _Circular
                    waited.add(step)
                    pending += waiting
                    continue
                done.add(step)
                yield step
            pending.pop()

    roots = [*effects.values(), *(makers[value] for value in graph.outputs if value in makers)]
    live, done = set(after_their_inputs(roots, set())), set[Step]()
    for node in graph.nodes:
        own = [effects[node]] if node in effects else [makers[value] for value in node.outputs if value in makers]
        yield from after_their_inputs([step for step in own if step in live], done)
