"""Work that need not be done: outputs that nobody reads, and products that `checkpoint` may keep."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from jax.ad_checkpoint import Recompute
from jax.extend.core import JaxprEqn, Var
from jax.interpreters import partial_eval

from jax_xsmm._core.passes import PRIMITIVES, Forward, forward_p


def _drop_unused(used: Sequence[bool], *others: Any) -> tuple[list[bool], JaxprEqn | None]:
    equation = others[-1]  # Newer releases of JAX pass the live inputs before it.
    if not any(used):
        return [False] * len(equation.invars), None
    step = equation.params["step"]
    field = "outputs" if isinstance(step, Forward) else "wanted"
    step = dataclasses.replace(step, **{field: tuple(itertools.compress(getattr(step, field), used))})
    outputs = list(itertools.compress(equation.outvars, used))
    return [True] * len(equation.invars), equation.replace(outvars=outputs, params={"step": step})


def _is_kept(policy: Callable[..., Any], equation: JaxprEqn) -> bool:
    """Whether the policy keeps this pass, or the product that plain JAX would have in its place."""
    step = equation.params["step"]
    avals: list[Any] = [variable.aval for variable in equation.invars]
    answers = [policy(equation.primitive, *avals, **equation.params)]
    if factors := step.operation.factors():
        named, batch = dict(zip(step.inputs, avals)), tuple(range(step.groups))
        left, right = (named.get(name, avals[0]) for name in factors)  # A stored kernel goes by other names.
        dimensions = ((left.ndim - 1,), (right.ndim - 2,)), (batch, batch)
        options = {"precision": None, "preferred_element_type": None, "out_sharding": None}
        answers.append(policy(step.operation.PRODUCT, left, right, dimension_numbers=dimensions, **options))
    return any(answer is not False and answer is not Recompute for answer in answers)


def _split_for_checkpoint(policy: Any, unknown: Sequence[bool], available: Sequence[bool], equation: JaxprEqn) -> Any:
    """The equation as run first, as run again, which outputs are unknown, which are made again, and what to save."""
    every, none = ([flag] * len(equation.outvars) for flag in (True, False))
    needed = [one for one, there in zip(equation.invars, available) if isinstance(one, Var) and not there]
    if any(unknown):
        return None, equation, every, every, needed
    return (equation, None, none, none, []) if _is_kept(policy, equation) else (equation, equation, none, every, needed)


partial_eval.dce_rules.update(dict.fromkeys(PRIMITIVES, _drop_unused))
partial_eval.partial_eval_jaxpr_custom_rules[forward_p] = _split_for_checkpoint
