"""What a value is, as a polynomial in views of other values and in functions of such polynomials."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_xsmm._core.arguments import FLOAT32, cast, total
from jax_xsmm._rewrite.graph import Graph, Node, Value, size_of
from jax_xsmm._rewrite.layout import RESHAPES, View, before, is_rounding
from jax_xsmm._rewrite.polynomial import Polynomial, Unknown
from jax_xsmm._rewrite.rules import known_function

ELEMENTWISE = frozenset("add sub mul div neg square integer_pow logistic tanh custom_jvp_call".split())

_DEEPEST = 60
_FOLDED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(RESHAPES, operator.pos),
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "gt", "lt")},
    "sqrt": np.sqrt,
}


@dataclasses.dataclass(frozen=True)
class Applied:
    """A function of `jax.nn` or `lax`."""

    function: str
    argument: Polynomial


def constant(graph: Graph, value: Value, outer: Mapping[Value, float] | None = None, depth: int = 8) -> float | None:
    """The number that every element is, if that is known while tracing. `outer` has those of some inputs."""
    if not value.is_array or not _is_real(value):
        return None
    if value.known is not None:
        if isinstance(value.known, jax.core.Tracer) or not 0 < size_of(value.shape) <= 1 << 16:
            return None
        elements = np.asarray(value.known)
        return _held(elements.flat[0], value.dtype) if (elements == elements.flat[0]).all() else None
    if (node := graph.makers.get(value)) is None:
        return (outer or {}).get(value)
    if not depth or not (node.name in _FOLDED or node.name == "convert_element_type"):
        return None
    operands = []
    for one in node.inputs:
        if (number := constant(graph, one, outer, depth - 1)) is None:
            return None
        operands.append(number)
    with np.errstate(all="ignore"):
        return _held(_FOLDED.get(node.name, operator.pos)(*operands), value.dtype)


def _held(exact: Any, dtype: Any) -> float | None:
    """The number as this type holds it. None if it would wrap, saturate or be flushed to zero."""
    with np.errstate(all="ignore"):
        number = float(np.asarray(float(exact)).astype(dtype))
    if jnp.issubdtype(dtype, jnp.floating):
        return None if 0 < abs(number) < float(jnp.finfo(dtype).tiny) else number
    return number if dtype == np.bool_ or number == exact and abs(number) < 2**53 else None


def is_indicator(graph: Graph, value: Value) -> bool:
    """Whether every element is provably 0 or 1, as it was made from a boolean."""
    while value.dtype != np.bool_:
        node = graph.makers.get(value)
        if node and node.name in (*RESHAPES, "convert_element_type", "rev", "slice"):
            value = node.inputs[0]
        elif node and node.name == "sub" and constant(graph, node.inputs[0]) == 1:
            value = node.inputs[1]
        else:
            return False
    return True


def _is_real(value: Value) -> bool:
    return any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_))


class Algebra:
    """Expands values backwards. A subclass says where to stop, and may know more primitives.

    Whatever it does not know, such as `stop_gradient` or a conversion that rounds, raises `Unknown`.
    """

    def __init__(self, graph: Graph, rounds: bool = False, outer: Mapping[Value, float] | None = None) -> None:
        self.graph = graph
        self.rounds = (
            rounds  # Whether the layer works in bfloat16, so that conversions to and from it are its rounding.
        )
        self.outer = outer
        self.expanded: dict[View, Polynomial] = {}
        # Equal polynomials are one object, or comparing two nested ones would take exponential time.
        self._distinct: dict[Polynomial, Polynomial] = {}
        self._depth = 0

    def is_atom(self, view: View) -> bool:
        """Whether to stop right here."""
        return False

    def computed(self, view: View, node: Node | None) -> Polynomial:
        """For a value that is no constant and no rearrangement of another."""
        if node is None:
            return Polynomial.of(view)
        operands = (self.expand(view.on(one)) for one in node.inputs)
        match node.name:
            case "add" | "sub" | "mul":
                return getattr(operator, node.name)(*operands)
            case "neg":
                return next(operands) * -1
            case "square" | "integer_pow" if 0 < (power := node.params.get("y", 2)) <= 3:
                return next(operands) ** power
            case "div" if divisor := self.constant(node.inputs[1]):
                return next(operands) * (1 / divisor)
            case "logistic" | "tanh":
                return Polynomial.of(Applied({"logistic": "sigmoid"}.get(node.name, node.name), *operands))
            case "custom_jvp_call" if known_function(node.equation) == "relu":
                return Polynomial.of(Applied("relu", *operands))
            case "select_n" if (choice := self.constant(node.inputs[0])) is not None:
                return self.expand(view.on(node.inputs[1 + int(choice)]))
        raise Unknown(f"it passes through {node.name}")

    def constant(self, value: Value) -> float | None:
        return constant(self.graph, value, self.outer)

    def expand(self, view: View) -> Polynomial:
        if view not in self.expanded:
            if self._depth == _DEEPEST:
                raise Unknown("its formula is too long")
            self._depth += 1
            try:
                polynomial = self._expand(view)
                self.expanded[view] = self._distinct.setdefault(polynomial, polynomial)
            finally:
                self._depth -= 1
        return self.expanded[view]

    def _expand(self, view: View) -> Polynomial:
        if self.is_atom(view):
            return Polynomial.of(view)
        if (number := self.constant(view.value)) is not None and math.isfinite(number):
            return Polynomial.of(number)
        node = self.graph.makers.get(view.value)
        if node and is_rounding(node) and (self.rounds or node.inputs[0].dtype == view.value.dtype):
            return self.expand(view.on(node.inputs[0]))
        if node and (earlier := before(view, node)):
            return self.expand(earlier)
        return self.computed(view, node)

    def views_of(self, polynomial: Polynomial) -> list[View]:
        """All that were found to be this."""
        return [view for view, own in self.expanded.items() if own == polynomial]


def evaluate(polynomial: Polynomial, read: Callable[[View], jax.Array], order: Sequence[View]) -> jax.Array | None:
    """A polynomial in views, in float32; None for 0. Factors are taken in `order`, not that of addresses."""
    terms = []
    for factor, views in polynomial:
        arrays = [cast(read(view), FLOAT32) for view in (sorted(views, key=order.index) if len(views) > 1 else views)]
        terms.append(functools.reduce(jnp.multiply, arrays + [jnp.float32(factor)] * (factor != 1 or not arrays)))
    return total(*terms)
