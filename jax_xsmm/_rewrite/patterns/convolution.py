"""Convolutions in any order of axes, with their epilogues, and their gradients.

A program with channels first is transposed into and out of each layer. XLA cancels the transpositions that meet.
"""

import jax

from jax_xsmm._ops.conv import native, spec
from jax_xsmm._ops.windows.geometry import MOST_AXES, Axis, Geometry
from jax_xsmm._rewrite.algebra.axes import View
from jax_xsmm._rewrite.patterns.epilogue import what_follows
from jax_xsmm._rewrite.patterns.precision import compute_type
from jax_xsmm._rewrite.program.graph import Node
from jax_xsmm._rewrite.program.offers import Declined, Replacement, Site


def _checked_geometry(node: Node) -> Geometry:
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


def find_convolution(node: Node, site: Site) -> Replacement:
    """`jax.nn.relu(lax.conv(x, kernel, ...) + bias + residual)`"""
    geometry, compute, params = _checked_geometry(node), compute_type(node, site.rewriter), node.params
    (batch, channel, *space), (outputs, inputs, *window), (rows, features, *pixels) = params["dimension_numbers"]
    (x, kernel), groups = node.inputs, params["feature_group_count"]
    following = what_follows(site, View.whole(node.outputs[0]), [features])
    has_bias = any(step.kind == "bias" and step.view for step in following.steps)
    if params["batch_group_count"] > 1 or channel == 0 and groups == 1 and not has_bias:
        raise Declined("it sums over a batch")
    filter = spec.Filter(geometry, groups, x.shape[channel], kernel.shape[outputs], spec.is_exact(params["precision"]))
    result, order = following.result, [rows, *pixels, features]

    def function(images: jax.Array, weights: jax.Array, *others: jax.Array) -> list[jax.Array]:
        epilogue = following.epilogue(others, node.outputs[0].shape, [features], order)
        weights = View.whole(kernel).read(weights, [*window, inputs, outputs])
        layer = spec.Layer(weights, epilogue, filter, compute, result.value.dtype)
        return [result.written(native.evaluate(View.whole(x).read(images, [batch, *space, channel]), layer), order)]

    operands = node.inputs + following.inputs
    return Replacement(operands, [result.value], function, channels=result.axes([features])).on_any_mesh()


def find_kernel_gradient(node: Node, site: Site) -> Replacement:
    """What `jax.grad` makes for a kernel. It sums over a layer's batch, and has that layer's outputs as its window."""
    geometry, compute = _checked_geometry(node), compute_type(node, site.rewriter)
    (channel, batch, *space), (features, rows, *pixels), (inputs, outputs, *window) = node.params["dimension_numbers"]
    x, dy, result = map(View.whole, node.inputs + node.outputs)

    def of_layer(axis: Axis) -> Axis:
        swapped = axis._replace(window=axis.outputs, stride=axis.dilation, dilation=axis.stride)
        reach = (axis.window - 1) * axis.dilation + (axis.outputs - 1) * axis.stride + 1
        return swapped._replace(high=axis.high + reach - axis.padded)

    if node.params["feature_group_count"] > 1:
        raise Declined("it has groups of features")
    groups, exact = node.params["batch_group_count"], spec.is_exact(node.params["precision"])
    sizes = x.value.shape[channel], dy.value.shape[features]
    filter = spec.Filter(Geometry(map(of_layer, geometry)), groups, *sizes, exact)
    product = native.Convolution("kernel", compute, filter, out_dtype=result.value.dtype)

    def function(images: jax.Array, cotangent: jax.Array) -> list[jax.Array]:
        sums = product(x=x.read(images, [batch, *space, channel]), y=dy.read(cotangent, [rows, *pixels, features]))
        return [result.written(sums, [*window, inputs, outputs])]

    return Replacement(node.inputs, node.outputs, function).on_any_mesh()
