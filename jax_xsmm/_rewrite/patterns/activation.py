"""The activation that follows a layer, in any spelling: a function of `jax.nn`, or one with other constants."""

import functools

from jax_xsmm._core import activations
from jax_xsmm._core.arguments import BFLOAT16
from jax_xsmm._rewrite.algebra import templates
from jax_xsmm._rewrite.algebra.axes import IDENTITIES, View
from jax_xsmm._rewrite.algebra.expand import ELEMENTWISE, Algebra
from jax_xsmm._rewrite.algebra.polynomial import Polynomial
from jax_xsmm._rewrite.algebra.templates import Hole
from jax_xsmm._rewrite.patterns.piecewise import piecewise_of
from jax_xsmm._rewrite.program.graph import Graph, Value
from jax_xsmm._rewrite.program.offers import Declined

ARGUMENT = Hole("argument")
_INSIDE = {*ELEMENTWISE, *IDENTITIES}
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


def activation_after(graph: Graph, view: View) -> tuple[activations.Fused, View]:
    """The activation of the value, and its result. None if anything else reads the value, which must then be stored."""
    if view not in graph.activations:
        graph.activations[view] = _activation_after(graph, view)
    return graph.activations[view]


def _activation_after(graph: Graph, view: View) -> tuple[activations.Fused, View]:
    """The longest, since one activation may begin with another."""
    algebra, nodes = _OfOneValue(graph, view.value), set()
    found: tuple[activations.Fused, View] = None, view
    for node in graph.descendants(view.value, _INSIDE, _LONGEST):
        result, readers = view.on(node.outputs[0]), {one for value in algebra.inside for one in graph.readers[value]}
        nodes.add(node)
        if result.value.shape != view.value.shape or graph.returned & algebra.inside:
            break
        if any(reader.name not in _INSIDE for reader in readers):
            break
        algebra.inside.add(result.value)
        try:
            actual = algebra.expand(result)
        except Declined:
            break
        if readers <= nodes and node.name not in IDENTITIES and (activation := _activation_of(actual, view)):
            found = activation, result
    return found


def _activation_of(formula: Polynomial, view: View) -> activations.Fused:
    z, coarse = Polynomial.of(view), view.value.dtype == BFLOAT16
    for name, template in activation_templates().items():
        if templates.match([(template, formula)], {ARGUMENT: z}, lambda *_: False, coarse):
            return name
    return piecewise_of(formula, z)
