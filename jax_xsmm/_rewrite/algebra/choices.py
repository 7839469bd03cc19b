"""Values that are one number where some conditions all hold, and another elsewhere.

`(1 - (a & b).astype(float)) * -1e9` is 0 where `a` and `b` hold, and else -1e9. So is `jnp.where(~a | ~b, -1e9, 0)`.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_xsmm._rewrite.algebra.axes import View, earliest
from jax_xsmm._rewrite.algebra.constants import Mask, as_mask, constant, held
from jax_xsmm._rewrite.program.graph import Graph, Node

Conditions = tuple[Mask, ...]

_ON_ANY_TYPE: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in "add sub mul neg eq ne lt le gt ge".split()},
    **dict.fromkeys(("convert_element_type", "stop_gradient"), operator.pos),
    "max": max,
    "min": min,
    "select_n": lambda which, *cases: cases[min(max(int(which), 0), len(cases) - 1)],
}
_ON_BOOLEANS: dict[str, Callable[..., Any]] = {"and": min, "or": max, "not": operator.not_}
_ON_FLOATS: dict[str, Callable[..., Any]] = {
    "div": np.divide,
    "log": np.log,
    "pow": np.power,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: np.power(x, -0.5),
}
_DEEPEST = 32


class Choice(NamedTuple):
    conditions: Conditions  # With none, it is a constant.
    inside: float
    outside: float

    def where_it_is(self, number: float) -> "Choice | None":
        """The same, with this number inside."""
        if self.inside == number:
            return self
        if self.outside == number and len(self.conditions) == 1:
            return Choice((self.conditions[0].opposite,), self.outside, self.inside)
        return None


def joined(*conditions: Sequence[Mask]) -> Conditions:
    return tuple(dict.fromkeys(itertools.chain(*conditions)))


def _function_of(node: Node) -> Callable[..., Any] | None:
    dtype = node.outputs[0].dtype
    own = _ON_BOOLEANS if dtype == np.bool_ else _ON_FLOATS if jnp.issubdtype(dtype, jnp.floating) else {}
    return (_ON_ANY_TYPE | own).get(node.name)


def _combined(function: Callable[..., Any], dtype: Any, operands: Sequence[Choice]) -> Choice | None:
    """It tries every case of the operands' conditions. All but one must give the same number."""
    distinct, outcomes = list(dict.fromkeys(one.conditions for one in operands if one.conditions)), {}
    for case in itertools.product([True, False], repeat=len(distinct)):
        holds = dict(zip(distinct, case))
        with np.errstate(all="ignore"):
            number = held(
                function(*(one.inside if holds.get(one.conditions) else one.outside for one in operands)), dtype
            )
        if number is None or math.isnan(number):
            return None
        outcomes[case] = number
    for case, inside in outcomes.items():
        others = {number for other, number in outcomes.items() if other != case}
        if others <= {inside}:
            return Choice((), inside, inside)
        if len(others) == 1 and all(holds or len(own) == 1 for own, holds in zip(distinct, case)):
            return Choice(
                joined(*(own if holds else [own[0].opposite] for own, holds in zip(distinct, case))), inside, *others
            )
    return None


def as_choice(graph: Graph, view: View, opaque_to: str | None = None) -> Choice | None:
    """Booleans always are, if only with themselves for the condition, as those of the primitive `opaque_to`."""
    found: dict[View, Choice | None] = {}

    def of(view: View, depth: int) -> Choice | None:
        if (view := earliest(graph, view)) not in found:
            found[view] = computed(view, depth) or opaque(view)
        return found[view]

    def opaque(view: View) -> Choice | None:
        return Choice((mask,), 1, 0) if (mask := as_mask(graph, view)) else None

    def computed(view: View, depth: int) -> Choice | None:
        if (number := constant(graph, view.value)) is not None:
            return Choice((), number, number)
        if not depth or not (node := graph.makers.get(view.value)) or not (function := _function_of(node)):
            return None
        if node.name == opaque_to:
            return None
        operands = list(itertools.takewhile(bool, (of(view.on(one), depth - 1) for one in node.inputs)))
        return _combined(function, view.value.dtype, operands) if len(operands) == len(node.inputs) else None  # type: ignore[arg-type]

    return of(view, _DEEPEST)


def choice_of(graph: Graph, view: View, inside: float) -> Choice | None:
    """With this number inside. That of `a | b` has the other number there, unless `a | b` is itself the condition."""
    choices = (as_choice(graph, view, opaque_to) for opaque_to in (None, "or"))
    return next(filter(None, (choice and choice.where_it_is(inside) for choice in choices)), None)


def conditions_for(graph: Graph, booleans: View, truth: bool) -> Conditions:
    """Those that all hold just where the booleans are this."""
    choice = choice_of(graph, booleans, truth)
    return choice.conditions if choice else (Mask(earliest(graph, booleans), truth),)
