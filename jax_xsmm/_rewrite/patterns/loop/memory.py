"""How many steps of a loop there is room to compute at once."""

import math
from typing import Any

from jax_xsmm._rewrite.algebra.axes import RESHAPES
from jax_xsmm._rewrite.patterns.linear.loop import Linear
from jax_xsmm._rewrite.patterns.loop.plan import Plan
from jax_xsmm._rewrite.program.graph import Graph, bodies_of, bytes_of, opened, size_of
from jax_xsmm._rewrite.program.loops import Loop

_SPARE_BYTES = 32 << 20  # For sequences that the loop never held, beside a quarter of those that it did.


def _widest(equation: Any) -> float:
    """The bytes of its results, or of any on the way to them."""
    inside = (inner for body in bodies_of(equation) for inner in opened(body)[0].eqns)
    return max([bytes_of(variable.aval for variable in equation.outvars), *map(_widest, inside)])


def bytes_to_compute(loop: Loop, outside: Graph) -> float:
    """For each step, if this part of the body is computed for all at once."""
    # XLA fuses element-wise work, so it is the ends of products and the sequences between stages that take room.
    stored = {one for node in outside.nodes if node.name == "dot_general" for one in node.inputs + node.outputs}
    stored = {one for one in (*stored, *outside.inputs, *outside.outputs) if loop.sources(one)} - {*loop.xs, *loop.ys}
    passing = [
        _widest(node.equation) for node in outside.nodes if node.name not in RESHAPES and loop.sources(*node.outputs)
    ]
    return bytes_of(stored) + max(passing, default=0)


def steps_in_room(loop: Loop, needed: float) -> float:
    room = _SPARE_BYTES + size_of([loop.length]) * bytes_of({*loop.xs, *loop.ys}) / 4
    return room // needed if 0 < needed < math.inf and room < math.inf else math.inf


def steps_that_fit(plan: Plan) -> float:
    loop, provided = plan.loop, plan.provided
    read = [view.value for _, cell in plan.stages if cell for view in cell.views()]
    read += [*plan.hoisted, *(y for y in loop.ys if loop.is_known(y, plan.solved))]
    read += loop.body.part(plan.inside(), {*provided, *loop.carries}).inputs
    outside = loop.body.part([one for one in read if loop.is_known(one, plan.solved)], {*provided, *loop.carries})
    decays_and_drives = 2 * bytes_of(cell.carry for _, cell in plan.stages if isinstance(cell, Linear))
    gradients = bytes_of(product.result.value for product in plan.fixed_weights)
    return steps_in_room(loop, bytes_to_compute(loop, outside) + decays_and_drives + gradients)
