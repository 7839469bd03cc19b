"""Maxima and sums over windows, and the gradient of a maximum."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from jax_xsmm._core.arguments import FLOAT32, NATIVE_FLOATS
from jax_xsmm._core.machine import always_native
from jax_xsmm._ops.pool import native
from jax_xsmm._ops.windows.geometry import MOST_AXES, Axis, Geometry
from jax_xsmm._rewrite.algebra.axes import View, latest
from jax_xsmm._rewrite.algebra.constants import constant
from jax_xsmm._rewrite.program.graph import Node, Value, size_of
from jax_xsmm._rewrite.program.offers import Declined, Replacement, Site

_LEAST_CHANNELS = 4  # That a sum gains from. The kernels have channels in their lanes.
_LEAST_GLOBAL_CHANNELS, _LEAST_GLOBAL_ELEMENTS = 16, 1 << 15


class _Pool(NamedTuple):
    """Which of an array's axes are which."""

    batch: range
    space: range
    channels: range
    geometry: Geometry

    def replacement(self, inputs: Sequence[Value], result: Value, pool: Callable[..., jax.Array]) -> Replacement:
        order = self.batch, *self.space, self.channels

        def function(*arrays: jax.Array) -> list[jax.Array]:
            images = (View.whole(value).read(array, order) for value, array in zip(inputs, arrays))
            return [View.whole(result).written(pool(*images), order)]

        return Replacement(inputs, [result], function, channels=self.channels).on_any_mesh()


def _pool_of(node: Node, x: Value) -> _Pool:
    params = node.params
    if x.dtype not in NATIVE_FLOATS:
        raise Declined(f"the kernels have no such pool of {x.dtype}")
    if {*params.get("base_dilation", ()), *params.get("window_dilation", ())} - {1}:
        raise Declined("it is dilated")
    columns = zip(x.shape, params["window_dimensions"], params["window_strides"], params["padding"])
    axes = [Axis(size, window, stride, 1, 1, *padding) for size, window, stride, padding in columns]
    slid = [index for index, axis in enumerate(axes) if axis[1:] != (1, 1, 1, 1, 0, 0)]
    if not slid or slid[-1] - slid[0] >= MOST_AXES:
        raise Declined(f"it does not slide along one to {MOST_AXES} adjacent axes")
    batch, space, channels = range(slid[0]), range(slid[0], slid[-1] + 1), range(slid[-1] + 1, len(axes))
    if not channels:
        batch, channels = batch[:-1], batch[-1:]
    return _Pool(batch, space, channels, Geometry(axes[index] for index in space))


def find_max_pool(node: Node, site: Site) -> Replacement:
    """`lax.reduce_window(x, -jnp.inf, lax.max, ...)`"""
    pool = _pool_of(node, node.inputs[0])
    return pool.replacement(node.inputs, node.outputs[0], lambda x: native.maxima(x, pool.geometry))


def find_max_pool_gradient(node: Node, site: Site) -> Replacement:
    """What `jax.grad` makes of that."""
    if node.params["select_prim"] is not jax.lax.ge_p:
        raise Declined("it is the gradient of a minimum")
    pool = _pool_of(node, node.inputs[1])

    def gradient(dy: jax.Array, x: jax.Array) -> jax.Array:
        return jax.vjp(lambda x: native.maxima(x, pool.geometry), jax.lax.stop_gradient(x))[1](dy)[0]

    return pool.replacement(node.inputs, node.outputs[0], gradient)


def _divided(site: Site, sums: Value) -> tuple[Value, float]:
    """The mean that is made of them and its factor, or else themselves."""
    reader = site.graph.only_reader(sums)
    if reader and reader.name == "div" and reader.inputs[0] is sums and reader.outputs[0].shape == sums.shape:
        divisor = constant(site.graph, reader.inputs[1])
        if divisor and abs(divisor) >= 1:
            return reader.outputs[0], 1 / divisor
    return sums, 1.0


def find_avg_pool(node: Node, site: Site) -> Replacement:
    """`lax.reduce_window(x, 0.0, lax.add, ...) / 4`"""
    (x,), (result, factor) = node.inputs, _divided(site, node.outputs[0])
    pool = _pool_of(node, x)
    if size_of(x.shape[axis] for axis in pool.channels) < _LEAST_CHANNELS:
        raise Declined(f"it has fewer than {_LEAST_CHANNELS} channels")
    return pool.replacement([x], result, lambda x: native.sums(x, pool.geometry, factor))


def find_global_pool(node: Node, site: Site) -> Replacement:
    """`conv(x).mean((1, 2))`. Only a layer's own result: XLA would fuse the sum with whatever else made it."""
    (x,), space = node.inputs, sorted(node.params["axes"])
    channels = site.images.get(x)
    if node.oddity or not channels or x.dtype != FLOAT32 or not space or set(space) & {0, *channels}:
        raise Declined("it sums no convolution's pixels")
    batch = [axis for axis in range(len(x.shape)) if axis not in space and axis not in channels]
    pixels, width = (size_of(x.shape[axis] for axis in axes) for axes in (space, channels))
    if batch and batch[-1] > space[0] or not 1 < pixels <= native.MOST_PLACES or width < _LEAST_GLOBAL_CHANNELS:
        raise Declined("it is no global pool that the kernels gain on")
    if size_of(x.shape) < _LEAST_GLOBAL_ELEMENTS and not always_native.value:
        raise Declined("it is too small to pay for a foreign call")
    whole = View.whole(x)
    sums = whole.on(node.outputs[0], [run for axis, run in enumerate(whole.runs) if axis not in space])
    sums = latest(site.graph, sums)
    (result, factor), geometry = _divided(site, sums.value), Geometry([Axis(int(pixels), int(pixels), 1, 1, 1, 0, 0)])

    def function(images: jax.Array) -> list[jax.Array]:
        means = native.sums(whole.read(images, [batch, space, channels]), geometry, factor)
        return [sums.on(result).written(means[:, 0], [batch, channels])]

    return Replacement([x], [result], function).on_any_mesh()
