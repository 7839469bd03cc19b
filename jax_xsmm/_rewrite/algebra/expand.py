"""What a value is, as a polynomial in views of other values and in functions of such polynomials.

`(x - x.mean()) / jnp.sqrt(v)` expands to `x * rsqrt(v) - sum(x) * rsqrt(v) / n`, however it is spelt.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp

from jax_xsmm._core.arguments import FLOAT32, cast, total
from jax_xsmm._rewrite.algebra.axes import Part, View, in_operand, is_rounding, terms
from jax_xsmm._rewrite.algebra.constants import constant
from jax_xsmm._rewrite.algebra.polynomial import Polynomial
from jax_xsmm._rewrite.program.graph import Graph, Node, Value
from jax_xsmm._rewrite.program.offers import Declined
from jax_xsmm._rewrite.program.rules import known_function

ARITHMETIC = frozenset("add sub mul div neg square integer_pow".split())
# Each is an atom: a function of its operands, of which nothing more is known.
FUNCTIONS = frozenset(
    "abs and clamp cos eq erf erfc exp expm1 ge gt le log log1p logistic lt max min ne not or pow rsqrt select_n "
    "sign sin sqrt stop_gradient tanh".split()
)
ELEMENTWISE = ARITHMETIC | FUNCTIONS | {"custom_jvp_call"}

_DEEPEST = 60
_HIGHEST_POWER = 3


@dataclasses.dataclass(frozen=True)
class Applied:
    """A primitive or a known function, or "reciprocal". Along an algebra's axes, also "sum", "maximum" or "softmax"."""

    function: str
    arguments: tuple[Polynomial, ...]

    @property
    def argument(self) -> Polynomial:
        return self.arguments[0]


@dataclasses.dataclass(frozen=True)
class Product:
    """A polynomial, or a value that is left as it is, times some rows and columns of a matrix."""

    left: Polynomial | View
    kernel: View
    rows: range
    scale: Polynomial = Polynomial.of(1)  # What `left` is multiplied by first, as by a dropout mask.


def applied(function: str, *arguments: Polynomial) -> Polynomial:
    return Polynomial.of(Applied(function, arguments))


def argument_of(function: str, polynomial: Polynomial) -> Polynomial | None:
    """If the polynomial is just this function of something."""
    atom = polynomial.atom
    return atom.argument if isinstance(atom, Applied) and atom.function == function else None


class Algebra:
    """Expands values backwards. A subclass says where to stop, and may know more primitives.

    Whatever it does not know, such as a user's derivative rule or a conversion that rounds, raises `Declined`.
    """

    def __init__(
        self, graph: Graph, rounds: bool = False, along: Sequence[Part] = (), outer: Mapping[Value, float] | None = None
    ) -> None:
        self.graph = graph
        self.rounds = rounds  # Whether the layer works in bfloat16, so that conversions are its rounding.
        self.along = along  # The axes of sums and maxima.
        self.outer = outer  # Inputs that are known to be constants.
        self.expanded: dict[View, Polynomial] = {}
        # Equal polynomials are one object, or comparing two nested ones would take exponential time.
        self._distinct: dict[Polynomial, Polynomial] = {}
        self._depth = 0

    def atom_for(self, view: View) -> object | None:
        """What to stop with right here, if anything."""
        return None

    def constant(self, value: Value) -> float | None:
        return constant(self.graph, value, self.outer)

    def expand(self, view: View) -> Polynomial:
        if view not in self.expanded:
            if self._depth == _DEEPEST:
                raise Declined("its formula is too long")
            self._depth += 1
            try:
                polynomial = self._expand(view)
                self.expanded[view] = self._distinct.setdefault(polynomial, polynomial)
            finally:
                self._depth -= 1
        return self.expanded[view]

    def _expand(self, view: View) -> Polynomial:
        if (atom := self.atom_for(view)) is not None:
            return Polynomial.of(atom)
        if (number := self.constant(view.value)) is not None and math.isfinite(number):
            return Polynomial.of(number)
        node = self.graph.makers.get(view.value)
        if node and is_rounding(node) and (self.rounds or node.inputs[0].dtype == view.value.dtype):
            return self.expand(view.on(node.inputs[0]))
        if node and (earlier := in_operand(view, node)):
            return self.expand(earlier)
        if node is None or jnp.issubdtype(view.value.dtype, jnp.integer):  # Integers wrap, and round when divided.
            return Polynomial.of(view)
        return self.computed(view, node)

    def computed(self, view: View, node: Node) -> Polynomial:
        """For a value that is no constant and no rearrangement of another."""
        operands = (self.expand(view.on(one)) for one in node.inputs)
        match node.name:
            case "name":
                return next(operands)
            case "add" | "sub":
                return getattr(operator, node.name)(*operands)
            case "mul":
                return _with_softmax(operator.mul(*operands))
            case "neg":
                return next(operands) * -1
            case "div":
                return _with_softmax(next(operands) * _power(next(operands), -1))
            case "square" | "integer_pow":
                return _power(next(operands), node.params.get("y", 2))
            case "pow" if (exponent := self.constant(node.inputs[1])) in (0.5, -0.5):
                return _power(next(operands), exponent)
            case "select_n" if (choice := self.constant(node.inputs[0])) is not None:
                return self.expand(view.on(node.inputs[1 + int(choice)]))
            case "max" if others := [one for one in node.inputs if self.constant(one) != -math.inf]:
                pair = [self.expand(view.on(one)) for one in others]
                return applied("max", *pair) if len(pair) == 2 else pair[0]
            case "erfc":
                return Polynomial.of(1) - applied("erf", *operands)
            case "reduce_sum" | "reduce_max":
                if (reduced := terms(node, view, self.along)) is None:
                    raise Declined("it reduces other axes" if self.along else f"it passes through {node.name}")
                return applied("sum" if node.name == "reduce_sum" else "maximum", self.expand(reduced))
            case "custom_jvp_call" if (function := known_function(node.equation)) and _is_aligned(node):
                return applied(function, *operands)
            case name if name in FUNCTIONS:
                return applied(name, *operands)
        raise Declined(f"it passes through {node.name}")

    def views_of(self, polynomial: Polynomial) -> list[View]:
        """All that were found to be this, bar those that name another: they must still pass through their names."""

        def is_named(view: View) -> bool:
            while (node := self.graph.makers.get(view.value)) and node.name != "name":
                if not (earlier := view.on(node.inputs[0]) if is_rounding(node) else in_operand(view, node)):
                    return False
                view = earlier
            return node is not None

        return [view for view, own in self.expanded.items() if own == polynomial and not is_named(view)]


def _is_aligned(node: Node) -> bool:
    """Whether it broadcasts as an element-wise primitive does."""
    return all(len(one.shape) in (0, len(node.outputs[0].shape)) for one in node.inputs)


def _power(base: Polynomial, exponent: float) -> Polynomial:
    if exponent in (0.5, -0.5):
        return applied("sqrt" if exponent > 0 else "rsqrt", base)
    if 0 < exponent <= _HIGHEST_POWER:
        return base ** int(exponent)
    if exponent != -1:
        return applied("pow", base, Polynomial.of(exponent))
    if base and not base.atoms():
        return Polynomial.of(1 / base.constant)
    square = argument_of("sqrt", base)
    return applied("reciprocal", base) if square is None else applied("rsqrt", square)


def _with_softmax(polynomial: Polynomial) -> Polynomial:
    """`exp(s) / sum(exp(s))` becomes one atom, with or without the maximum that guards it against overflow."""
    for atom in polynomial.atoms(Applied):
        powers = argument_of("sum", atom.argument) if atom.function == "reciprocal" else None
        if powers is None or (scores := argument_of("exp", powers)) is None:
            continue
        for shift in scores.atoms(Applied):
            largest = shift.argument if shift.function == "stop_gradient" else Polynomial.of(shift)
            if argument_of("maximum", largest) == scores + shift:
                scores += shift
                break
        quotient, rest = polynomial.divided(atom)
        factor, others = quotient.divided(powers.atom)
        polynomial = factor * applied("softmax", scores) + others * atom + rest
    return polynomial


def evaluate(polynomial: Polynomial, read: Callable[[View], jax.Array], order: Sequence[View]) -> jax.Array | None:
    """A polynomial in views, in float32; None for 0. Factors are taken in `order`, not that of addresses."""
    terms = []
    for factor, views in polynomial:
        arrays = [cast(read(view), FLOAT32) for view in (sorted(views, key=order.index) if len(views) > 1 else views)]
        terms.append(functools.reduce(jnp.multiply, arrays + [jnp.float32(factor)] * (factor != 1 or not arrays)))
    return total(*terms)
