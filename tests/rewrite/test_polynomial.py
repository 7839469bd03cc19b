"""Polynomials in letters."""

import math
import random

import pytest

from jax_xsmm._rewrite.algebra.polynomial import Polynomial
from jax_xsmm._rewrite.program.offers import Declined

A, B, C = map(Polynomial.of, "abc")


def value(polynomial, point):
    return sum(factor * math.prod(map(point.get, atoms)) for factor, atoms in polynomial)


@pytest.mark.parametrize("seed", range(20))
def test_arithmetic_agrees_with_that_of_numbers(seed):
    rng = random.Random(seed)
    point = {atom: rng.randint(-5, 5) for atom in "abc"}
    pairs = [*((Polynomial.of(atom), number) for atom, number in point.items()), (Polynomial.of(3), 3)]
    for _ in range(6):
        (p, x), (q, y) = rng.choice(pairs), rng.choice(pairs[:6])
        pairs.append(rng.choice([(p + q, x + y), (p - q, x - y), (p * q, x * y), (q**2, y**2)]))
    assert [value(polynomial, point) for polynomial, _ in pairs] == [number for _, number in pairs]


def test_spellings_are_equal():
    assert C + A * (B - C) == (Polynomial.of(1) - A) * C + A * B != C + A * B
    assert len({(A + B) ** 2, A * A + B * A * 2 + B**2}) == 1
    assert not A - A


def test_its_parts():
    polynomial = A * A * B * 2 + A + C * 3 + 5
    assert polynomial.divided("a") == (A * B * 2 + 1, C * 3 + 5)
    assert polynomial.where("ac".__contains__) == A + C * 3 + 5
    assert polynomial.filtered(lambda atoms: len(atoms) == 1) == A + C * 3
    assert polynomial.substituted({"a": C, "c": A - 1}) == C * C * B * 2 + C + A * 3 + 2
    assert (polynomial.constant, sorted(polynomial.atoms())) == (5, ["a", "b", "c"])
    assert [one.atom for one in (A, A * 2, A * A, A + 1, A * B)] == ["a", None, None, None, None]


def test_only_rounding_is_close():
    assert (A * (1 / 3)).is_close(A * 0.33333334) and not (A * (1 / 3)).is_close(A * 0.3333)
    assert (A * (1 / 3)).is_close(A * 0.333984375, coarse=True)
    assert not A.is_close(A * 0.99609375, coarse=True)  # A decay, since bfloat16 holds 1.
    assert not A.is_close(A + 1e-30)


def test_a_long_one_is_declined():
    with pytest.raises(Declined, match="too long"):
        (A + B + C + 1) ** 9
