"""A `scan`: its cells become recurrent operations, and products that depend on no carry move out of what remains."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from jax_xsmm._core.machine import always_native
from jax_xsmm._rewrite.graph import Node, Value, bodies_of, opened, size_of
from jax_xsmm._rewrite.interpreter import Replacement, Rewriter, Site, pattern
from jax_xsmm._rewrite.layout import RESHAPES
from jax_xsmm._rewrite.loops import BOUND, Loop, Steps
from jax_xsmm._rewrite.patterns.calls import with_new_bodies
from jax_xsmm._rewrite.patterns.cell.call import run_cell
from jax_xsmm._rewrite.patterns.cell.equations import Match, match_cell
from jax_xsmm._rewrite.patterns.dense import sides_of
from jax_xsmm._rewrite.polynomial import Unknown

_FEWEST_STEPS = 4
_MOST_ROWS = 128  # Of a step's product. With more it is efficient as it is, and its operands are better left in cache.
_SPARE_BYTES = 32 << 20  # For sequences that the loop never held, beside a quarter of those that it did.


@dataclasses.dataclass
class _Plan:
    """Stages that are solved for all steps, one after another, and then one loop for the rest."""

    loop: Loop
    stages: list[tuple[Sequence[Value], Match | None]]
    hoisted: list[Value]
    reason: str

    @property
    def solved(self) -> int:
        return self.loop.bits(carry for carries, _ in self.stages for carry in carries)

    @property
    def rest(self) -> list[Value]:
        return [carry for carry in self.loop.carries if not self.loop.bits([carry]) & self.solved]

    @property
    def effects(self) -> list[Node]:
        return [node for node in self.loop.body.nodes if node.has_effects]

    @property
    def provided(self) -> set[Value]:
        """The values that the stages give."""
        cells = {view.value for _, cell in self.stages if cell for views in cell.results().values() for view in views}
        return cells | {self.loop.next[carry] for own, cell in self.stages if _recurs(self.loop, own) for carry in own}

    def inside(self) -> list[Value]:
        """What the remaining loop computes, and what its effects read."""
        ys = [y for y in self.loop.ys if not self.loop.is_known(y, self.solved)]
        return [
            *(self.loop.next[carry] for carry in self.rest),
            *ys,
            *(one for node in self.effects for one in node.inputs),
        ]


def _recurs(loop: Loop, carries: Sequence[Value]) -> bool:
    """If not, the carry only delays another value by a step, as Keras's last output does."""
    return bool(loop.history[carries[0]] & loop.bits(carries))


def _is_needed_in_parts(loop: Loop, cell: Match) -> bool:
    """Whether something else reads the gates, which would then be computed twice."""
    own, results = loop.bits(cell.states), {view.value for views in cell.results().values() for view in views}
    results |= {loop.next[carry] for carry in cell.states}
    inner = loop.body.ancestors(results)
    roots = [*loop.body.outputs, *(one for node in loop.body.nodes if node.has_effects for one in node.inputs)]
    again = inner & loop.body.ancestors(roots, results)
    return any(node.name == "dot_general" and loop.sources(*node.inputs) & own for node in again)


def _is_worth_moving(loop: Loop, node: Node) -> bool:
    """A product of few rows with fixed weights: in the loop, each step would pass over them and over their gradient."""
    if node.name != "dot_general" or all(map(loop.sources, node.inputs)) or not loop.sources(*node.inputs):
        return False
    (side,) = (side for side in sides_of(node) if loop.sources(node.inputs[side.index]))
    return always_native.value or size_of(node.inputs[side.index].shape[axis] for axis in side.free) <= _MOST_ROWS


def _plan(loop: Loop, rewriter: Rewriter) -> _Plan:
    cells, reason = {}, "its carry passes through no product"
    for carries in loop.recurrences():
        try:
            if not _recurs(loop, carries) or not (cell := match_cell(loop, carries, rewriter)):
                continue
            if loop.history[carries[0]] & BOUND:
                raise Unknown("its inputs can only be computed step by step")
            if _is_needed_in_parts(loop, cell):
                raise Unknown("its gates are read outside the cell")
            cells[carries[0]] = cell
        except Unknown as unknown:
            reason = str(unknown)

    plan, upstream = _Plan(loop, [], [], reason), 0
    for first in cells:
        upstream |= loop.history[first]
    for carries in loop.recurrences():
        delays = cells and not _recurs(loop, carries) and loop.is_known(loop.next[carries[0]], plan.solved)
        if upstream & loop.bits(carries) or delays:
            plan.stages.append((carries, cells.get(carries[0])))

    def is_outside(node: Node) -> bool:
        return all(loop.is_known(one, plan.solved) for one in node.outputs)

    # The last of a chain of products takes those before it along, and the bias that follows it.
    nodes = loop.body.ancestors(plan.inside(), plan.provided)
    for node in filter(nodes.__contains__, loop.body.nodes):
        if is_outside(node) and _is_worth_moving(loop, node):
            reader = loop.body.only_reader(node.outputs[0])
            plan.hoisted += (reader if reader and reader.name == "add" and is_outside(reader) else node).outputs
    read = loop.body.part(plan.inside(), {*plan.hoisted, *plan.provided}).inputs
    plan.hoisted = [value for value in plan.hoisted if value in read]
    return plan


def _gains(plan: _Plan) -> bool:
    loop = plan.loop
    outside = loop.body.ancestors(y for y in loop.ys if loop.is_known(y, plan.solved))
    return bool(plan.stages or plan.hoisted) or any(_is_worth_moving(loop, node) for node in outside)


def _bytes(values: Any) -> float:
    return sum(size_of(value.shape) * getattr(value.dtype, "itemsize", 8) for value in values)


def _widest(equation: Any) -> float:
    """The bytes of its results, or of any on the way to them."""
    inside = (inner for body in bodies_of(equation) for inner in opened(body)[0].eqns)
    return max([_bytes(variable.aval for variable in equation.outvars), *map(_widest, inside)])


def _steps_that_fit(plan: _Plan) -> float:
    """How many steps' sequences there is room for."""
    loop, provided = plan.loop, plan.provided
    read = [view.value for _, cell in plan.stages if cell for view in cell.views()]
    read += [*plan.hoisted, *(y for y in loop.ys if loop.is_known(y, plan.solved))]
    read += loop.body.part(plan.inside(), {*provided, *loop.carries}).inputs
    outside = loop.body.part([one for one in read if loop.is_known(one, plan.solved)], {*provided, *loop.carries})
    # XLA fuses element-wise work, so it is the ends of products and the sequences between stages that take room.
    stored = {one for node in outside.nodes if node.name == "dot_general" for one in node.inputs + node.outputs}
    stored = {one for one in (*stored, *outside.inputs, *outside.outputs) if loop.sources(one)} - {*loop.xs, *loop.ys}
    passing = [
        _widest(node.equation) for node in outside.nodes if node.name not in RESHAPES and loop.sources(*node.outputs)
    ]
    needed = _bytes(stored) + max(passing, default=0)
    room = _SPARE_BYTES + size_of([loop.length]) * _bytes({*loop.xs, *loop.ys}) / 4
    return room // needed if 0 < needed < math.inf and room < math.inf else math.inf


def _run(
    plan: _Plan, rewriter: Rewriter, consts: Any, initial: Any, xs: Any, length: int
) -> tuple[list[Any], list[Any]]:
    loop = plan.loop
    steps = Steps(
        loop, rewriter, length, dict(zip(loop.carries, map(jnp.asarray, initial))), dict(zip(loop.consts, consts)), {}
    )
    steps.give(loop.xs, xs)
    for carries, cell in plan.stages:
        following = [loop.next[carry] for carry in carries]
        if cell:
            run_cell(cell, steps)
        elif _recurs(loop, carries):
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
        final, sequences = steps.scan(plan.rest, inside, plan.effects, plan.reason)
        steps.final.update(zip(plan.rest, final))
        ys.update(zip(inside, sequences))
    return [steps.final[carry] for carry in loop.carries], [ys[y] for y in loop.ys]


def _run_in_chunks(plan: _Plan, rewriter: Rewriter, consts: Any, state: Any, xs: Any, most: int) -> tuple[Any, Any]:
    length, reverse = plan.loop.length, plan.loop.reverse
    # A chunk that divides the length needs no copy of the sequences.
    chunk = next((size for size in range(most, most // 4, -1) if length % size == 0), most)
    count, whole = length // chunk, length // chunk * chunk

    def chunks(state: Any) -> Any:
        stacks = [x[:whole].reshape(count, chunk, *x.shape[1:]) for x in xs]
        state, ys = jax.lax.scan(
            lambda state, xs: _run(plan, rewriter, consts, state, xs, chunk), state, stacks, count, reverse
        )
        return state, [jax.lax.collapse(y, 0, 2) for y in ys]

    def remainder(state: Any) -> Any:
        return _run(plan, rewriter, consts, state, [x[whole:] for x in xs], length - whole)

    if whole == length:
        return chunks(list(state))
    parts = {}
    for part in (remainder, chunks) if reverse else (chunks, remainder):
        state, parts[part] = part(list(state))
    return state, [jnp.concatenate(pair) for pair in zip(parts[chunks], parts[remainder])]


def _function(loop: Loop, rewriter: Rewriter, body: Any) -> Callable[..., list[jax.Array]]:
    """From the loop's operands to its final carries and its sequences. Raises `Unknown` if that gains nothing."""
    length = size_of([loop.length])
    if not rewriter.native or length < (1 if always_native.value else _FEWEST_STEPS):
        raise Unknown("it is short, or not on a CPU")
    plan = _plan(loop, rewriter)
    if not _gains(plan):
        raise Unknown(plan.reason)
    if (most := _steps_that_fit(plan)) < min(length, _FEWEST_STEPS):
        raise Unknown("a few of its steps at once would take too much memory")

    def function(rewriter: Rewriter, *arrays: Any) -> list[jax.Array]:
        if most < length:
            state, ys = _run_in_chunks(plan, rewriter, *loop.divide(arrays), int(most))
        else:
            state, ys = _run(plan, rewriter, *loop.divide(arrays), loop.length)
        return [*state, *ys]

    def traced_once(*arrays: Any) -> list[jax.Array]:
        inputs = list(map(jax.typeof, arrays))
        return jaxpr_as_fun(rewriter.kept(body, (*inputs, loop.circumstances), function, inputs))(*arrays)

    return traced_once if rewriter.eager else functools.partial(function, rewriter)


@pattern("scan", is_call=True)
def find_loop(node: Node, site: Site) -> Replacement | None:
    if not site.rewriter.is_relevant(body := node.params["jaxpr"]):
        return None
    try:
        return Replacement(node.inputs, node.outputs, _function(Loop.of_scan(node, site.graph), site.rewriter, body))
    except Unknown as reason:
        return with_new_bodies(node, site, str(reason))


@pattern("Scan3", is_call=True)
def find_loop_over_mutable_arrays(node: Node, site: Site) -> Replacement | None:
    if not site.rewriter.is_relevant(body := node.params["_prim"].params["jaxpr"]):
        return None
    try:
        loop = Loop.of_scan3(node, site.graph)
        function = _function(loop, site.rewriter, body)
    except Unknown as reason:
        return with_new_bodies(node, site, str(reason))

    def in_place(*arrays: Any) -> list[jax.Array]:
        consts, refs, xs = loop.divide(arrays)
        results = function(*consts, *(ref[...] for ref in refs), *xs)
        for ref, final in zip(refs, results):
            ref[...] = final
        return results[len(refs) :]

    return Replacement(loop.operands, node.outputs, in_place)
