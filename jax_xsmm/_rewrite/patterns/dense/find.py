"""The pattern."""

from typing import Any

import jax
import numpy as np

from jax_xsmm._core.arguments import FLOAT32
from jax_xsmm._core.machine import always_native
from jax_xsmm._ops.dense import native
from jax_xsmm._rewrite.patterns.dense.layer import Layer, choose_kernel, types_of
from jax_xsmm._rewrite.patterns.dense.siblings import siblings, together
from jax_xsmm._rewrite.program.graph import Node, size_of
from jax_xsmm._rewrite.program.offers import Declined, Replacement, Site

_LEAST_SIDE, _LEAST_LONG_SIDE = 8, 32
_LARGE_SIDE = 256  # With so many rows and columns, the kernels gain on float32 only by what they fuse.


def _check_pays(site: Site, layer: Layer, compute: np.dtype) -> None:
    """XLA takes a thin product for element-wise work, and fuses it with its neighbours."""
    shape = layer.node.outputs[0].shape
    short, long = sorted(size_of(shape[label] for label in own) for own in (layer.rows, layer.columns))
    depth = size_of(part.size for part in layer.x.parts if part.label < 0)
    if layer.members and long == 1:
        raise Declined("it multiplies vectors, which XLA fuses with their neighbours")
    larger = max(layer.x, layer.kernel, key=lambda view: size_of(view.value.shape))
    is_matrix_by_vector = short == 1 and larger.labels[-1:] < [0]  # XLA streams through rows as fast as any kernel.
    is_thin = (
        is_matrix_by_vector or depth < _LEAST_SIDE or long < _LEAST_LONG_SIDE or layer.members and short < _LEAST_SIDE
    )
    if is_thin and compute == FLOAT32 and not (layer.following.has("bias") or layer.following.activation):
        raise Declined("it is too thin to gain, with no bias or activation to fuse")
    if compute == FLOAT32 and short >= _LARGE_SIDE and site.graph.is_differentiated(layer.node):
        raise Declined("it is large, and differentiated already, which leaves nothing to fuse")


def _alone(site: Site, layer: Layer, compute: np.dtype, narrowed: bool) -> Replacement:
    def member(*arrays: Any) -> jax.Array:
        return native.evaluate(layer.with_arrays(compute, *arrays), optional=not narrowed)

    def function(x: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        mapped: Any = member
        for _ in layer.members:
            mapped = jax.vmap(mapped)
        return [layer.following.result.written(mapped(layer.read_x(x), *layer.read_others(iter(arrays))), layer.order)]

    found = Replacement([layer.x.value, *layer.inputs], [layer.following.result.value], function).on_any_mesh()
    return found._replace(function=site.rewriter.shared((layer.spelling, compute, narrowed), found.function))


def find_dense(node: Node, site: Site) -> Replacement:
    """`jax.nn.silu(x @ kernel + bias) * (x @ other_kernel)`"""
    if node.outputs[0] in site.covered:
        raise Declined("it is computed with an earlier layer")
    types = types_of(node, site)
    first = choose_kernel(site, node)
    if not always_native.value:
        _check_pays(site, first, types[0])
    layers = [layer.packed(site, types[0]) for layer in siblings(site, first)]
    for count in range(len(layers), 1, -1):
        if found := together(site, layers[:count], *types):
            return found
    return _alone(site, layers[0], *types)
