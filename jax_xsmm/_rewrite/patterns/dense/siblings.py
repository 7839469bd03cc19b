"""Layers that read one input, such as `x @ query_kernel` and `x @ key_kernel`."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from jax_xsmm._ops.dense import shared
from jax_xsmm._rewrite.patterns.dense.layer import Layer, choose_kernel, types_of
from jax_xsmm._rewrite.program.graph import Graph, Node, Value
from jax_xsmm._rewrite.program.offers import Declined, Replacement, Site

_MOST_LAYERS, _MOST_NODES = 4, 100  # That share an input, and from one's product to the next's.


def siblings(site: Site, first: Layer) -> list[Layer]:
    """The layers that come right after this one, and read its input as it does."""

    def depth_of(layer: Layer) -> list[list[int]]:
        return [[min(part.label, 0) for part in run] for run in layer.x.runs]

    graph, layers = site.graph, [first]
    while len(layers) < _MOST_LAYERS and not first.members:
        start = graph.positions[layers[-1].node] + 1
        node = next((one for one in graph.nodes[start : start + _MOST_NODES] if one.primitive == "dot_general"), None)
        if node is None or node.oddity or first.x.value not in node.inputs or node not in graph.live:
            break
        try:
            if types_of(node, site) != types_of(first.node, site):
                break
        except Declined:
            break
        # Of two layers that are multiplied or added, only one takes the other.
        layer = choose_kernel(
            dataclasses.replace(site, covered=site.covered | {one.following.result.value for one in layers}), node
        )
        if layer.x.value is not first.x.value or depth_of(layer) != depth_of(first) or layer.members:
            break
        layers.append(layer)
    return layers


def _gate_among(layer: Layer, layers: Sequence[Layer]) -> int | None:
    """The one whose result is this one's gate, element for element."""
    gate = next((step.view for step in layer.following.steps if step.kind == "gate"), None)
    shape = layer.node.outputs[0].shape, layer.order
    feeders = (
        i
        for i, one in enumerate(layers)
        if one.following.result == gate and (one.node.outputs[0].shape, one.order) == shape
    )
    return next(feeders, None)


def _cannot_be_early(graph: Graph, values: Sequence[Value], first: Node) -> bool:
    """Whether the values wait for a product or an effect, from `first` on."""
    pending, seen = list(values), set[Node]()
    while pending:
        if (
            (node := graph.makers.get(pending.pop()))
            and node not in seen
            and graph.positions[node] >= graph.positions[first]
        ):
            if node.primitive == "dot_general" or node.has_effects:
                return True
            seen.add(node)
            pending += node.inputs
    return False


def together(site: Site, layers: Sequence[Layer], compute: np.dtype, narrowed: bool) -> Replacement | None:
    """None if some need what others compute, in another way than as a gate."""
    first, layers = layers[0], sorted(layers, key=lambda layer: layer.following.has("gate"))
    gates = [_gate_among(layer, layers[:index]) for index, layer in enumerate(layers)]
    layers = [
        layer
        if gate is None
        else layer._replace(following=dataclasses.replace(layer.following, steps=layer.following.steps[:-1]))
        for layer, gate in zip(layers, gates)
    ]
    inputs = [value for layer in layers for value in layer.inputs]
    if _cannot_be_early(site.graph, inputs, first.node):
        return None

    def function(x: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        x, others = first.read_x(x), iter(arrays)
        own = [layer.with_arrays(compute, x, *layer.read_others(others)) for layer in layers]
        results = shared.evaluate(own, gates, optional=not narrowed)
        return [layer.following.result.written(y, layer.order) for layer, y in zip(layers, results)]

    found = Replacement(
        [first.x.value, *inputs], [layer.following.result.value for layer in layers], function
    ).on_any_mesh()
    key = first.spelling, *(layer.spelling for layer in layers), *gates, compute, narrowed
    return found._replace(function=site.rewriter.shared(key, found.function))
