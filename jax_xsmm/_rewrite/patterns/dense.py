"""Products in any spelling, with their epilogues."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jax_xsmm._ops.dense import native, spec
from jax_xsmm._ops.product.epilogue import PER_COLUMN, Epilogue
from jax_xsmm._rewrite.algebra.axes import View, depth_labels, factors, latest
from jax_xsmm._rewrite.patterns.epilogue import Following, what_follows
from jax_xsmm._rewrite.patterns.precision import compute_type, is_narrowed
from jax_xsmm._rewrite.program.graph import Node
from jax_xsmm._rewrite.program.offers import Declined, Replacement, Site


class _Layer(NamedTuple):
    """A product with one of its operands taken for the kernel. Labels are the axes of its result."""

    x: View
    kernel: View
    members: list[int]
    rows: list[int]
    columns: list[int]
    following: Following


def _as_layer(site: Site, product: View, x: View, kernel: View) -> _Layer:
    members = [label for label in product.labels if label in x.labels and label in kernel.labels]
    rows, columns = ([label for label in product.labels if label not in other.labels] for other in (kernel, x))
    return _Layer(x, kernel, members, rows, columns, what_follows(site, product, members + columns))


def _choose_kernel(site: Site, node: Node) -> _Layer:
    """The operand that the bias belongs to, or else the one whose axes the program puts last."""
    product = View.whole(node.outputs[0])
    left, right = factors(node, product, depth_labels(node))
    if set(latest(site.graph, product).labels[-1:]) - set(right.labels) and set(right.labels) & set(product.labels):
        left, right = right, left
    layer = _as_layer(site, product, left, right)
    if layer.following.has("bias"):
        return layer
    other = _as_layer(site, product, right, left)
    return other if other.following.has("bias") else layer


def _is_sharded(node: Node) -> bool:
    """On an Explicit mesh, along other axes than the left operand's rows."""
    (depth, _), (_, batch) = node.params["dimension_numbers"]
    left, right = (value.aval.sharding.spec for value in node.inputs)
    return any(left[axis] for axis in depth) or any(own for axis, own in enumerate(right) if axis not in batch)


def find_dense(node: Node, site: Site) -> Replacement:
    """`jax.nn.silu(x @ kernel + bias) * gate`"""
    if _is_sharded(node):
        raise Declined("XLA divides it among the devices")
    compute, narrowed = compute_type(node, site.rewriter), is_narrowed(node, site.rewriter)
    x, kernel, members, rows, columns, following = _choose_kernel(site, node)
    result, shape, depth = following.result, node.outputs[0].shape, depth_labels(node)
    order: Sequence[Any] = [*members, rows, columns]

    def member(x: jax.Array, kernel: jax.Array, epilogue: Epilogue) -> jax.Array:
        flat = {name: array.ravel() for name, array in epilogue.arrays.items() if name in PER_COLUMN}
        layer = spec.Layer(
            x, kernel, Epilogue(epilogue.arrays | flat, epilogue.activation), compute, result.value.dtype
        )
        return native.evaluate(layer, optional=not narrowed)

    def function(left: jax.Array, right: jax.Array, *others: jax.Array) -> list[jax.Array]:
        mapped: Any = member
        for _ in members:
            mapped = jax.vmap(mapped)
        operands = x.read(left, [*members, rows, depth]), kernel.read(right, [*members, depth, columns])
        return [result.written(mapped(*operands, following.epilogue(others, shape, members + columns, order)), order)]

    found = Replacement([x.value, kernel.value, *following.inputs], [result.value], function).on_any_mesh()
    key = node.name, x.value.aval, x.runs, kernel.value.aval, kernel.runs, following.spelling, compute, narrowed
    return found._replace(function=site.rewriter.shared(key, found.function))
