"""Which of JAX's own functions a `custom_jvp` is, if any.

That is judged by its rule as well as by its value: a surrogate gradient makes another function, and a rule may have
callbacks, or mind which element is where.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jax_xsmm._core import activations
from jax_xsmm._core.arguments import NATIVE_FLOATS
from jax_xsmm._rewrite.program.graph import Graph, bodies_of, opened

# Element-wise functions, whose custom derivatives are therefore known.
_FUNCTIONS = *activations.FUNCTIONS.values(), jax.nn.relu6, jax.nn.softplus
_SOFTMAX_TYPES = [(dtype, *where) for dtype in NATIVE_FLOATS for where in ((), (np.dtype(bool),))]
_ORDERS = 2  # Of the rules that are compared. A rule calls its own function, so there is no last one.


def _outline(jaxpr: Any, orders: int) -> list[Any]:
    """What a short element-wise function computes, whatever its shapes."""
    jaxpr, _ = opened(jaxpr)
    numbers = {variable: index for index, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}
    lines: list[Any] = []

    def names(atoms: Sequence[Any]) -> list[Any]:
        return [np.asarray(atom.val).tolist() if isinstance(atom, Literal) else f"{numbers[atom]}" for atom in atoms]

    for equation in jaxpr.eqns:
        keeps_order = equation.params.get("dimensions") is None or equation.primitive.name == "squeeze"
        if equation.primitive.name in ("broadcast_in_dim", "reshape", "squeeze", "copy", "pvary") and keeps_order:
            numbers[equation.outvars[0]] = names(equation.invars)[0]  # Constants are broadcast only where they must be.
            continue
        lines.append((equation.primitive, names(equation.invars), _inside(equation, orders)))
        numbers.update({variable: (len(lines), index) for index, variable in enumerate(equation.outvars)})
    return [*lines, names(jaxpr.outvars)]


def _bodies_and_rule(equation: Any, orders: int) -> list[tuple[Any, int]]:
    """Each with the orders of rules that remain."""
    found = [(body, orders) for body in bodies_of(equation)]
    if equation.primitive.name == "custom_jvp_call" and orders:
        rule, *_ = equation.params["jvp_jaxpr_fun"].call_wrapped(*[False] * len(equation.invars))
        found.append((rule, orders - 1))
    return found


def _inside(equation: Any, orders: int) -> list[Any]:
    return [_outline(*body) for body in _bodies_and_rule(equation, orders)]


def _calls_in(function: Any, *arguments: Any) -> list[Any]:
    nodes = Graph.of(jax.make_jaxpr(function)(*arguments)).nodes
    return [node.equation for node in nodes if node.primitive == "custom_jvp_call"]


@functools.cache
def _known() -> list[tuple[str, list[Any], list[Any]]]:
    """The name of each, and the outlines of its value and of its rules."""
    calls = [call for function in _FUNCTIONS for call in _calls_in(function, jax.ShapeDtypeStruct((2,), np.float32))]
    return [
        (opened(one.params["call_jaxpr"])[0].debug_info.func_name, _inside(one, 0), _inside(one, _ORDERS))
        for one in calls
    ]


def _has_outlines(equation: Any, value: list[Any], rules: list[Any]) -> bool:
    try:
        return _inside(equation, 0) == value and _inside(equation, _ORDERS) == rules
    except Exception:  # A user's rule may raise. Unless it is differentiated, that is no error.
        return False


def _has_own_rule(equation: Any) -> bool:
    return equation.primitive.name == "custom_jvp_call" and not equation.params["num_consts"]


def known_function(equation: Any) -> str | None:
    """Its name in JAX."""
    matches = (name for name, *outlines in _known() if _has_outlines(equation, *outlines))
    return next(matches, None) if _has_own_rule(equation) else None


@functools.cache
def _softmax_outlines(*types: np.dtype) -> tuple[list[Any], list[Any]]:
    with jax.softmax_custom_jvp(True):
        arrays = [jax.ShapeDtypeStruct((2, 2), dtype) for dtype in types]
        (call,) = _calls_in(lambda x, where=None: jax.nn.softmax(x, -1, where), *arrays)
        return _inside(call, 0), _inside(call, _ORDERS)


def _equations(equation: Any, orders: int) -> Iterator[Any]:
    for body, remaining in _bodies_and_rule(equation, orders):
        for inner in opened(body)[0].eqns:
            yield from (inner, *_equations(inner, remaining))


def softmax_axes(equation: Any) -> tuple[int, ...] | None:
    """If it is `jax.nn.softmax`, of an array and perhaps a `where` that broadcasts to it as in NumPy."""
    # Older releases pass the maximum's initial value too.
    operands = [one for one in equation.invars if not (isinstance(one, Literal) and np.array_equal(one.val, -np.inf))]
    types = tuple(variable.aval.dtype for variable in operands)
    if (
        not _has_own_rule(equation)
        or types not in _SOFTMAX_TYPES
        or not _has_outlines(equation, *_softmax_outlines(*types))
    ):
        return None
    # An outline shows no axes and no types.
    scores, inside = equation.invars[0].aval, list(_equations(equation, _ORDERS))
    axes, *others = {tuple(one.params["axes"]) for one in inside if one.primitive.name.startswith("reduce_")}
    kept = tuple(axis for axis in range(scores.ndim) if axis not in axes)

    def is_aligned(one: Any) -> bool:
        source, result = one.invars[0].aval, one.outvars[0].aval
        if one.primitive.name == "convert_element_type":
            return result.dtype in (scores.dtype, np.float32)
        if one.primitive.name not in ("broadcast_in_dim", "reshape", "squeeze") or not source.shape:
            return True
        is_reduced = source.dtype != bool and result.shape == tuple(
            size if axis in kept else 1 for axis, size in enumerate(scores.shape)
        )
        expected = (
            kept if is_reduced and source.ndim < result.ndim else tuple(range(result.ndim - source.ndim, result.ndim))
        )
        return tuple(one.params.get("broadcast_dimensions", ())) == expected

    return axes if not others and all(map(is_aligned, filter(lambda one: one.invars, inside))) else None
