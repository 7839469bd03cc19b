"""The activation that follows a layer, in any spelling. Each is known by tracing its function in `jax.nn`."""

import functools

from jax_xsmm._core import activations
from jax_xsmm._core.arguments import BFLOAT16
from jax_xsmm._rewrite.algebra import templates
from jax_xsmm._rewrite.algebra.axes import IDENTITIES, View
from jax_xsmm._rewrite.algebra.expand import ELEMENTWISE, Algebra
from jax_xsmm._rewrite.algebra.polynomial import Polynomial
from jax_xsmm._rewrite.algebra.templates import Hole
from jax_xsmm._rewrite.program.graph import Graph, Value
from jax_xsmm._rewrite.program.offers import Declined

ARGUMENT = Hole("argument")
_LONGEST = 16  # Primitives in an activation.


@functools.cache
def _template(name: str) -> Polynomial:
    return templates.trace(activations.FUNCTIONS[name], ARGUMENT)[0]


def activation_templates() -> dict[str, Polynomial]:
    """Each as a function of `ARGUMENT`."""
    found = {}
    for name in activations.FUNCTIONS:
        try:
            found[name] = _template(name)
        except Declined:  # Under some of JAX's flags it is made of primitives that the algebra does not know.
            pass
    return found


class _OfOneValue(Algebra):
    def __init__(self, graph: Graph, value: Value) -> None:
        super().__init__(graph)
        self._value = value
        self.inside = {value}

    def atom_for(self, view: View) -> View | None:
        is_outside = view.value not in self.inside and self.constant(view.value) is None
        return view if is_outside or view.value is self._value else None


def activation_after(graph: Graph, view: View) -> tuple[str | None, View]:
    """The activation of the value, and its result. None if anything else reads the value, which must then be stored."""
    if view not in graph.activations:
        graph.activations[view] = _activation_after(graph, view)
    return graph.activations[view]


def _activation_after(graph: Graph, view: View) -> tuple[str | None, View]:
    algebra, nodes, argument = _OfOneValue(graph, view.value), set(), {ARGUMENT: Polynomial.of(view)}
    for node in graph.descendants(view.value, {*ELEMENTWISE, *IDENTITIES}, _LONGEST):
        result = view.on(node.outputs[0])
        nodes.add(node)
        if result.value.shape != view.value.shape or graph.returned & algebra.inside:
            break
        is_private = all(reader in nodes for value in algebra.inside for reader in graph.readers[value])
        algebra.inside.add(result.value)
        try:
            actual = algebra.expand(result)
        except Declined:
            break
        for name, template in activation_templates().items() if is_private else ():
            if templates.match([(template, actual)], argument, lambda *_: False, view.value.dtype == BFLOAT16):
                return name, result
    return None, view
