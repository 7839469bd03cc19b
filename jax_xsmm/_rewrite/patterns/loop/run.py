"""Runs a loop by its plan."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_xsmm._rewrite.patterns.cell.call import run_cell
from jax_xsmm._rewrite.patterns.linear.loop import Linear, run_linear
from jax_xsmm._rewrite.patterns.loop import fixed_weights
from jax_xsmm._rewrite.patterns.loop.plan import Plan, recurs
from jax_xsmm._rewrite.program.graph import size_of
from jax_xsmm._rewrite.program.interpreter import Rewriter
from jax_xsmm._rewrite.program.loops import Steps


def run(plan: Plan, rewriter: Rewriter, consts: Any, initial: Any, xs: Any, length: int) -> tuple[list[Any], list[Any]]:
    loop = plan.loop
    steps = Steps(
        loop, rewriter, length, dict(zip(loop.carries, map(jnp.asarray, initial))), dict(zip(loop.consts, consts)), {}
    )
    steps.give(loop.xs, xs)
    for carries, cell in plan.stages:
        following = [loop.next[carry] for carry in carries]
        if isinstance(cell, Linear):
            run_linear(cell, steps)
        elif cell:
            run_cell(cell, steps)
        elif recurs(loop, carries):
            final, sequences = steps.scan(carries, following, (), plan.reason)
            steps.give(following, sequences)
            for carry, array in zip(carries, final):
                steps.solve(carry, array)
        else:
            steps.solve(carries[0], steps.last(steps.sequence(following[0])))

    steps.give(plan.hoisted, steps.compute(plan.hoisted))
    inside = [y for y in loop.ys if not loop.is_known(y, plan.solved)]
    ys = {y: steps.sequence(y) for y in loop.ys if y not in inside}
    if plan.rest or inside or plan.effects:
        if plan.fixed_weights:
            final, sequences = fixed_weights.scan(steps, plan.fixed_weights, plan.rest, inside, plan.reason)
        else:
            final, sequences = steps.scan(plan.rest, inside, plan.effects, plan.reason)
        steps.final.update(zip(plan.rest, final))
        ys.update(zip(inside, sequences))
    return [steps.final[carry] for carry in loop.carries], [ys[y] for y in loop.ys]


def run_in_chunks(
    run: Callable[[Any, Any, int], tuple[list[Any], list[Any]]],
    state: Any,
    xs: Any,
    length: int,
    most: float,
    reverse: bool,
) -> tuple[Any, Any]:
    """Gives `run` a state, at most so many steps of the sequences, and their number."""
    if most >= size_of([length]):
        return run(state, xs, length)
    # A chunk that divides the length needs no copy of the sequences.
    chunk = next((size for size in range(int(most), int(most) // 4, -1) if length % size == 0), int(most))
    count, whole = length // chunk, length // chunk * chunk

    def chunks(state: Any) -> Any:
        stacks = [x[:whole].reshape(count, chunk, *x.shape[1:]) for x in xs]
        state, ys = jax.lax.scan(lambda state, xs: run(state, xs, chunk), state, stacks, count, reverse)
        return state, [jax.lax.collapse(y, 0, 2) for y in ys]

    def remainder(state: Any) -> Any:
        return run(state, [x[whole:] for x in xs], length - whole)

    if whole == length:
        return chunks(list(state))
    parts = {}
    for part in (remainder, chunks) if reverse else (chunks, remainder):
        state, parts[part] = part(list(state))
    return state, [jnp.concatenate(pair) for pair in zip(parts[chunks], parts[remainder])]
