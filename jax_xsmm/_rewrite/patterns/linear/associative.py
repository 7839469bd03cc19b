"""The pattern for a linear recurrence in an `associative_scan`."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_xsmm._core.arguments import FLOAT32
from jax_xsmm._ops.linear_scan import native
from jax_xsmm._ops.linear_scan.spec import Recurrence
from jax_xsmm._rewrite.algebra.axes import Part, View, latest
from jax_xsmm._rewrite.algebra.constants import constant
from jax_xsmm._rewrite.algebra.polynomial import Polynomial
from jax_xsmm._rewrite.patterns.complex import twins
from jax_xsmm._rewrite.patterns.linear import selective
from jax_xsmm._rewrite.patterns.linear.algebra import Term, evaluate, terms_of, without_ones
from jax_xsmm._rewrite.patterns.linear.tree import Level, level_of
from jax_xsmm._rewrite.program.graph import Graph, Node, size_of
from jax_xsmm._rewrite.program.offers import Declined, Replacement, Site


def _interleaved(graph: Graph, pad: Node) -> tuple[View, int]:
    """The sum that the odd steps are spread out for, and its axis of time."""
    odd = [axis for axis, (low, _, gap) in enumerate(pad.params["padding_config"]) if (low, gap) == (1, 1)]
    view = latest(graph, View.whole(pad.outputs[0]))
    total = graph.only_reader(view.value)
    if len(odd) != 1 or total is None or total.name != "add" or not 0 < size_of(total.outputs[0].shape) < math.inf:
        raise Declined("it interleaves nothing")
    if not (axes := view.axes(odd)) or any(map(_spreads, graph.readers[total.outputs[0]])):
        raise Declined("it is an inner level")
    return View.whole(total.outputs[0]), axes[0]


def _spreads(node: Node) -> bool:
    return node.name == "pad" and any(gap for _, _, gap in node.params["padding_config"])


def _reverses_time(view: View, node: Node | None, time: int) -> bool:
    if node is None or node.name != "rev" or len(node.params["dimensions"]) != 1:
        return False
    (axis,) = node.params["dimensions"]
    return view.runs[axis] == (Part(time, view.value.shape[axis], view.value.shape[axis]),)


def _in_own_direction(graph: Graph, level: Level, result: View, time: int) -> tuple[Level, View, bool]:
    """With `reverse=True`, JAX reverses the arrays before and after."""
    terms, after = [*terms_of(level.decay), *terms_of(level.drive)], graph.only_reader(result.value)
    views = {term: term.view for term in terms}
    makers = {term: graph.makers.get(view.value) for term, view in views.items() if time in view.labels}
    reverse = _reverses_time(result, after, time)
    reverse = reverse and all(_reverses_time(term.view, node, time) for term, node in makers.items())
    if reverse and after:
        views |= {term: term.view.on(node.inputs[0]) for term, node in makers.items() if node}
        result = result.on(after.outputs[0])
    plain = {term: without_ones(graph, view, lambda value: constant(graph, value)) for term, view in views.items()}
    new = {term: Polynomial.of(dataclasses.replace(term, view=view)) for term, view in plain.items()}
    return Level(*(one.substituted(new) for one in level)), result, reverse


def _as_linear_scan(site: Site, level: Level, result: View, time: int, reverse: bool) -> Replacement:
    order, (drive,) = result.labels, terms_of(level.drive)
    shape, axis = [part.size for part in result.parts], order.index(time)
    is_complex = result.value.dtype == native.COMPLEX64
    source = twins.with_twin(site, drive.view) if is_complex else drive.view
    values = list(dict.fromkeys(term.view.value for term in terms_of(level.decay)))
    twin = twins.offer_twin(site, result.value) if is_complex else None

    def function(driving: jax.Array, *arrays: jax.Array) -> Sequence[jax.Array]:
        def read(term: Term) -> jax.Array:
            return term.view.read(arrays[values.index(term.view.value)], order)

        a = jax.lax.broadcast_to_rank(evaluate(level.decay, read), len(order))
        if a.shape[axis] != 1:  # The tree never reads the first decay, which may be anything.
            a = jnp.where(jax.lax.broadcasted_iota(int, a.shape, axis) == (shape[axis] - 1) * reverse, 0, a)
        if twin is None:
            b = jnp.broadcast_to(source.read(driving, order), shape)
            return [
                result.written(native.evaluate(Recurrence(a, b, None, axis, reverse, result.value.dtype, True)), order)
            ]
        a = jnp.stack([a.real, a.imag], -1)
        b = jnp.broadcast_to(twins.read_pairs(source, driving, [*order, twins.PAIR]), (*shape, 2))
        h = native.of_reals(Recurrence(a, b, None, axis, reverse, FLOAT32, True), has_pairs=True)
        return twins.written(result, twin, h, [*order, twins.PAIR])

    return Replacement([source.value, *values], [result.value, *([twin] if twin else [])], function).on_any_mesh()


def find_associative_scan(node: Node, site: Site) -> Replacement:
    """`lax.associative_scan(lambda i, j: (i[0] * j[0], j[0] * i[1] + j[1]), (a, b))[1]`, from its last `pad`"""
    graph = site.graph
    result, time = _interleaved(graph, node)
    level = level_of(graph, result, time, result.value.shape[time])
    if result.value.dtype not in native.TYPES:
        raise Declined(f"the kernels have no {result.value.dtype}", missed="linear_scan")
    if not level.decay.atoms():
        raise Declined("it is a sum, which a tree rounds less")
    level, result, reverse = _in_own_direction(graph, level, result, time)
    return selective.in_graph(site, level.decay, level.drive, result, time, reverse) or _as_linear_scan(
        site, level, result, time, reverse
    )
