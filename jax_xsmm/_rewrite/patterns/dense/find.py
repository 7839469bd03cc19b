"""The pattern."""

from typing import Any

import jax
import numpy as np

from jax_xsmm._ops.dense import native
from jax_xsmm._rewrite.patterns.dense.layer import Layer, choose_kernel, types_of
from jax_xsmm._rewrite.patterns.dense.siblings import siblings, together
from jax_xsmm._rewrite.program.graph import Node
from jax_xsmm._rewrite.program.offers import Declined, Replacement, Site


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
    layers = siblings(site, choose_kernel(site, node))
    for count in range(len(layers), 1, -1):
        if found := together(site, layers[:count], *types):
            return found
    return _alone(site, layers[0], *types)
