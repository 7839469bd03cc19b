"""Products in any spelling, with the bias and the activation that follow."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_xsmm._core.arguments import FLOAT32, present
from jax_xsmm._core.machine import always_native
from jax_xsmm._core.sharding import on_auto_axes
from jax_xsmm._ops.dense import native, spec
from jax_xsmm._ops.product.epilogue import Epilogue
from jax_xsmm._rewrite.graph import Node
from jax_xsmm._rewrite.interpreter import Replacement, Site, bind, noting, pattern
from jax_xsmm._rewrite.layout import View, after
from jax_xsmm._rewrite.patterns.activation import activation_after
from jax_xsmm._rewrite.patterns.bias import bias_after
from jax_xsmm._rewrite.patterns.precision import compute_type, is_narrowed
from jax_xsmm._rewrite.polynomial import Unknown


@dataclasses.dataclass(frozen=True)
class Side:
    """The axes of one operand of a `dot_general`, and the result's axes that its free ones become."""

    index: int
    batch: Sequence[int]
    free: Sequence[int]
    depth: Sequence[int]
    labels: range

    def arranged(self, array: jax.Array, *runs: Sequence[int]) -> jax.Array:
        """With the batch axes first, and then each run of axes as one."""
        sizes = [math.prod(array.shape[axis] for axis in run) for run in (*([axis] for axis in self.batch), *runs)]
        return array.transpose(*self.batch, *(axis for run in runs for axis in run)).reshape(sizes)


def sides_of(product: Node) -> list[Side]:
    sides, first = [], len(product.params["dimension_numbers"][1][0])
    for index, (value, depth, batch) in enumerate(zip(product.inputs, *product.params["dimension_numbers"])):
        free = [axis for axis in range(len(value.shape)) if axis not in (*depth, *batch)]
        sides.append(Side(index, batch, free, depth, range(first, first + len(free))))
        first += len(free)
    return sides


def _narrowed_for_xla(node: Node, dtype: Any, reason: str) -> Replacement:
    def function(*operands: jax.Array) -> Sequence[jax.Array]:
        with noting(reason):
            (sums,) = bind(node, [jnp.astype(operand, dtype) for operand in operands], preferred_element_type=FLOAT32)
        return [sums.astype(node.outputs[0].dtype)]

    return Replacement(node.inputs, node.outputs, function)


def _is_sharded(node: Node, sides: Sequence[Side]) -> bool:
    """On an Explicit mesh, along other axes than the left operand's rows."""
    left, right = (value.aval.sharding.spec for value in node.inputs)
    return any(left[axis] for axis in sides[0].depth) or any(right[axis] for axis in (*sides[1].depth, *sides[1].free))


@pattern("dot_general")
def find_dense(node: Node, site: Site) -> Replacement | str:
    graph, rewriter, sides = site.graph, site.rewriter, sides_of(node)
    narrowed = is_narrowed(node, rewriter)
    for is_left, why in (
        (not rewriter.native, "it is not on a CPU"),
        (_is_sharded(node, sides), "XLA divides it among the devices"),
    ):
        if is_left:
            return _narrowed_for_xla(node, rewriter.dtype, why) if narrowed else why
    try:
        compute = compute_type(node, rewriter)
    except Unknown as reason:
        return str(reason)

    result, (rows, kernel), bias = View.whole(node.outputs[0]), sides, None
    for rows, kernel in sides, sides[::-1]:  # noqa: B007 (the loop finds them)
        if found := bias_after(site, after(graph, result), [*range(len(kernel.batch)), *kernel.labels]):
            bias, result = found
            break
    else:
        rows, kernel = sides
    # It ends at a value that is computed, not moved, since other patterns read values where they were computed.
    activation, activated = activation_after(graph, after(graph, result))
    result = activated if activation else result
    if bias is None and activation is None and compute == FLOAT32 and not always_native.value:
        return "a float32 product with nothing to fuse only ties with XLA's"

    batch, shape = range(len(kernel.batch)), node.outputs[0].shape
    order = [*batch, *rows.labels, *kernel.labels]

    def layer(x: jax.Array, weights: jax.Array, offsets: jax.Array | None) -> jax.Array:
        return native.evaluate(
            spec.Layer(x, weights, Epilogue(present(bias=offsets), activation), compute, result.value.dtype),
            optional=not narrowed,
        )

    def function(arrays: Sequence[jax.Array]) -> list[jax.Array]:
        x = rows.arranged(arrays[rows.index], rows.free, rows.depth)
        weights, offsets = kernel.arranged(arrays[kernel.index], kernel.depth, kernel.free), None
        if bias:
            labels = [*batch, *kernel.labels]
            offsets = jnp.broadcast_to(bias.read(arrays[2], labels), [shape[label] for label in labels])
            offsets = offsets.reshape(*weights.shape[:-2], weights.shape[-1])
        mapped: Any = layer
        for _ in batch:
            mapped = jax.vmap(mapped)
        return [result.written(mapped(x, weights, offsets).reshape([shape[label] for label in order]), order)]

    specs = [result.value.aval.sharding.spec]
    inputs = node.inputs + ([bias.value] if bias else [])
    spelling = node.params["dimension_numbers"], rows.index, bias and (bias.labels, bias.window), result.labels
    key = node.name, spelling, *(value.aval for value in (*inputs, result.value)), activation, compute, narrowed
    return Replacement(
        inputs, [result.value], rewriter.shared(key, lambda *arrays: on_auto_axes(function, arrays, specs))
    )
