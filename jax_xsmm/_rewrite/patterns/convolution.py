"""Convolutions in any order of axes, with the bias and the activation that follow, and their gradients.

A program with channels first is transposed into and out of each layer. XLA cancels the transpositions that meet.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_xsmm._core.arguments import FLOAT32, present
from jax_xsmm._core.sharding import on_auto_axes
from jax_xsmm._ops.conv import native, spec
from jax_xsmm._ops.product.epilogue import Epilogue
from jax_xsmm._ops.product.equations import rounded
from jax_xsmm._ops.windows.geometry import MOST_AXES, Axis, Geometry
from jax_xsmm._rewrite.graph import Node
from jax_xsmm._rewrite.interpreter import Replacement, Site, bind, noting, pattern
from jax_xsmm._rewrite.layout import View, after
from jax_xsmm._rewrite.patterns.activation import activation_after
from jax_xsmm._rewrite.patterns.bias import bias_after
from jax_xsmm._rewrite.patterns.precision import compute_type, is_narrowed
from jax_xsmm._rewrite.polynomial import Unknown


def _left(node: Node, site: Site, reason: str) -> Replacement | str:
    """`dtype` still applies. JAX cannot differentiate a convolution whose sums are wider than its operands."""
    dtype = site.rewriter.dtype
    if dtype is None or not is_narrowed(node, site.rewriter):
        return reason

    def function(*operands: jax.Array) -> Sequence[jax.Array]:
        with noting(reason):
            return bind(node, [rounded(operand.astype(FLOAT32), dtype) for operand in operands])

    return Replacement(node.inputs, node.outputs, function)


def _geometry(node: Node) -> Geometry:
    (left, right), params = node.inputs, node.params
    (_, _, *space), (_, _, *window), _ = params["dimension_numbers"]
    steps = zip(params["window_strides"], params["rhs_dilation"], params["lhs_dilation"])
    return Geometry(
        Axis(left.shape[size], right.shape[taps], stride, dilation, input_dilation, *padding)
        for size, taps, (stride, dilation, input_dilation), padding in zip(space, window, steps, params["padding"])
    )


def _as_layer(node: Node, site: Site, geometry: Geometry, compute: np.dtype) -> Replacement:
    (batch, channel, *space), (outputs, inputs, *window), (rows, features, *pixels) = node.params["dimension_numbers"]
    (x, kernel), result, bias = node.inputs, View.whole(node.outputs[0]), None
    if found := bias_after(site, after(site.graph, result), [features]):
        bias, result = found
    activation, activated = activation_after(site.graph, after(site.graph, result))
    result = activated if activation else result
    groups, exact = node.params["feature_group_count"], spec.is_exact(node.params["precision"])
    filter = spec.Filter(geometry, groups, x.shape[channel], kernel.shape[outputs], exact)

    def function(arrays: Sequence[jax.Array]) -> list[jax.Array]:
        offsets = jnp.broadcast_to(bias.read(arrays[2], [features]), (filter.outputs,)) if bias else None
        weights = jnp.transpose(arrays[1], (*window, inputs, outputs))
        layer = spec.Layer(weights, Epilogue(present(bias=offsets), activation), filter, compute, result.value.dtype)
        y = native.evaluate(jnp.transpose(arrays[0], (batch, *space, channel)), layer)
        return [result.written(y, [rows, *pixels, features])]

    specs, operands = [result.value.aval.sharding.spec], node.inputs + ([bias.value] if bias else [])
    return Replacement(
        operands, [result.value], lambda *arrays: on_auto_axes(function, arrays, specs), channels=result.axes(features)
    )


def _as_kernel_gradient(node: Node, geometry: Geometry, compute: np.dtype) -> Replacement:
    """It sums over a layer's batch, and has that layer's outputs as its window."""
    (channel, batch, *space), (features, rows, *pixels), (inputs, outputs, *window) = node.params["dimension_numbers"]
    (x, dy), result = node.inputs, View.whole(node.outputs[0])

    def of_layer(axis: Axis) -> Axis:
        swapped = axis._replace(window=axis.outputs, stride=axis.dilation, dilation=axis.stride)
        reach = (axis.window - 1) * axis.dilation + (axis.outputs - 1) * axis.stride + 1
        return swapped._replace(high=axis.high + reach - axis.padded)

    groups, exact = node.params["batch_group_count"], spec.is_exact(node.params["precision"])
    filter = spec.Filter(Geometry(map(of_layer, geometry)), groups, x.shape[channel], dy.shape[features], exact)
    product = native.Convolution("kernel", compute, filter, out_dtype=result.value.dtype)

    def function(arrays: Sequence[jax.Array]) -> list[jax.Array]:
        x, dy = jnp.transpose(arrays[0], (batch, *space, channel)), jnp.transpose(arrays[1], (rows, *pixels, features))
        return [result.written(product(x=x, y=dy), [*window, inputs, outputs])]

    specs = [result.value.aval.sharding.spec]
    return Replacement(node.inputs, node.outputs, lambda *arrays: on_auto_axes(function, arrays, specs))


@pattern("conv_general_dilated")
def find_convolution(node: Node, site: Site) -> Replacement | str:
    geometry, params = _geometry(node), node.params
    if not site.rewriter.native:
        return _left(node, site, "it is not on a CPU")
    if not 1 <= len(geometry) <= MOST_AXES:
        return _left(node, site, f"it has {len(geometry)} spatial axes")
    if reason := geometry.reason_to_fall_back:
        return _left(node, site, reason)
    if any(0 in value.shape for value in node.inputs + node.outputs):
        return _left(node, site, "it is empty")
    if any(node.inputs[1].aval.sharding.spec) and params["dimension_numbers"].lhs_spec[1] != 0:
        return _left(node, site, "XLA divides it among the devices")
    try:
        compute = compute_type(node, site.rewriter)
    except Unknown as unknown:
        return str(unknown)
    sums_over_first_axis = params["dimension_numbers"].lhs_spec[1] == 0 and params["feature_group_count"] == 1
    sums = after(site.graph, View.whole(node.outputs[0]))
    has_bias = bias_after(site, sums, [params["dimension_numbers"].out_spec[1]])
    if params["batch_group_count"] > 1 or sums_over_first_axis and not has_bias:
        return _as_kernel_gradient(node, geometry, compute)
    return _as_layer(node, site, geometry, compute)
