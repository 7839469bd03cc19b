"""One convolution: the image that it reads, its geometry, its epilogue, and how the operation gets their arrays."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_xsmm._core.arguments import FLOAT32
from jax_xsmm._ops.conv import spec
from jax_xsmm._ops.windows.geometry import MOST_AXES, Axis, Geometry
from jax_xsmm._rewrite.algebra.axes import Part, View, earliest
from jax_xsmm._rewrite.algebra.constants import constant
from jax_xsmm._rewrite.patterns import packing
from jax_xsmm._rewrite.patterns.epilogue import Following, what_follows
from jax_xsmm._rewrite.patterns.precision import compute_type
from jax_xsmm._rewrite.program.graph import Graph, Node, Value, size_of
from jax_xsmm._rewrite.program.offers import Declined, Site

_MOST_DIRECT_PIXELS = 128  # For which Winograd's algorithm, which has no use for panels, never pays.


class Layer(NamedTuple):
    """The labels of `x` are the axes of the node's left operand, and those of what follows are its result's."""

    node: Node
    x: View
    filter: spec.Filter
    compute: np.dtype
    following: Following
    x_scale: View | None = None
    panels: Value | None = None

    @property
    def x_order(self) -> list[int]:
        batch, channel, *space = self.node.params["dimension_numbers"].lhs_spec
        return [batch, *space, channel]

    @property
    def y_order(self) -> list[int]:
        batch, channel, *space = self.node.params["dimension_numbers"].out_spec
        return [batch, *space, channel]

    @property
    def kernel_order(self) -> list[int]:
        outputs, inputs, *window = self.node.params["dimension_numbers"].rhs_spec
        return [*window, inputs, outputs]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self.filter.shapes(self.node.inputs[0].shape[self.x_order[0]])

    @property
    def inputs(self) -> list[Value]:
        """All but `x`."""
        optional = self.panels, self.x_scale.value if self.x_scale else None
        return [self.node.inputs[1], *self.following.inputs, *filter(None, optional)]

    def read_x(self, array: jax.Array) -> jax.Array:
        return jnp.broadcast_to(self.x.read(array, self.x_order), self.shapes["x"])

    def with_arrays(self, arrays: Iterator[jax.Array]) -> spec.Layer:
        """It takes its inputs' arrays."""
        kernel, own = View.whole(self.node.inputs[1]).read(next(arrays), self.kernel_order), self.following.inputs
        epilogue = self.following.epilogue(
            [next(arrays) for _ in own], self.node.outputs[0].shape, self.y_order[-1:], self.y_order
        )
        panels, x_scale, (batch, *_, inputs) = next(arrays) if self.panels else None, None, self.shapes["x"]
        if self.x_scale:
            x_scale = jnp.broadcast_to(
                self.x_scale.read(next(arrays), [self.x_order[0], self.x_order[-1]]), (batch, inputs)
            )
        return spec.Layer(
            kernel, epilogue, self.filter, self.compute, self.following.result.value.dtype, panels, x_scale
        )

    def scaling(self, graph: Graph) -> "Layer":
        """With the factor for each image and channel that its `x` was just multiplied by, as in squeeze-and-excite."""
        product = earliest(graph, self.x)
        node, alone = graph.makers.get(product.value), {self.x_order[0], self.x_order[-1]}
        if not node or node.name != "mul" or not graph.only_reader(product.value) or product.is_slice:
            return self
        if not self.filter.is_pointwise or not self.compute == product.value.dtype == FLOAT32:
            return self
        x, x_scale = sorted(
            (earliest(graph, product.on(one)) for one in node.inputs), key=lambda view: -len(view.labels)
        )
        is_scale = self.x_order[-1] in x_scale.labels and set(x_scale.labels) <= alone and not set(x.labels) <= alone
        return self._replace(x=x, x_scale=x_scale) if is_scale and x.size == self.x.size else self

    def packed(self, site: Site) -> "Layer":
        """With panels, if its kernel is fixed and they pay."""
        if not _may_be_packed(self.node, self.filter, self.compute):
            return self
        return self._replace(
            panels=packing.panels_for(site, View.whole(self.node.inputs[1]), self.kernel_order, self.compute)
        )


def geometry_of(node: Node) -> Geometry:
    (left, right), params = node.inputs, node.params
    (_, channel, *space), (_, _, *window), _ = params["dimension_numbers"]
    steps = zip(params["window_strides"], params["rhs_dilation"], params["lhs_dilation"])
    geometry = Geometry(
        Axis(left.shape[size], right.shape[taps], stride, dilation, input_dilation, *padding)
        for size, taps, (stride, dilation, input_dilation), padding in zip(space, window, steps, params["padding"])
    )
    if not 1 <= len(geometry) <= MOST_AXES:
        raise Declined(f"it has {len(geometry)} spatial axes")
    if reason := geometry.reason_to_fall_back:
        raise Declined(reason)
    if any(0 in value.shape for value in node.inputs + node.outputs):
        raise Declined("it is empty")
    if any(right.aval.sharding.spec) and channel != 0:
        raise Declined("XLA divides it among the devices")
    return geometry


def _unpadded(graph: Graph, x: View, space: Sequence[int], geometry: Geometry) -> tuple[View, Geometry]:
    """The image before zeros were put round it, and the geometry that reads those as its padding."""
    padded = earliest(graph, x)
    node = graph.makers.get(padded.value)
    if not node or node.name != "pad" or constant(graph, node.inputs[1]) != 0 or 0 in node.inputs[0].shape:
        return x, geometry
    axes, runs = dict(zip(space, geometry)), list(padded.runs)
    for index, (low, high, interior) in enumerate(node.params["padding_config"]):
        if (low, high, interior) == (0, 0, 0):
            continue
        label = runs[index][0].label if len(runs[index]) == 1 else -1
        if label not in axes or interior or not all(size_of([one]) < math.inf and one >= 0 for one in (low, high)):
            return x, geometry
        axis, size = axes[label], node.inputs[0].shape[index]
        if axis.input_dilation > 1 or not axis.size == runs[index][0].size == padded.value.shape[index]:
            return x, geometry
        axes[label] = axis._replace(size=size, low=axis.low + int(low), high=axis.high + int(high))
        runs[index] = (Part(label, size, size),)
    wider = Geometry(axes.values())
    return (x, geometry) if wider.reason_to_fall_back else (padded.on(node.inputs[0], runs), wider)


def _filter_of(node: Node, geometry: Geometry) -> spec.Filter:
    (x, kernel), params, (left, right, _) = node.inputs, node.params, node.params["dimension_numbers"]
    exact = spec.is_exact(params["precision"])
    return spec.Filter(geometry, params["feature_group_count"], x.shape[left[1]], kernel.shape[right[0]], exact)


def _may_be_packed(node: Node, filter: spec.Filter, compute: np.dtype) -> bool:
    if filter.groups > 1 or filter.geometry.volume("input_dilation") > 1 or filter.inputs * compute.itemsize % 4:
        return False
    pixels = size_of(node.outputs[0].shape) / filter.outputs
    if filter.may_use_winograd and compute == FLOAT32 and pixels > _MOST_DIRECT_PIXELS:
        return False
    return packing.pays(pixels, filter.geometry.volume("window") * filter.inputs, filter.outputs)


def has_kernel_among(graph: Graph, node: Node, values: Collection[Value]) -> bool:
    """Whether it is a convolution that would gain if one of these were packed for it."""
    if node.name != "conv_general_dilated" or node.params["batch_group_count"] > 1:
        return False
    try:
        filter, dtype = _filter_of(node, geometry_of(node)), node.inputs[1].dtype
    except Declined:
        return False
    is_fixed = packing.source_of(graph, View.whole(node.inputs[1]), dtype).value in values
    return is_fixed and _may_be_packed(node, filter, dtype)


def layer_of(node: Node, site: Site) -> Layer:
    geometry, compute = geometry_of(node), compute_type(node, site.rewriter)
    (_, channel, *space), _, (_, features, *_) = node.params["dimension_numbers"]
    following = what_follows(site, View.whole(node.outputs[0]), [features])
    has_bias = any(step.kind == "bias" and step.view for step in following.steps)
    if (
        node.params["batch_group_count"] > 1
        or channel == 0
        and node.params["feature_group_count"] == 1
        and not has_bias
    ):
        raise Declined("it sums over a batch")
    x, geometry = _unpadded(site.graph, View.whole(node.inputs[0]), space, geometry)
    return Layer(node, x, _filter_of(node, geometry), compute, following)
