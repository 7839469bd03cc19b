"""Polynomials in any hashable atoms, so that `n + z*(h - n)` and `(1 - z)*n + z*h` are equal."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from jax_xsmm._rewrite.program.offers import Declined

Monomial = frozenset[tuple[Any, int]]  # Atoms with their powers.

_MOST_TERMS = 128
_ROUNDING = 3e-7  # Between a constant and the few float32 products that a program spells it as.
_COARSE_ROUNDING = 2**-7  # The same in bfloat16.


class Polynomial:
    def __init__(self, terms: Iterable[tuple[Monomial, float]] = ()) -> None:
        sums: dict[Monomial, float] = {}
        for monomial, factor in terms:
            sums[monomial] = sums.get(monomial, 0.0) + factor
        self.terms: Mapping[Monomial, float] = {monomial: factor for monomial, factor in sums.items() if factor}
        if len(self.terms) > _MOST_TERMS:
            raise Declined("its formula is too long")
        self._hash = hash(frozenset(self.terms.items()))

    @classmethod
    def of(cls, term: Any) -> "Polynomial":
        """A number or an atom."""
        if isinstance(term, Polynomial):
            return term
        return cls([(frozenset(), term) if isinstance(term, int | float) else (frozenset({(term, 1)}), 1.0)])

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __bool__(self) -> bool:
        return bool(self.terms)

    def __add__(self, other: Any) -> "Polynomial":
        return Polynomial([*self.terms.items(), *Polynomial.of(other).terms.items()])

    def __sub__(self, other: Any) -> "Polynomial":
        return self + Polynomial.of(other) * -1

    def __mul__(self, other: Any) -> "Polynomial":
        right = Polynomial.of(other).terms.items()
        return Polynomial((_times(a, b), p * q) for a, p in self.terms.items() for b, q in right)

    def __pow__(self, exponent: int) -> "Polynomial":
        return math.prod([self] * exponent, start=Polynomial.of(1))

    def is_close(self, other: "Polynomial", coarse: bool = False) -> bool:
        """Equal but for the rounding of constants. bfloat16's is `coarse`, in those that it cannot hold."""

        def agree(own: float, given: float) -> bool:
            is_rounded = coarse and not (math.frexp(own)[0] * 256).is_integer()
            return math.isclose(own, given, rel_tol=_COARSE_ROUNDING if is_rounded else _ROUNDING)

        same_terms = self.terms.keys() == other.terms.keys()
        return same_terms and all(agree(factor, other.terms[monomial]) for monomial, factor in self.terms.items())

    @property
    def constant(self) -> float:
        """The term that has no atom."""
        return self.terms.get(frozenset(), 0.0)

    @property
    def atom(self) -> Any:
        """The atom that this is, if it is just that."""
        atoms = self.atoms()
        return atoms[0] if len(atoms) == 1 and self == Polynomial.of(atoms[0]) else None

    def atoms(self, kind: Any = object) -> list[Any]:
        """In an order that no address or hash decides, as long as each term has at most one of that kind."""
        return list(dict.fromkeys(atom for monomial in self.terms for atom, _ in monomial if isinstance(atom, kind)))

    def divided(self, atom: Any) -> tuple["Polynomial", "Polynomial"]:
        """The quotient and the remainder."""
        having = {monomial: factor for monomial, factor in self.terms.items() if atom in dict(monomial)}
        quotient = Polynomial(
            (_times(monomial, frozenset({(atom, -1)})), factor) for monomial, factor in having.items()
        )
        return quotient, Polynomial(term for term in self.terms.items() if term[0] not in having)

    def where(self, holds: Callable[[Any], bool]) -> "Polynomial":
        """The terms in which that holds for every atom."""
        return Polynomial(term for term in self.terms.items() if all(holds(atom) for atom, _ in term[0]))

    def filtered(self, holds: Callable[[list[Any]], bool]) -> "Polynomial":
        """The terms for whose atoms together that holds."""
        return Polynomial(term for term in self.terms.items() if holds(_atoms(term[0])))

    def substituted(self, values: Mapping[Any, "Polynomial"]) -> "Polynomial":
        """With these in the place of some atoms. It does not look inside atoms."""
        products = (
            math.prod((values.get(atom, atom) for atom in atoms), start=Polynomial.of(factor)) for factor, atoms in self
        )
        return sum(products, Polynomial())

    def __iter__(self) -> Iterator[tuple[float, list[Any]]]:
        """Each term's factor, and its atoms as often as their powers say."""
        for monomial, factor in self.terms.items():
            yield factor, _atoms(monomial)


def _atoms(monomial: Monomial) -> list[Any]:
    return [atom for atom, power in monomial for _ in range(power)]


def _times(left: Monomial, right: Monomial) -> Monomial:
    if not left or not right:
        return left or right
    powers = Counter(dict(left))
    powers.update(dict(right))
    return frozenset((atom, power) for atom, power in powers.items() if power)
