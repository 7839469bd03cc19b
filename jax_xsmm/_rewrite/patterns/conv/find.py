"""The patterns for one convolution, and for its kernel's gradient.

A program with channels first is transposed into and out of each layer. XLA cancels the transpositions that meet.
"""

import jax

from jax_xsmm._ops.conv import native, spec
from jax_xsmm._ops.windows.geometry import Axis, Geometry
from jax_xsmm._rewrite.algebra.axes import View
from jax_xsmm._rewrite.patterns.conv.layer import geometry_of, layer_of
from jax_xsmm._rewrite.patterns.precision import compute_type
from jax_xsmm._rewrite.program.graph import Node
from jax_xsmm._rewrite.program.offers import Declined, Replacement, Site


def find_convolution(node: Node, site: Site) -> Replacement:
    """`jax.nn.relu(lax.conv(jnp.pad(x, ...), kernel, ...) * scale + bias + residual)`"""
    if node.outputs[0] in site.covered:
        raise Declined("it is computed with an earlier layer")
    layer = layer_of(node, site).scaling(site.graph).packed(site)
    result, order = layer.following.result, layer.y_order

    def function(x: jax.Array, *others: jax.Array) -> list[jax.Array]:
        return [result.written(native.evaluate(layer.read_x(x), layer.with_arrays(iter(others))), order)]

    return Replacement(
        [layer.x.value, *layer.inputs], [result.value], function, channels=result.axes(order[-1:])
    ).on_any_mesh()


def find_kernel_gradient(node: Node, site: Site) -> Replacement:
    """What `jax.grad` makes for a kernel. It sums over a layer's batch, and has that layer's outputs as its window."""
    geometry, compute = geometry_of(node), compute_type(node, site.rewriter)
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
