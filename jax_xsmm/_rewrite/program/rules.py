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
from jax_xsmm._rewrite.program.graph import Graph, bodies_of, opened

# Element-wise functions, whose custom derivatives are therefore known.
_FUNCTIONS = *activations.NAMES[1:], "relu6", "softplus"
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


@functools.cache
def _known() -> list[tuple[str, list[Any], list[Any]]]:
    """The name of each, and the outlines of its value and of its rules."""
    point = jax.ShapeDtypeStruct((2,), np.float32)
    graphs = [Graph.of(jax.make_jaxpr(getattr(jax.nn, str(name)))(point)) for name in _FUNCTIONS]
    calls = [node.equation for graph in graphs for node in graph.nodes if node.primitive == "custom_jvp_call"]
    return [
        (opened(one.params["call_jaxpr"])[0].debug_info.func_name, _inside(one, 0), _inside(one, _ORDERS))
        for one in calls
    ]


def known_function(equation: Any) -> str | None:
    """Its name in JAX."""
    if equation.primitive.name != "custom_jvp_call" or equation.params["num_consts"]:
        return None
    value = _inside(equation, 0)
    for name, own_value, own_rules in _known():
        try:
            if value == own_value and _inside(equation, _ORDERS) == own_rules:
                return name
        except Exception:  # A user's rule may raise. Unless it is differentiated, that is no error.
            return None
    return None
