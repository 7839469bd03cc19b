"""A depthwise layer with the layers on either side, so that the images between them stay in one core's cache."""

from collections.abc import Sequence

import jax

from jax_xsmm._core.arguments import FLOAT32
from jax_xsmm._core.machine import always_native
from jax_xsmm._ops.conv import chain
from jax_xsmm._rewrite.algebra.axes import RESHAPES, View, earliest, latest
from jax_xsmm._rewrite.patterns.conv.layer import Layer, layer_of
from jax_xsmm._rewrite.program.graph import Graph, Node, size_of
from jax_xsmm._rewrite.program.offers import Declined, Replacement, Site

_LEAST_ELEMENTS = 1 << 15  # Of the largest batch of images between two layers.
_MOST_WEIGHTS = 1 << 15  # Of a layer. They share the cache with the rows.
_LEAST_PLANES = 16
_LONGEST_SIDE = 1 << 20  # That the kernels take.


def _may_join(layer: Layer) -> bool:
    filter, types = layer.filter, {layer.compute, layer.x.value.dtype, layer.following.result.value.dtype}
    if len(filter.geometry) != 2 or filter.geometry.volume("input_dilation") > 1 or layer.following.has("gate"):
        return False
    if types != {FLOAT32} or max(filter.geometry.each("outputs")) > _LONGEST_SIDE:
        return False
    is_small = size_of(layer.shapes["kernel"]) <= _MOST_WEIGHTS or always_native.value
    return filter.is_depthwise or filter.groups == 1 and is_small and not filter.may_use_winograd


def _axes(view: View, order: Sequence[int]) -> list[list[tuple[int, ...]]]:
    """What each axis of the value holds, with each label as its place in this order."""
    return [[(order.index(part.label), *part[1:]) for part in run] for run in view.runs]


def _next_layer(site: Site, layer: Layer) -> Layer | None:
    """The only reader of this one's result, if that is a layer which takes the same axes for the same."""
    graph, result = site.graph, layer.following.result
    node = graph.only_reader(result.value)
    while node and node.name in ("pad", *RESHAPES):
        node = graph.only_reader(node.outputs[0])
    if not node or node.name != "conv_general_dilated" or layer.following.has("residual"):
        return None
    try:
        other = layer_of(node, site)
    except Declined:
        return None
    x = earliest(graph, other.x)
    is_same = x.value is result.value and _axes(x, other.x_order) == _axes(result, layer.y_order)
    return other if is_same and other.shapes["x"] == layer.shapes["y"] and _may_join(other) else None


def _lies_in_planes(view: View, order: Sequence[int]) -> bool:
    batch, *space, channel = order
    in_planes = [label for label in (batch, channel, *space) if label in view.labels]
    return view.labels == in_planes and in_planes[-1:] != [channel]


def _follows_a_convolution(graph: Graph, view: View) -> bool:
    return any(node.primitive == "conv_general_dilated" for node in graph.ancestors([view.value]))


def _precedes_a_convolution(graph: Graph, node: Node) -> bool:
    others = [one for one in graph.nodes[graph.positions[node] + 1 :] if one.primitive == "conv_general_dilated"]
    return node in graph.ancestors(one.inputs[0] for one in others)


def _planes(graph: Graph, first: Layer, last: Layer) -> tuple[bool, bool]:
    """Whether the operation itself should move the channels of `x`, and of `y`.

    Between two convolutions they are not moved at all, as XLA cancels the two transpositions.
    """
    x, y = earliest(graph, first.x), latest(graph, last.following.result)
    least = 2 if always_native.value else _LEAST_PLANES
    moves_x = first.filter.inputs >= least and _lies_in_planes(x, first.x_order)
    moves_y = last.filter.outputs >= least and _lies_in_planes(y, last.y_order) and not last.following.has("residual")
    return moves_x and not _follows_a_convolution(graph, x), moves_y and not _precedes_a_convolution(graph, last.node)


def _layers_from(site: Site, first: Layer) -> list[Layer]:
    """A depthwise layer, after at most one other and before at most a pointwise one."""
    layers = [first]
    if not first.filter.is_depthwise:
        if not (depthwise := _next_layer(site, first)) or not depthwise.filter.is_depthwise:
            raise Declined("no depthwise layer follows it")
        layers.append(depthwise)
    last = _next_layer(site, layers[-1])
    return layers + [last] if last and last.filter.is_pointwise else layers


def find_chain(node: Node, site: Site) -> Replacement:
    """`x + narrow(relu6(depthwise(relu6(widen(x)))))`"""
    if node.outputs[0] in site.covered or not _may_join(first := layer_of(node, site)):
        raise Declined("it begins no chain")
    layers = _layers_from(site, first)
    last, result = layers[-1], layers[-1].following.result
    x_in_planes, y_in_planes = _planes(site.graph, first, last)
    between = [layer.shapes["y"] for layer in layers[: None if y_in_planes else -1]] + [first.shapes["x"]] * x_in_planes
    if max(map(size_of, between), default=0) < (1 if always_native.value else _LEAST_ELEMENTS):
        raise Declined("its images are small")
    inputs = [value for layer in layers for value in layer.inputs]

    batch, *space, channel = last.y_order
    order = [batch, channel, *space] if y_in_planes else last.y_order

    def function(x: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        x, others = first.read_x(x), iter(arrays)
        x = x.transpose(0, 3, 1, 2) if x_in_planes else x
        y = chain.evaluate(x, [layer.with_arrays(others) for layer in layers], x_in_planes, y_in_planes)
        return [result.written(y, order)]

    channels = range(0) if y_in_planes else result.axes([channel])
    return Replacement([first.x.value, *inputs], [result.value], function, channels=channels).on_any_mesh()
