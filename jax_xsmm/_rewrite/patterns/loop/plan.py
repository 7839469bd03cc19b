"""Which parts of a loop are solved for all steps at once."""

import contextlib
import dataclasses
from collections.abc import Collection, Sequence

from jax_xsmm._core.machine import always_native
from jax_xsmm._rewrite.algebra.axes import View, depth_labels, factors
from jax_xsmm._rewrite.patterns.cell.match import Match, match_cell
from jax_xsmm._rewrite.patterns.conv.layer import has_kernel_among
from jax_xsmm._rewrite.patterns.linear.loop import Linear, match_linear
from jax_xsmm._rewrite.patterns.loop.fixed_weights import MOST_ROWS, FixedWeights, fixed_weights_among
from jax_xsmm._rewrite.program.graph import Node, Value, bytes_of, size_of
from jax_xsmm._rewrite.program.interpreter import Rewriter
from jax_xsmm._rewrite.program.loops import IMMOVABLE, SCANNED, Loop
from jax_xsmm._rewrite.program.offers import Declined

_FEWEST_LINEAR_STATES = 16  # XLA compiles a narrower loop whole.
_WIDEST_LINEAR_STATE = (
    4  # Times the loop's own sequences. A wider one is better left in cache than stored for all steps.
)


@dataclasses.dataclass
class Plan:
    """Stages that are solved for all steps, one after another, and then one loop for the rest."""

    loop: Loop
    stages: list[tuple[Sequence[Value], Match | Linear | None]]
    hoisted: list[Value]
    reason: str
    fixed_weights: list[FixedWeights] = dataclasses.field(default_factory=list)  # In the remaining loop.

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
        return cells | {self.loop.next[carry] for own, cell in self.stages if recurs(self.loop, own) for carry in own}

    def inside(self) -> list[Value]:
        """What the remaining loop computes, and what its effects read."""
        ys = [y for y in self.loop.ys if not self.loop.is_known(y, self.solved)]
        return [
            *(self.loop.next[carry] for carry in self.rest),
            *ys,
            *(one for node in self.effects for one in node.inputs),
        ]


def recurs(loop: Loop, carries: Sequence[Value]) -> bool:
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
    (result,), pair = node.outputs, factors(node, View.whole(node.outputs[0]), depth_labels(node))
    (weights,) = (view for view in pair if not loop.sources(view.value))
    rows = size_of(size for axis, size in enumerate(result.shape) if axis not in weights.labels)
    return always_native.value or rows <= MOST_ROWS


def _linear_recurrences(loop: Loop, cells: Collection[Value]) -> dict[Value, Linear]:
    """Those that follow from nothing but cells and each other, and whose states are needed at every step."""
    found, solved = {}, loop.bits(cells)
    for carries in loop.recurrences():
        carry, own = carries[0], loop.bits(carries)
        if loop.history[carry] & ~(solved | own | SCANNED) or carry in cells:
            continue
        is_worthwhile = size_of(carry.shape) >= _FEWEST_LINEAR_STATES
        is_worthwhile &= bytes_of([carry]) <= _WIDEST_LINEAR_STATE * bytes_of({*loop.xs, *loop.ys})
        if not recurs(loop, carries):
            solved |= own
        elif len(carries) == 1 and (is_worthwhile or always_native.value):
            with contextlib.suppress(Declined):
                found[carry], solved = match_linear(loop, carry), solved | own
    needed = loop.sources(*(y for y in loop.ys if loop.is_known(y, solved)))
    for carry in loop.carries:
        needed |= loop.history[carry] if carry in cells or needed & loop.bits([carry]) else 0
    return {carry: linear for carry, linear in found.items() if needed & loop.bits([carry])}


def plan_for(loop: Loop, rewriter: Rewriter) -> Plan:
    cells: dict[Value, Match | Linear] = {}
    reason, in_cells = "its carry passes through no product", list[Value]()
    for carries in loop.recurrences():
        try:
            if not recurs(loop, carries) or not (cell := match_cell(loop, carries, rewriter)):
                continue
            if loop.history[carries[0]] & IMMOVABLE:
                raise Declined("its inputs can only be computed step by step")
            if _is_needed_in_parts(loop, cell):
                raise Declined("its gates are read outside the cell")
            cells[carries[0]] = cell
            in_cells += carries
        except Declined as declined:
            reason = str(declined)

    cells |= _linear_recurrences(loop, in_cells)
    plan, upstream = Plan(loop, [], [], reason), 0
    for first in cells:
        upstream |= loop.history[first]
    for carries in loop.recurrences():
        delays = cells and not recurs(loop, carries) and loop.is_known(loop.next[carries[0]], plan.solved)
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
    remaining = [node for node in loop.body.nodes if node in nodes and not is_outside(node)]
    plan.fixed_weights = fixed_weights_among(loop, remaining, rewriter)
    return plan


def gains(plan: Plan) -> bool:
    loop = plan.loop
    outside = loop.body.ancestors(y for y in loop.ys if loop.is_known(y, plan.solved))
    if plan.stages or plan.hoisted or plan.fixed_weights or any(_is_worth_moving(loop, node) for node in outside):
        return True
    return any(has_kernel_among(loop.body, node, loop.consts) for node in loop.body.nodes)
