"""Runs a matched cell as an operation. Sequences here are [time, *batch, features]."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_xsmm._core.arguments import BFLOAT16, FLOAT32, Arrays, cast, only, present, total
from jax_xsmm._core.sharding import on_auto_axes, vary_together
from jax_xsmm._ops.dense.native import dense
from jax_xsmm._ops.recurrent import native, spec
from jax_xsmm._rewrite.algebra.axes import View
from jax_xsmm._rewrite.patterns.cell.match import Match
from jax_xsmm._rewrite.patterns.cell.operands import Operands
from jax_xsmm._rewrite.program.loops import Steps

States = list[jax.Array]


def _member(match: Match, weights: Arrays, data: Arrays, initial: States) -> tuple[States, States]:
    """The states at every step, and the last ones, for one set of weights."""
    cell, algebra = match.cell, match.algebra
    x, kernel = data.get("x"), weights.get("kernel")

    def projected(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return dense(x, kernel, dtype=algebra.compute, out_dtype=FLOAT32)

    if "x_0" in data:
        gates = [projected(data[f"x_{gate}"], weights[f"kernel_{gate}"]) for gate in range(cell.gates)]
        x = total(jnp.concatenate(gates, -1), data.get("added"))
    elif "added" in data:
        x, kernel = total(None if x is None else projected(x, weights["kernel"]), data["added"]), None
    arrays = (
        present(x=x) | only(data, "resets", "mask", "attention", "factors") | only(weights, "bias", "recurrent_bias")
    )
    if "dropout" in data:
        arrays["dropout"] = data["dropout"][0]
    arrays |= {f"initial_{name}": state for name, state in zip(cell.states, initial)}
    if cell.peepholes:
        arrays["peepholes"] = weights["peepholes"].reshape(cell.peepholes, algebra.hidden)
    values = [*match.states, *(view.value for views in match.results().values() for view in views)]
    out_dtype = BFLOAT16 if all(value.dtype == BFLOAT16 for value in values) else FLOAT32
    kernels = kernel, weights["recurrent_kernel"], weights.get("projection")
    results = native.evaluate(
        spec.Layer(*kernels, arrays, cell, algebra.loop.reverse, True, algebra.compute, out_dtype)
    )
    return [results[name] for name in cell.states], [results[f"final_{name}"] for name in cell.states]


def _ensemble(match: Match, operands: Operands, flags: Arrays, initial: States) -> tuple[States, States]:
    """The axes of the batch that the weights vary along are mapped. The others are the layer's rows."""
    batch = match.algebra.batch
    mapped = [batch.index(label) for label in operands.members]
    shared = [0, *(1 + axis for axis in range(len(batch)) if axis not in mapped)]
    members = [operands.sequence[1 + axis] for axis in mapped]
    weights = {name: jax.lax.squeeze(one, shared) for name, one in operands.weights(initial[-1].shape[-1]).items()}
    weights = {name: jnp.broadcast_to(one, (*members, *one.shape[len(members) :])) for name, one in weights.items()}
    own = present(attention=operands.attention(), dropout=operands.dropout(initial[-1].shape[-1]))
    function: Any = functools.partial(_member, match)
    for count, axis in reversed(list(enumerate(mapped))):
        function = jax.vmap(function, (0, 1 + axis - count, axis - count), (1 + axis - count, axis - count))
    return function(weights, operands.data() | own | flags, initial)


def _resets(entering: jax.Array | None, leaving: jax.Array | None, reverse: bool) -> jax.Array | None:
    """The operation's `resets`, which cut between a step and the one at the position before it."""
    own, other = (leaving, entering) if reverse else (entering, leaving)
    shifted = None if other is None else jnp.concatenate([jnp.zeros_like(other[:1]), other[:-1]])
    return own if shifted is None else shifted if own is None else own | shifted


def _zeroed(where: jax.Array, states: States) -> States:
    return [jnp.where(where[..., None], 0, state) for state in states]


def _scaled(factors: jax.Array, states: States) -> States:
    return [cast(state * factors[..., None], state.dtype) for state in states]


def _factors(entering: jax.Array | None, leaving: jax.Array | None, reverse: bool) -> jax.Array | None:
    """The operation's `factors`, which act as a step is entered."""
    if leaving is None:
        return entering
    ones = jnp.ones_like(leaving[:1])
    shifted = jnp.concatenate([leaving[1:], ones] if reverse else [ones, leaving[:-1]])
    return shifted if entering is None else entering * shifted


def _repeated_where(
    skipped: jax.Array, resets: jax.Array | None, initial: jax.Array, outputs: jax.Array, reverse: bool
) -> jax.Array:
    def step(last: jax.Array, slices: Any) -> tuple[jax.Array, jax.Array]:
        skipped, reset, output = slices
        (last,) = [last] if reset is None else _zeroed(reset, [last])
        return (jnp.where(skipped[..., None], last, output),) * 2

    start, *_ = vary_together([cast(initial, outputs.dtype), outputs, skipped, *present(resets=resets).values()])
    return jax.lax.scan(step, start, (skipped, resets, outputs), reverse=reverse)[1]


def _run(match: Match, operands: Operands, initial: States) -> tuple[States, States, States]:
    """The new states at every step, the same as they are carried on, and the last that are."""
    reverse = match.algebra.loop.reverse
    entering, leaving, skipped = map(operands.zeros_of, (match.entering, match.leaving, match.taken))
    before, after = map(operands.factors_of, (match.entering, match.leaving))
    if entering is not None and skipped is not None and not match.resets_skipped:
        entering &= ~skipped
    # No reset of the operation's lies beyond the last position.
    if reverse and entering is not None:
        initial = _zeroed(entering[-1], initial)
    flags = present(resets=_resets(entering, leaving, reverse), mask=None if skipped is None else ~skipped)
    outputs, final = _ensemble(match, operands, flags | present(factors=_factors(before, after, reverse)), initial)
    if not reverse and leaving is not None:
        final = _zeroed(leaving[-1], final)
    if skipped is not None:
        return outputs, [_repeated_where(skipped, entering, *pair, reverse) for pair in zip(initial, outputs)], final
    if after is not None:
        return outputs, _scaled(after, outputs), _scaled(after[0 if reverse else -1], final)
    return outputs, outputs if leaving is None else _zeroed(leaving, outputs), final


def run_cell(match: Match, steps: Steps) -> None:
    """Adds the cell's states to what is known of the loop."""
    values = list(dict.fromkeys(view.value for view in match.views()))
    order, states = [*match.algebra.batch, match.algebra.feature], list(map(View.whole, match.states))

    def function(given: tuple[Sequence[jax.Array], States]) -> Any:
        arrays, initial = given
        operands = Operands(match, steps.length, dict(zip(values, arrays)))
        return _run(match, operands, [view.read(one, order) for view, one in zip(states, initial)])

    specs = [[carry.aval.sharding.spec[axis] for axis in order] for carry in match.states]
    outputs, carried, final = on_auto_axes(
        function,
        (steps.compute(values), [steps.initial[carry] for carry in match.states]),
        (*[[jax.P(None, *spec) for spec in specs]] * 2, [jax.P(*spec) for spec in specs]),
    )
    for state, views, new, passed, last in zip(states, match.results().values(), outputs, carried, final):
        following = View.whole(steps.loop.next[state.value])
        steps.give([following.value], [following.written(passed, order)])
        steps.give([view.value for view in views], [view.written(new, order) for view in views])
        steps.solve(state.value, state.written(last, order))
