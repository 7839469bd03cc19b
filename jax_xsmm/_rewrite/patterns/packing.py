"""Weights that do not change are packed once: constants while tracing, and those of a loop before it."""

import math
from typing import Any

import jax
import numpy as np
from jax.extend.core import set_current_trace

from jax_xsmm._core.arguments import NATIVE_FLOATS
from jax_xsmm._core.machine import always_native
from jax_xsmm._ops.kernels.layouts import to_panels
from jax_xsmm._rewrite.algebra.axes import Order, View, earliest, is_rounding
from jax_xsmm._rewrite.program.graph import Graph, Value, bytes_of
from jax_xsmm._rewrite.program.offers import Site

_MOST_ROWS = 1024  # More share the packing within each call.
_FEWEST_WEIGHTS, _FEWEST_COLUMNS = 1 << 13, 16
_MOST_BYTES = 256 << 20  # Of the copies that are made for one program, or for one loop.


def pays(rows: float, depth: float, columns: float) -> bool:
    is_worthwhile = rows <= _MOST_ROWS and depth * columns >= _FEWEST_WEIGHTS and columns >= _FEWEST_COLUMNS
    return 0 < depth * columns < math.inf and (is_worthwhile or always_native.value)


def source_of(graph: Graph, kernel: View, compute: np.dtype) -> View:
    """The weights before they were moved, or rounded to the type that they are computed in."""
    kernel = earliest(graph, kernel)
    node = graph.makers.get(kernel.value)
    if node and is_rounding(node) and kernel.value.dtype == compute:
        return earliest(graph, kernel.on(node.inputs[0]))
    return kernel


def panels_for(site: Site, kernel: View, order: Order, compute: np.dtype) -> Value | None:
    """If the kernel is fixed. The last axis of `order` is its columns."""
    source = source_of(site.graph, kernel, compute)
    weights = site.fixed.arrays.get(source.value, source.value.known)
    is_constant = not isinstance(weights, jax.core.Tracer)
    if weights is None or site.rewriter.eager or not (is_constant or site.fixed.trace):
        return None
    if (
        source.value.dtype not in NATIVE_FLOATS
        or source.size != kernel.size
        or not source.value.aval.sharding.mesh.empty
    ):
        return None
    if is_constant and isinstance(weights, jax.Array) and (weights.is_deleted() or len(weights.devices()) > 1):
        return None
    made = site.rewriter.made if is_constant else site.fixed.made
    key = id(weights), source.runs, str(order), compute
    if key not in made:  # Else each step of an unrolled loop would have a copy. Keeping the weights keeps their id.
        if bytes_of(panels for _, panels in made.values()) + source.size * compute.itemsize > _MOST_BYTES:
            return None
        made[key] = weights, _packed(source, weights, order, compute, site.fixed.trace)
    return Value(jax.typeof(made[key][1]), made[key][1])


def _packed(source: View, weights: Any, order: Order, compute: np.dtype, trace: Any) -> Any:
    def in_panels(kernel: Any) -> Any:
        return to_panels(kernel.astype(compute).reshape(-1, kernel.shape[-1]), 1, 4 // compute.itemsize)

    if isinstance(weights, jax.core.Tracer):
        with set_current_trace(trace):
            return in_panels(source.read(jax.lax.stop_gradient(weights), order))
    with jax.ensure_compile_time_eval():  # NumPy does the rest, as JAX would compile it for each shape.
        return in_panels(np.asarray(source.read(weights, order)))
