"""Maxima and sums over windows, and the gradient of a maximum."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jax_xsmm._core.arguments import NATIVE_FLOATS, Shape
from jax_xsmm._core.sharding import on_auto_axes
from jax_xsmm._ops.pool import native
from jax_xsmm._ops.windows.geometry import MOST_AXES, Axis, Geometry
from jax_xsmm._rewrite.algebra import constant
from jax_xsmm._rewrite.graph import Node, Value, size_of
from jax_xsmm._rewrite.interpreter import Replacement, Site, pattern
from jax_xsmm._rewrite.polynomial import Unknown

_LEAST_CHANNELS = 4  # That a sum gains from. The kernels have channels in their lanes.


@dataclasses.dataclass(frozen=True)
class _Images:
    """An array as a batch of images with channels last."""

    batch: Sequence[int]
    space: Sequence[int]
    channels: range
    geometry: Geometry

    def read(self, array: jax.Array) -> jax.Array:
        batch, channels = (math.prod(array.shape[axis] for axis in axes) for axes in (self.batch, self.channels))
        ordered = jnp.transpose(array, (*self.batch, *self.space, *self.channels))
        return ordered.reshape(batch, *(array.shape[axis] for axis in self.space), channels)

    def written(self, images: jax.Array, shape: Shape) -> jax.Array:
        order = [*self.batch, *self.space, *self.channels]
        return images.reshape([shape[axis] for axis in order]).transpose([*map(order.index, range(len(order)))])


def _images(node: Node, site: Site, x: Value) -> _Images:
    params = node.params
    if not site.rewriter.native or x.dtype not in NATIVE_FLOATS:
        raise Unknown(f"the kernels have no such pool of {x.dtype}")
    if {*params.get("base_dilation", ()), *params.get("window_dilation", ())} - {1}:
        raise Unknown("it is dilated")
    columns = zip(x.shape, params["window_dimensions"], params["window_strides"], params["padding"])
    axes = [Axis(size, window, stride, 1, 1, *padding) for size, window, stride, padding in columns]
    slid = [index for index, axis in enumerate(axes) if axis[1:] != (1, 1, 1, 1, 0, 0)]
    if not slid or slid[-1] - slid[0] >= MOST_AXES:
        raise Unknown(f"it does not slide along one to {MOST_AXES} adjacent axes")
    batch, space, channels = range(slid[0]), range(slid[0], slid[-1] + 1), range(slid[-1] + 1, len(axes))
    if not channels:
        batch, channels = batch[:-1], batch[-1:]
    return _Images(batch, space, channels, Geometry(axes[index] for index in space))


def _replacement(
    inputs: Sequence[Value], result: Value, images: _Images, pool: Callable[..., jax.Array]
) -> Replacement:
    def function(arrays: Sequence[jax.Array]) -> list[jax.Array]:
        return [images.written(pool(*map(images.read, arrays)), result.shape)]

    specs = [result.aval.sharding.spec]
    return Replacement(
        inputs, [result], lambda *arrays: on_auto_axes(function, arrays, specs), channels=images.channels
    )


@pattern("reduce_window_max")
def find_max_pool(node: Node, site: Site) -> Replacement | str:
    try:
        images = _images(node, site, node.inputs[0])
    except Unknown as reason:
        return str(reason)
    return _replacement(node.inputs, node.outputs[0], images, lambda x: native.maxima(x, images.geometry))


@pattern("select_and_scatter_add")
def find_max_pool_gradient(node: Node, site: Site) -> Replacement | str:
    if node.params["select_prim"] is not jax.lax.ge_p:
        return "it is the gradient of a minimum"
    try:
        images = _images(node, site, node.inputs[1])
    except Unknown as reason:
        return str(reason)

    def gradient(dy: jax.Array, x: jax.Array) -> jax.Array:
        return jax.vjp(lambda x: native.maxima(x, images.geometry), jax.lax.stop_gradient(x))[1](dy)[0]

    return _replacement(node.inputs, node.outputs[0], images, gradient)


@pattern("reduce_window_sum")
def find_avg_pool(node: Node, site: Site) -> Replacement | str:
    (x,), (result,), factor = node.inputs, node.outputs, 1.0
    try:
        images = _images(node, site, x)
    except Unknown as reason:
        return str(reason)
    if size_of(x.shape[axis] for axis in images.channels) < _LEAST_CHANNELS:
        return f"it has fewer than {_LEAST_CHANNELS} channels"
    reader = site.graph.only_reader(result)
    if reader and reader.name == "div" and reader.inputs[0] is result and reader.outputs[0].shape == result.shape:
        divisor = constant(site.graph, reader.inputs[1])
        if divisor and abs(divisor) >= 1:
            result, factor = reader.outputs[0], 1 / divisor
    return _replacement([x], result, images, lambda x: native.sums(x, images.geometry, factor))
