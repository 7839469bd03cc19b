"""Which of JAX's own functions a `custom_jvp` is, if any.

That is judged by its rule as well as by its value: a surrogate gradient makes another function, and a rule may have
callbacks, or mind which element is where.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jax_xsmm._rewrite.graph import bodies_of, opened

# All are element-wise.
_FUNCTIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "logaddexp": lambda x: jnp.logaddexp(x, x),
}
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
def _inside_of(name: str, orders: int) -> list[Any]:
    jaxpr = jax.make_jaxpr(_FUNCTIONS[name])(jax.ShapeDtypeStruct((2,), np.float32)).jaxpr
    while jaxpr.eqns[-1].primitive.name == "jit":
        jaxpr, _ = opened(jaxpr.eqns[-1].params["jaxpr"])
    return _inside(jaxpr.eqns[-1], orders)


def known_function(equation: Any) -> str | None:
    """Its name in `jax.nn` or `jax.numpy`."""
    if equation.primitive.name != "custom_jvp_call" or equation.params["num_consts"]:
        return None
    value = _inside(equation, 0)
    for name in _FUNCTIONS:
        try:
            if value == _inside_of(name, 0) and _inside(equation, _ORDERS) == _inside_of(name, _ORDERS):
                return name
        except Exception:  # A user's rule may raise. Unless it is differentiated, that is no error.
            return None
    return None
