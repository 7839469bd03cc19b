"""From the weights that multiply the values, back through dropout and the softmax."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from jax_xsmm._rewrite.algebra.axes import Part, View, earliest, is_rounding
from jax_xsmm._rewrite.algebra.choices import Choice, Conditions, as_choice, conditions_for, joined
from jax_xsmm._rewrite.algebra.expand import Algebra, Applied, applied, argument_of
from jax_xsmm._rewrite.algebra.polynomial import Polynomial
from jax_xsmm._rewrite.program.graph import Graph, Node
from jax_xsmm._rewrite.program.offers import Declined
from jax_xsmm._rewrite.program.rules import has_true_derivative

_LONGEST = 8  # Steps between the softmax and the product.


class Weights(NamedTuple):
    """`softmax(scores, where=where) * gain`, and 0 unless the conditions `kept` hold."""

    scores: View
    where: Conditions = ()
    kept: Conditions = ()
    gain: float = 1.0


def computed(graph: Graph, view: View) -> tuple[View, Node | None]:
    """The same numbers, but for rounding, where they were computed."""
    view = earliest(graph, view)
    if (node := graph.makers.get(view.value)) and (node.name == "name" or is_rounding(node)):
        return computed(graph, view.on(node.inputs[0]))
    return view, node


def selection(graph: Graph, view: View, node: Node) -> tuple[View, Conditions, float] | None:
    """If the node is `where(conditions, something, number)`, those three."""
    if node.name != "select_n" or len(node.inputs) != 3 or node.inputs[0].dtype != bool:
        return None
    for when in True, False:
        if (other := as_choice(graph, view.on(node.inputs[2 - when]))) and not other.conditions:
            return view.on(node.inputs[1 + when]), conditions_for(graph, view.on(node.inputs[0]), when), other.inside
    return None


def _argument_of_log_softmax(polynomial: Polynomial | None) -> Polynomial | None:
    for atom in polynomial.atoms(Applied) if polynomial else ():
        powers = applied("sum", applied("exp", scores := Polynomial.of(atom) + polynomial))
        if atom.function == "log" and atom.argument in (powers, applied("abs", powers)):
            return scores
    return None


@dataclasses.dataclass(frozen=True)
class _Shift:
    """A value that all keys share, and that has no derivative. It is usually the maximum."""

    view: View


def _shift_at(algebra: Algebra, view: View) -> _Shift | None:
    node, keys = algebra.graph.makers.get(view.value), {part.label for part in algebra.along}
    return _Shift(view) if node and node.name == "stop_gradient" and not keys & set(view.labels) else None


class _Inside(Algebra):
    """Of a call, whose operands the caller's algebra expands."""

    def __init__(self, graph: Graph, caller: Algebra) -> None:
        super().__init__(graph, rounds=True, along=caller.along)
        self._caller = caller

    def atom_for(self, view: View) -> object | None:
        return self._caller.expand(view) if view.value in self.graph.inputs else _shift_at(self, view)


class _OfScores(Algebra):
    """It also knows the `where`s in `jax.nn.softmax(x, where=mask)`, whose scores are `where(mask, x, -inf)`."""

    def __init__(self, graph: Graph, keys: Sequence[Part], scores: View) -> None:
        super().__init__(graph, rounds=True, along=keys)
        self._scores, node = computed(graph, scores)
        self.atom = Polynomial.of(self._scores)
        self._masking = node and self._selection(self._scores, node)

    def _selection(self, view: View, node: Node) -> tuple[View, Conditions, float] | None:
        found = selection(self.graph, view, node)
        return found and (computed(self.graph, found[0])[0], *found[1:])

    def atom_for(self, view: View) -> object | None:
        return view if view == self._scores else _shift_at(self, view)

    def is_softmax(self, weights: View) -> bool:
        """Of the scores, less anything that all keys share."""
        try:
            polynomial = self.expand(weights)
        except Declined:
            return False
        shifted = argument_of("softmax", polynomial) or _argument_of_log_softmax(argument_of("exp", polynomial))
        return shifted is not None and not (shifted - self.atom).atoms((View, Applied))

    def computed(self, view: View, node: Node) -> Polynomial:
        if node.name == "custom_jvp_call" and has_true_derivative(node.equation) and len(node.outputs) == 1:
            inner = Graph.inside(node)
            return _Inside(inner, self).expand(view.on(inner.outputs[0]))
        if self._masking and self._masking[2] == -math.inf and (own := self._selection(view, node)):
            if own == self._masking:
                return self.atom
            if own[1:] == (self._masking[1], 0):
                exponent = argument_of("exp", powers := self.expand(own[0]))
                if exponent is not None and exponent.divided(self._scores)[0] == Polynomial.of(1):
                    return powers
        return super().computed(view, node)


def _exponents(graph: Graph, view: View, node: Node) -> list[View]:
    """Of the node, or of its factors, where those are exponentials."""
    factors = [computed(graph, view.on(one)) for one in node.inputs] if node.name in ("div", "mul") else [(view, node)]
    return [powers.on(exp.inputs[0]) for powers, exp in factors if exp and exp.name == "exp"]


def _written_out(graph: Graph, view: View, node: Node, keys: Sequence[Part]) -> Weights | None:
    """A softmax that is a quotient of exponentials, or the exponential of a difference."""
    for exponent in _exponents(graph, view, node):
        guesses = [exponent]  # The scores may have had their maximum taken away, and then the logarithm of the sum.
        while len(guesses) < 3 and (last := computed(graph, guesses[0]))[1] and last[1].name == "sub":
            guesses.insert(0, last[0].on(last[1].inputs[0]))
        for scores in guesses:
            if _OfScores(graph, keys, scores).is_softmax(view):
                return Weights(scores)
    return None


def _called(graph: Graph, view: View, node: Node, keys: Sequence[Part]) -> Weights | None:
    """`jax.nn.softmax`, where that has a derivative rule."""
    if node.name != "custom_jvp_call" or not has_true_derivative(node.equation):
        return None
    inner = Graph.inside(node)
    found = read_weights(inner, view.on(inner.outputs[0]), keys)
    scores, maker = computed(inner, found.scores)
    if maker and (masking := selection(inner, scores, maker)) and masking[1:] == (found.kept, -math.inf):
        scores, maker = computed(inner, masking[0])
    elif found.kept:
        return None
    if maker or found.gain != 1 or any(one.flags.value not in node.inputs for one in found.kept):
        return None
    where = joined(*(conditions_for(graph, one.flags, one.when) for one in found.kept))
    return Weights(scores, where, where)


def _factor(graph: Graph, view: View, node: Node) -> tuple[View, Choice] | None:
    """If the node multiplies something by a number, or by 0 where some conditions fail."""
    if found := selection(graph, view, node):
        return (found[0], Choice(found[1], 1, 0)) if found[2] == 0 else None
    for index in {"mul": (1, 0), "div": (1,)}.get(node.name, ()):
        if choice := as_choice(graph, view.on(node.inputs[index])):
            if node.name == "div":
                choice = Choice((), 1 / choice.inside, 0) if choice.inside and not choice.conditions else None
            elif choice.conditions:
                choice = choice.where_it_is(choice.inside or choice.outside) if 0 in choice[1:] else None
            return (view.on(node.inputs[1 - index]), choice) if choice else None
    return None


def read_weights(graph: Graph, weights: View, keys: Sequence[Part]) -> Weights:
    view, kept, gain = weights, Conditions(), 1.0
    for _ in range(_LONGEST):
        view, node = computed(graph, view)
        if node is None or view.size != weights.size:
            break
        if found := _written_out(graph, view, node, keys) or _called(graph, view, node, keys):
            return found._replace(kept=joined(found.kept, kept), gain=gain)
        if (step := _factor(graph, view, node)) is None or not math.isfinite(step[1].inside):
            if node.name != "exp" and _exponents(graph, view, node):
                raise Declined("its weights are no softmax over the keys", missed="attention")
            break
        view, kept, gain = step[0], joined(kept, step[1].conditions), gain * step[1].inside
    raise Declined("neither operand is a softmax")
