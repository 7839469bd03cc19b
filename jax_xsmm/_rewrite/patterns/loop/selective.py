"""A `scan` that is a selective state-space layer. Its decay, drive and read-out may be inside it or outside."""

from collections.abc import Sequence
from typing import Any

import jax

from jax_xsmm._core.arguments import FLOAT32
from jax_xsmm._rewrite.algebra.axes import Part, View
from jax_xsmm._rewrite.patterns.linear.loop import match_linear, may_be_linear
from jax_xsmm._rewrite.patterns.linear.selective import Factor, Origins, Readout, match, readout_by, uses_of
from jax_xsmm._rewrite.patterns.loop.memory import bytes_to_compute, steps_in_room
from jax_xsmm._rewrite.patterns.loop.run import run_in_chunks
from jax_xsmm._rewrite.program.graph import Graph, Node, Value, bytes_of, size_of
from jax_xsmm._rewrite.program.loops import IMMOVABLE, Loop, Steps
from jax_xsmm._rewrite.program.offers import Declined, Replacement, Site

_TIME = -1
_COPIES = 4  # Of the size of a step's result, that the operation's operands and results take beside the loop's own.


def _readout(loop: Loop, node: Node, outer: Graph) -> tuple[Readout, Value | None]:
    """With the body's output that holds the states, if they are read out after the loop."""
    state = View.whole(loop.next[loop.carries[0]])
    uses = list(uses_of(loop.body, state))
    uses.remove((state, None))  # As the carry.
    if len(uses) == 1 and uses[0][1] is not None:
        return readout_by(loop.body, *uses[0]), None
    if len(uses) == 1:
        shown, sequence = uses[0][0], node.outputs[1 + loop.ys.index(uses[0][0].value)]
        uses = list(uses_of(outer, View(sequence, ((Part(_TIME, loop.length, loop.length),), *shown.runs))))
        if len(uses) == 1:
            return readout_by(outer, *uses[0]), shown.value
    raise Declined("its states are not read out by one product")


def find_selective_loop(node: Node, site: Site) -> Replacement:
    """`lax.scan(lambda h, s: (h := jnp.exp(s.delta * a) * h + s.x * s.b, h @ s.c), h, steps)`"""
    if site.rewriter.eager or not may_be_linear(node.equation):  # Outside jit it would be compiled at each call.
        raise Declined("it is no linear recurrence, or is outside jit")
    loop = Loop.of_scan(node, site.graph)
    if len(loop.carries) != 1 or node.has_effects or loop.sources(*loop.body.outputs) & IMMOVABLE:
        raise Declined("it does more than one recurrence")
    (carry,) = loop.carries
    if carry.dtype != FLOAT32:
        raise Declined("its state is not float32")
    if not 1 < size_of([loop.length]) < size_of([2**31]) or size_of(carry.shape) == float("inf"):
        raise Declined("it has one step, or a symbolic size")
    linear, (readout, shown) = match_linear(loop, carry), _readout(loop, node, site.graph)
    sizes = {part.label: part.size for part in View.whole(carry).parts}
    c = Factor(readout.c, is_inner=shown is None)
    layer = match(Origins(site.graph, _TIME, loop), linear.decay, linear.drive, c, readout.states, sizes, loop.reverse)

    inner = [factor for factor in layer.factors if factor.is_inner]
    outer = [factor for factor in layer.factors if not factor.is_inner]
    ys = [y for y in loop.ys if y is not shown]
    others = loop.body.part([*ys, *(factor.view.value for factor in inner)], {carry, readout.result.value, *loop.xs})
    if carry in others.inputs or any(loop.sources(factor.view.value) & loop.bits([carry]) for factor in inner):
        raise Declined("its state is read elsewhere too")
    if node in site.graph.ancestors(factor.view.value for factor in outer):
        raise Declined("its read-out depends on its results")
    needed = bytes_to_compute(loop, others) + _COPIES * bytes_of([carry]) / sizes[readout.states]
    most, order = int(min(max(steps_in_room(loop, needed), 1), loop.length)), layer.order

    def function(*arrays: Any) -> Sequence[jax.Array]:
        consts, initial, xs = loop.divide(arrays[: len(loop.operands)])
        read = {one: one.view.read(array, [_TIME, *order]) for one, array in zip(outer, arrays[len(loop.operands) :])}
        timed = [factor for factor in outer if _TIME in factor.view.labels]

        def run(state: Any, sequences: Sequence[jax.Array], length: int) -> tuple[list[Any], list[Any]]:
            steps = Steps(loop, site.rewriter, length, {}, dict(zip(loop.consts, consts)), {})
            steps.give(loop.xs, sequences[: len(xs)])
            own = read | dict(zip(timed, sequences[len(xs) :]))
            for factor, array in zip(inner, steps.compute([factor.view.value for factor in inner])):
                array = factor.view.read(array, order)
                own[factor] = array if loop.sources(factor.view.value) else array[None]
            y, final = layer.run(own.__getitem__, length, View.whole(carry).read(state[0], order))
            if shown is None:
                steps.give([readout.result.value], [readout.result.written(y, order[:-1])])
            return [View.whole(carry).written(final, order)], [*map(steps.sequence, ys), *[y] * (shown is not None)]

        state, results = run_in_chunks(run, initial, [*xs, *map(read.get, timed)], loop.length, most, loop.reverse)
        if shown is not None:
            results[-1] = readout.result.written(results[-1], [_TIME, *order[:-1]])
        return [*state, *results]

    offered = [value for value, y in zip(node.outputs[1:], loop.ys) if y is not shown]
    outputs = [node.outputs[0], *offered, *[readout.result.value] * (shown is not None)]
    if any(value.aval.sharding.mesh.explicit_axes for value in outputs):
        raise Declined("it is on an Explicit mesh")
    return Replacement([*loop.operands, *(factor.view.value for factor in outer)], outputs, function)
