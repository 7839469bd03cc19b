"""The activation that follows a layer, in any spelling."""

import math

from jax_xsmm._core.arguments import BFLOAT16
from jax_xsmm._rewrite.algebra import ELEMENTWISE, Algebra, Applied
from jax_xsmm._rewrite.graph import Graph, Value
from jax_xsmm._rewrite.interpreter import Site
from jax_xsmm._rewrite.layout import IDENTITIES, View
from jax_xsmm._rewrite.polynomial import Polynomial, Unknown

_LONGEST = 12  # Primitives in an activation.


def as_activation(polynomial: Polynomial, coarse: bool = False) -> tuple[str | None, Polynomial]:
    """The activation that was applied last, if any, and its argument. Constants in bfloat16 are `coarse`."""
    applied = polynomial.atoms(Applied)
    if len(applied) != 1:
        return None, polynomial
    function, argument = applied[0].function, applied[0].argument
    if polynomial.atom:
        return function, argument
    factor, rest = polynomial.divided(applied[0])
    if function == "sigmoid" and factor == argument and not rest:
        return "silu", argument
    if function == "tanh" and factor == rest:
        z = rest * 2
        inner = (z + z**3 * 0.044715) * math.sqrt(2 / math.pi)
        if argument.is_close(inner, 2**-7) if coarse else argument.is_close(inner):
            return "gelu", z
    return None, polynomial


class _OfOneValue(Algebra):
    def __init__(self, graph: Graph, value: Value) -> None:
        super().__init__(graph)
        self._value = value
        self.inside = {value}

    def is_atom(self, view: View) -> bool:
        return view.value not in self.inside and self.constant(view.value) is None or view.value is self._value


def activation_after(graph: Graph, view: View) -> tuple[str | None, View]:
    """The activation of the value, and its result. None if anything else reads the value, which must then be stored."""
    if view not in graph.activations:
        graph.activations[view] = _activation_after(graph, view)
    return graph.activations[view]


def _activation_after(graph: Graph, view: View) -> tuple[str | None, View]:
    algebra, nodes = _OfOneValue(graph, view.value), set()
    for node in graph.descendants(view.value, {*ELEMENTWISE, *IDENTITIES}, _LONGEST):
        result = view.on(node.outputs[0])
        nodes.add(node)
        if result.value.shape != view.value.shape or graph.returned & algebra.inside:
            break
        private = all(reader in nodes for value in algebra.inside for reader in graph.readers[value])
        algebra.inside.add(result.value)
        try:
            name, argument = as_activation(algebra.expand(result), view.value.dtype == BFLOAT16)
        except Unknown:
            break
        if name and argument == Polynomial.of(view) and private:
            return name, result
    return None, view


def is_taken(site: Site, view: View) -> bool:
    """Whether an earlier layer ends in this value or in its activation, as when two layers are added."""
    return not site.replaced.isdisjoint({view.value, activation_after(site.graph, view)[1].value})
