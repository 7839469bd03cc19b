"""Which of JAX's own functions a `custom_jvp` is, if any.

That is judged by its rule as well as by its value: a surrogate gradient makes another function, and a rule may have
callbacks, or mind which element is where.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jax_xsmm._core import activations
from jax_xsmm._rewrite.program.graph import Graph, bodies_of, is_jaxs_own, opened

# Element-wise functions, whose custom derivatives are therefore known.
_FUNCTIONS = tuple(activations.FUNCTIONS.values())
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


def _inside(equation: Any, orders: int) -> list[Any]:
    outlines = [_outline(body, orders) for body in bodies_of(equation)]
    if equation.primitive.name == "custom_jvp_call" and orders:
        rule, *_ = equation.params["jvp_jaxpr_fun"].call_wrapped(*[False] * len(equation.invars))
        outlines.append(_outline(rule, orders - 1))
    return outlines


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


def _source_of_rule(equation: Any) -> str:
    return equation.params["jvp_jaxpr_fun"].debug_info.func_src_info


@functools.cache
def _sources_of_true_rules() -> set[str]:
    point = jax.ShapeDtypeStruct((2,), np.float32)
    with jax.softmax_custom_jvp(True):
        return {_source_of_rule(call) for own in (jax.nn.softmax, jax.nn.logsumexp) for call in _calls_in(own, point)}


def has_true_derivative(equation: Any) -> bool:
    """Whether its rule is that of JAX's softmax or logsumexp, which only saves work. Its value then says all.

    An outline cannot tell, as `vmap` rearranges the axes inside both.
    """
    return _has_own_rule(equation) and _source_of_rule(equation) in _sources_of_true_rules()


def holds_a_users_rule(equation: Any) -> bool:
    """Whether it has a custom derivative that is not one of JAX's own `custom_jvp`s, itself or anywhere inside."""
    if equation.primitive.name == "custom_jvp_call":
        return not is_jaxs_own(opened(equation.params["call_jaxpr"])[0])
    inside = (inner for body in bodies_of(equation) for inner in opened(body)[0].eqns)
    is_custom = equation.primitive.name.startswith("custom_vjp") or "_prim" in equation.params
    return is_custom or any(map(holds_a_users_rule, inside))
