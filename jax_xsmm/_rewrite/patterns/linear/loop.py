"""A carry of a `scan` that is a linear recurrence. Labels are the carry's axes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jax_xsmm._core.arguments import BFLOAT16
from jax_xsmm._core.sharding import on_auto_axes
from jax_xsmm._ops.linear_scan import native
from jax_xsmm._ops.linear_scan.spec import Recurrence
from jax_xsmm._rewrite.algebra.axes import View
from jax_xsmm._rewrite.algebra.polynomial import Polynomial
from jax_xsmm._rewrite.patterns.linear.algebra import ONE, StepAlgebra, Term, check_is_in_terms, evaluate, terms_of
from jax_xsmm._rewrite.program.graph import Value, bodies_of, opened
from jax_xsmm._rewrite.program.loops import IMMOVABLE, Loop, Steps
from jax_xsmm._rewrite.program.offers import Declined


class _CarryAlgebra(StepAlgebra):
    def __init__(self, loop: Loop, carry: Value) -> None:
        super().__init__(loop.body, carry.dtype == BFLOAT16, outer=loop.constants)
        self._loop, self._carry = loop, carry

    def atom_for(self, view: View) -> object | None:
        if view.value is self._carry:
            return self.term(view)
        if self._loop.sources(view.value) & self._loop.bits([self._carry]) or self.constant(view.value) is not None:
            return None
        return self.given(view, indicators=self._loop.indicators)


@dataclasses.dataclass(frozen=True)
class Linear:
    """Its next value is `decay * carry + drive`."""

    loop: Loop
    carry: Value
    decay: Polynomial
    drive: Polynomial

    def results(self) -> dict[Value, list[View]]:
        return {self.carry: [View.whole(self.loop.next[self.carry])]}

    def views(self) -> list[View]:
        return [term.view for one in (self.decay, self.drive) for term in terms_of(one)]


def _multiplies(jaxpr: Any) -> bool:
    return any(one.primitive.name == "mul" or any(map(_multiplies, bodies_of(one))) for one in opened(jaxpr)[0].eqns)


def may_be_linear(equation: Any) -> bool:
    """Whether a `scan` gives any sequence, and multiplies."""
    (body,) = map(opened, bodies_of(equation))
    pairs = zip(equation.outvars, body[0].outvars)
    return any(getattr(a.aval, "ndim", 0) > getattr(b.aval, "ndim", 0) for a, b in pairs) and _multiplies(body[0])


def match_linear(loop: Loop, carry: Value) -> Linear:
    if carry.dtype not in native.TYPES or loop.history[carry] & IMMOVABLE or 0 in carry.shape:
        raise Declined("it is no linear recurrence")
    state = Term(View.whole(carry))
    decay, drive = _CarryAlgebra(loop, carry).expand(View.whole(loop.next[carry])).divided(state)
    check_is_in_terms(decay, drive)
    linear = Linear(loop, carry, decay, drive)
    if any(view.value is carry for view in linear.views()) or not decay or decay == ONE:
        raise Declined("it is no linear recurrence, or only a sum")
    return linear


def run_linear(linear: Linear, steps: Steps) -> None:
    """Adds the carry to what is known of the loop."""
    loop, carry = linear.loop, linear.carry
    values, order = list(dict.fromkeys(view.value for view in linear.views())), range(len(carry.shape))

    def function(given: tuple[list[jax.Array], jax.Array]) -> jax.Array:
        arrays, initial = given

        def read(term: Term) -> jax.Array:
            array = term.view.read(arrays[values.index(term.view.value)], order)
            return array if loop.sources(term.view.value) else array[None]

        a, b = (jax.lax.broadcast_to_rank(evaluate(one, read), 1 + len(order)) for one in (linear.decay, linear.drive))
        b = jnp.broadcast_to(b, (steps.length, *carry.shape))
        return native.evaluate(Recurrence(a, b, initial[None], 0, loop.reverse, carry.dtype, clears=True))

    given = steps.compute(values), steps.initial[carry]
    h = View.whole(carry).written(on_auto_axes(function, given, jax.P(None, *carry.aval.sharding.spec)), order)
    steps.give([loop.next[carry]], [h])
    steps.solve(carry, steps.last(h))
