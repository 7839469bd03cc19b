"""Clips, leaky ReLUs and ELUs with any constants. Spellings differ in their slopes at the kinks, which are kept."""

import dataclasses
import math

from jax_xsmm._core.piecewise import Piecewise
from jax_xsmm._rewrite.algebra.expand import Applied, applied
from jax_xsmm._rewrite.algebra.polynomial import Polynomial

_ZERO = Polynomial()
_AT_A_TIE = 0.5  # The slope of a maximum or a minimum in each of two equal operands.


def piecewise_of(formula: Polynomial, z: Polynomial) -> Piecewise | None:
    """The member of a family that this function of `z` is."""
    found = _clip(formula, z) or _leaky(formula, z) or _exponential_linear(formula, z)
    return found if found and math.isfinite(found.factor) and 1e-30 < abs(found.factor) < 1e30 else None


def _number(polynomial: Polynomial) -> float | None:
    return None if polynomial.atoms() else polynomial.constant


def _ratio(polynomial: Polynomial, unit: Polynomial) -> float | None:
    """The number that an atom is multiplied by, if that is all there is."""
    quotient, rest = polynomial.divided(unit.atom)
    return None if rest else _number(quotient)


def _clip(formula: Polynomial, z: Polynomial) -> Piecewise | None:
    """`jnp.minimum(jax.nn.relu(z), 6)`, or `z * jnp.clip(z + 3, 0, 6) / 6`"""
    gate, rest = formula.divided(z.atom)
    scaled = rest or gate
    functions = scaled.atoms(Applied)
    if gate and rest or len(functions) != 1:
        return None
    clip, factor = _bounded(Polynomial.of(functions[0]), z), _ratio(scaled, Polynomial.of(functions[0]))
    if clip is None or factor is None:
        return None
    has_both_bounds, is_bare = math.isfinite(clip.high - clip.low), not gate and (clip.offset, factor) == (0, 1)
    if is_bare:
        return dataclasses.replace(clip, family="clip" if clip.slope_at_low or clip.slope_at_high else "bounded")
    if not has_both_bounds or gate and clip.low != 0:
        return None
    return dataclasses.replace(clip, family="gated_clip" if gate else "clip", factor=factor)


def _bounded(formula: Polynomial, z: Polynomial) -> Piecewise | None:
    """`z + offset`, within one bound on each side. Keras applies the lower one twice."""
    if (offset := _number(formula - z)) is not None:
        return Piecewise("clip", offset, slope_at_low=1, slope_at_high=1)
    if not isinstance(atom := formula.atom, Applied):
        return None
    if atom.function == "select_n":
        return _bounded_by_choice(atom, z)
    numbers = [number for number in map(_number, atom.arguments) if number is not None]
    varying = [one for one in atom.arguments if one.atoms()]
    low, high, slope = -math.inf, math.inf, 0.0
    match atom.function, numbers:
        case "relu", []:
            low = 0
        case "relu6", []:
            low, high = 0, 6
        case "max", [low]:
            slope = _AT_A_TIE
        case "min", [high]:
            slope = _AT_A_TIE
        case "clamp", [low, high] if atom.arguments[1].atoms():
            pass
        case _:
            return None
    clip = _bounded(varying[0], z) if len(varying) == 1 else None
    if clip and math.isfinite(low):
        slope_at_low = slope * clip.slope_at_low
        clip = dataclasses.replace(clip, low=low, slope_at_low=slope_at_low) if clip.low in (-math.inf, low) else None
    if clip and math.isfinite(high):
        clip = dataclasses.replace(clip, high=high, slope_at_high=slope) if clip.high == math.inf else None
    return clip if clip and clip.low < clip.high else None


def _bounded_by_choice(choice: Applied, z: Polynomial) -> Piecewise | None:
    """`jnp.where(z > 1, 1, z)`, as in `jax.nn.hard_tanh`. Neither NaN nor the bound itself takes the constant."""
    condition, otherwise, *chosen = choice.arguments
    bound, clip = _number(chosen[0]) if len(chosen) == 1 else None, _bounded(otherwise, z)
    if bound is None or clip is None or clip.offset:
        return None
    if condition == applied("gt", z, chosen[0]) and clip.low < bound and clip.high == math.inf:
        return dataclasses.replace(clip, high=bound)
    if condition == applied("lt", z, chosen[0]) and bound < clip.high and clip.low == -math.inf:
        return dataclasses.replace(clip, low=bound)
    return None


def _branches(formula: Polynomial, z: Polynomial) -> tuple[Polynomial, bool] | None:
    """For a choice that is `z` above 0: what it is below, and whether it takes `z` at 0."""
    if not isinstance(atom := formula.atom, Applied) or atom.function != "select_n" or len(atom.arguments) != 3:
        return None
    condition, otherwise, chosen = atom.arguments
    for above, below, has_zero in ("gt", "lt", False), ("ge", "le", True):
        if condition in (applied(above, z, _ZERO), applied(below, _ZERO, z)) and chosen == z:
            return otherwise, has_zero
        if condition in (applied(below, z, _ZERO), applied(above, _ZERO, z)) and otherwise == z:
            return chosen, not has_zero
    return None


def _leaky(formula: Polynomial, z: Polynomial) -> Piecewise | None:
    """`jnp.where(z > 0, z, 0.2 * z)`, `jnp.maximum(z, 0.2 * z)`, or `relu(z) - 0.2 * relu(-z)`"""
    if (branches := _branches(formula, z)) and (slope := _ratio(branches[0], z)):
        return Piecewise("leaky", factor=slope, slope_at_low=1 if branches[1] else slope)
    if isinstance(atom := formula.atom, Applied) and atom.function == "max" and z in atom.arguments:
        slope = _ratio(atom.arguments[0] + atom.arguments[1] - z, z)
        if slope and 0 < slope < 1:
            return Piecewise("leaky", factor=slope, slope_at_low=_AT_A_TIE * (1 + slope))
    slope = _ratio(applied("relu", z) - formula, applied("relu", z * -1))
    return Piecewise("leaky", factor=slope) if slope else None


def _exponential_linear(formula: Polynomial, z: Polynomial) -> Piecewise | None:
    """`jax.nn.elu(z, 0.5)`, which guards its exponential, or `jnp.where(z > 0, z, jnp.exp(z) - 1)`"""
    if (branches := _branches(formula, z)) is None:
        return None
    (below, takes_zero), guarded = branches, applied("select_n", applied("gt", z, _ZERO), z, _ZERO)
    alpha = _ratio(below, applied("expm1", guarded)) or _ratio(below, applied("expm1", z))
    if below == (applied("exp", z) - 1) * -below.constant:
        alpha = -below.constant
    return Piecewise("exponential_linear", factor=alpha) if alpha and (alpha == 1 or not takes_zero) else None
