"""A step as a polynomial in what it is given. Flags are atoms that are 0 or 1, so `where` is arithmetic too."""

import dataclasses
import functools
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
import numpy as np

from jax_xsmm._core.arguments import FLOAT32, cast, total
from jax_xsmm._ops.linear_scan.native import COMPLEX64
from jax_xsmm._rewrite.algebra.axes import View, earliest
from jax_xsmm._rewrite.algebra.constants import as_mask
from jax_xsmm._rewrite.algebra.expand import Algebra
from jax_xsmm._rewrite.algebra.polynomial import Polynomial
from jax_xsmm._rewrite.program.graph import Graph, Node, Value
from jax_xsmm._rewrite.program.offers import Declined

ONE = Polynomial.of(1)
_ARITHMETIC = "add", "sub", "mul", "neg", "name"


@dataclasses.dataclass(frozen=True)
class Term:
    view: View
    is_flag: bool = False
    steps: range | None = None  # Those that an `associative_scan` picks of it.
    # Sets have no order, and products must be taken in the same one in every process.
    number: int = dataclasses.field(default=0, compare=False)


@dataclasses.dataclass(frozen=True)
class _Part:
    name: str  # "real" or "imag".
    view: View


def terms_of(polynomial: Polynomial) -> list[Term]:
    return sorted(polynomial.atoms(Term), key=lambda term: term.number)


def with_flags_once(polynomial: Polynomial) -> Polynomial:
    """A flag is its own square."""
    return Polynomial(
        (frozenset((atom, 1 if getattr(atom, "is_flag", False) else power) for atom, power in monomial), factor)
        for monomial, factor in polynomial.terms.items()
    )


def is_flag(polynomial: Polynomial) -> bool:
    return with_flags_once(polynomial * polynomial) == polynomial


class StepAlgebra(Algebra):
    """It knows only arithmetic and choices. A subclass says which values are terms."""

    def term(self, view: View, flag: bool = False, steps: range | None = None) -> Polynomial:
        return Polynomial.of(Term(view, flag, steps, len(self.expanded)))

    def given(self, view: View, steps: range | None = None, indicators: Collection[Value] = ()) -> Polynomial:
        """A value of which no more is asked than whether it is a flag."""
        if mask := as_mask(self.graph, view, indicators):
            flag = self.term(mask.flags, True, steps)
            return flag if mask.when else ONE - flag
        return self.term(earliest(self.graph, view), False, steps)

    def _joined(self, real: Polynomial, imaginary: Polynomial) -> Polynomial:
        """Newer releases of JAX scale a complex number by a real one, or add one to it, part by part."""
        for part in imaginary.atoms(_Part)[:1]:
            scale, added = real.divided(_Part("real", part.view))
            if part.name == "imag" and imaginary == scale * part and not scale.atoms(_Part) + added.atoms(_Part):
                return with_flags_once(scale * self.expand(part.view) + added)
        raise Declined("it treats the parts of a complex number differently")

    def computed(self, view: View, node: Node) -> Polynomial:
        types = [one.dtype for one in node.inputs]
        if node.name in _ARITHMETIC or node.name == "div" and self.constant(node.inputs[1]):
            return with_flags_once(super().computed(view, node))
        if node.name in ("real", "imag"):
            return Polynomial.of(_Part(node.name, view.on(node.inputs[0])))
        if node.name == "complex":
            return self._joined(*(self.expand(view.on(one)) for one in node.inputs))
        if node.name not in ("convert_element_type", "select_n", "not", "and", "or", "max"):
            raise Declined(f"it passes through {node.name}")
        first, *others = (self.expand(view.on(one)) for one in node.inputs)
        if node.name == "convert_element_type":
            if is_flag(first) or view.value.dtype == COMPLEX64 and types[0] in (FLOAT32, COMPLEX64):
                return first
        elif node.name == "select_n":
            if types[0] == np.bool_ and len(others) == 2 and is_flag(first):
                return with_flags_once((ONE - first) * others[0] + first * others[1])
        elif all(map(is_flag, (first, *others))):
            if node.name == "not":
                return ONE - first
            return with_flags_once(first * others[0] if node.name == "and" else first + others[0] - first * others[0])
        raise Declined(f"it passes through {node.name}")


def check_is_in_terms(*polynomials: Polynomial) -> None:
    if any(not isinstance(atom, Term) for polynomial in polynomials for atom in polynomial.atoms()):
        raise Declined("it is no linear recurrence")


def evaluate(polynomial: Polynomial, read: Callable[[Term], jax.Array]) -> jax.Array:
    """In float32 or complex64. Flags choose rather than multiply, so that what they leave out may be NaN."""
    terms = terms_of(polynomial)
    if flag := next((term for term in terms if term.is_flag), None):
        on, off = (evaluate(polynomial.substituted({flag: Polynomial.of(number)}), read) for number in (1, 0))
        dtype = jnp.promote_types(on.dtype, off.dtype)
        return jnp.where(cast(read(flag), np.dtype(bool)), cast(on, dtype), cast(off, dtype))
    products = []
    for factor, atoms in polynomial:
        arrays = [read(term) for term in sorted(atoms, key=terms.index)]
        arrays += [jnp.float32(factor)] * (factor != 1 or not arrays)
        products.append(arrays)
    dtype = COMPLEX64 if any(jnp.iscomplexobj(one) for arrays in products for one in arrays) else FLOAT32
    result = total(*(functools.reduce(jnp.multiply, [cast(one, dtype) for one in arrays]) for arrays in products))
    return jnp.float32(0) if result is None else result


def without_ones(graph: Graph, view: View, constant: Callable[[Value], float | None]) -> View:
    """`decay * jnp.ones((steps, width))` is that decay."""
    while (node := graph.makers.get((view := earliest(graph, view)).value)) and node.name == "mul":
        sources = [earliest(graph, view.on(one)) for one in node.inputs]
        makers = [graph.makers.get(one.value) for one in sources]
        reals = [
            maker.inputs[0] if maker and maker.name == "convert_element_type" else one.value
            for one, maker in zip(sources, makers)
        ]
        if len(others := [one for one, real in zip(sources, reals) if constant(real) != 1]) != 1:
            break
        (view,) = others
    return view
