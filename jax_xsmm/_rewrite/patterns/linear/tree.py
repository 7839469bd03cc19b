"""Proves that what `associative_scan` has unrolled is `h[t] = decay[t] * h[t - 1] + drive[t]`.

Each level combines its steps in pairs, has the next level scan those, and so has the odd steps' results. It combines
those with the even steps, and interleaves the two. If a level's pairs have the products of its decays for their own,
then by induction it scans as the next one does. So nothing is assumed of the function that combines.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np

from jax_xsmm._core.arguments import BFLOAT16
from jax_xsmm._rewrite.algebra.axes import IDENTITIES, Part, View, earliest
from jax_xsmm._rewrite.algebra.polynomial import Polynomial
from jax_xsmm._rewrite.patterns.linear.algebra import StepAlgebra, Term, check_is_in_terms, is_flag, with_flags_once
from jax_xsmm._rewrite.program.graph import Graph, Node, Value
from jax_xsmm._rewrite.program.offers import Declined

_NO_TREE = "it is no associative scan"


class Level(NamedTuple):
    """The terms have all steps."""

    decay: Polynomial
    drive: Polynomial


def _retimed(view: View, time: int, axis: int, value: Value) -> View:
    """The same axes of a value that has other steps. A single step has no label, so the caller says where it is."""

    def run(size: int) -> tuple[Part, ...]:
        return () if size == 1 else (Part(time, size, size),)

    is_elsewhere = any(part.label == time for own, parts in enumerate(view.runs) if own != axis for part in parts)
    if view.is_slice or view.runs[axis] != run(view.value.shape[axis]) or is_elsewhere:
        raise Declined(_NO_TREE)
    return View(value, (*view.runs[:axis], run(value.shape[axis]), *view.runs[axis + 1 :]))


class _LevelAlgebra(StepAlgebra):
    """Its terms are slices of the level's arrays, and the odd steps' results."""

    def __init__(
        self, graph: Graph, rounds: bool, time: int, above: "_LevelAlgebra | None", odd: View | None = None
    ) -> None:
        super().__init__(graph, rounds)
        self._time, self._above, self._odd = time, above, odd

    def atom_for(self, view: View) -> object | None:
        if self._odd and view.value is self._odd.value:
            return self.term(
                view, False, range(math.prod(part.size for part in view.parts if part.label == self._time))
            )
        if (node := self.graph.makers.get(view.value)) is None or node.name != "slice":
            return None
        (source,), params = node.inputs, node.params
        cut = [axis for axis, size in enumerate(source.shape) if size != view.value.shape[axis]]
        if len(cut) != 1:
            raise Declined(_NO_TREE)
        stride = params["strides"][cut[0]] if params["strides"] else 1
        steps = range(params["start_indices"][cut[0]], params["limit_indices"][cut[0]], stride)
        whole = earliest(self.graph, _retimed(view, self._time, cut[0], source))
        if self._odd and whole.value is self._odd.value:
            return self.term(whole, False, steps)
        return self.term(whole, self._above.is_flag(whole), steps) if self._above else self.given(whole, steps)

    def is_flag(self, view: View) -> bool:
        try:
            return is_flag(self.expand(view))
        except Declined:
            return False


def _at(polynomial: Polynomial, steps: range | None) -> Polynomial:
    terms = polynomial.atoms(Term)
    return polynomial.substituted({term: Polynomial.of(dataclasses.replace(term, steps=steps)) for term in terms})


def _made_by(graph: Graph, view: View, name: str) -> tuple[View, Node]:
    view = earliest(graph, view)
    if (node := graph.makers.get(view.value)) is None or node.name != name:
        raise Declined(_NO_TREE)
    return view, node


def _spread(graph: Graph, view: View, time: int, length: int) -> tuple[int, View]:
    """Whether a `pad` puts its operand at the even steps (0) or the odd ones (1), and that operand."""
    view, node = _made_by(graph, view, "pad")
    padded = [(axis, *own) for axis, own in enumerate(node.params["padding_config"]) if any(own)]
    if len(padded) != 1 or not _is_zero(graph, node.inputs[1]):
        raise Declined(_NO_TREE)
    ((axis, first, _, gap),) = padded
    if first not in (0, 1) or gap != 1 or view.value.shape[axis] != length:
        raise Declined(_NO_TREE)
    if node.inputs[0].shape[axis] != len(range(first, length, 2)):
        raise Declined(_NO_TREE)
    return first, _retimed(view, time, axis, node.inputs[0])


def _is_zero(graph: Graph, scalar: Value) -> bool:
    """It may be complex, which `constant` does not know."""
    if (node := graph.makers.get(scalar)) and node.name in ("convert_element_type", *IDENTITIES):
        return _is_zero(graph, node.inputs[0])
    return (
        scalar.known is not None
        and not isinstance(scalar.known, jax.core.Tracer)
        and bool(np.asarray(scalar.known) == 0)
    )


def level_of(graph: Graph, result: View, time: int, length: int, above: _LevelAlgebra | None = None) -> Level:
    view, node = _made_by(graph, result, "add")
    halves = dict(_spread(graph, view.on(one), time, length) for one in node.inputs)
    if len(halves) != 2:
        raise Declined(_NO_TREE)
    even, joining = _made_by(graph, halves[0], "concatenate")
    axis, odd = joining.params["dimension"], earliest(graph, halves[1])
    if len(joining.inputs) != 2 or joining.inputs[0].shape[axis] != 1:
        raise Declined(_NO_TREE)
    first, later = (_retimed(even, time, axis, one) for one in joining.inputs)

    rounds = result.value.dtype == BFLOAT16
    pairing, filling = _LevelAlgebra(graph, rounds, time, above), _LevelAlgebra(graph, rounds, time, above, odd)
    below = level_of(graph, odd, time, length // 2, pairing) if length > 3 else None
    evens, odds, others = range(0, length - 1, 2), range(1, length, 2), range(2, length, 2)

    def combined(polynomial: Polynomial) -> Polynomial:
        """One of the next level's, in this one's terms."""
        return with_flags_once(
            polynomial.substituted({one: pairing.expand(one.view) for one in polynomial.atoms(Term)})
        )

    drive = pairing.expand(first).atom
    if not isinstance(drive, Term) or drive.steps != range(1) or drive.is_flag:
        raise Declined(_NO_TREE)
    paired = combined(below.drive) if below else pairing.expand(odd)
    decay, rest = paired.divided(dataclasses.replace(drive, steps=evens))
    level = Level(_at(decay, None), _at(Polynomial.of(drive), None))
    check_is_in_terms(decay)
    holds = decay == _at(decay, odds) and rest == _at(level.drive, odds)
    holds &= not below or combined(below.decay) == with_flags_once(_at(decay, evens) * decay)
    if holds and others:
        before = Polynomial.of(Term(odd, False, range(len(others))))
        holds = filling.expand(later) == _at(decay, others) * before + _at(level.drive, others)
    if not holds:
        raise Declined("it combines its steps otherwise than a linear recurrence does", missed="linear_scan")
    return level
