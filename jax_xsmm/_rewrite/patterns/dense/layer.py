"""Which operand of a product is the kernel, and how the operation gets its arrays."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from jax_xsmm._ops.dense import spec
from jax_xsmm._ops.product.epilogue import PER_COLUMN, Epilogue
from jax_xsmm._rewrite.algebra.axes import Order, View, depth_labels, earliest, factors, latest
from jax_xsmm._rewrite.patterns import packing
from jax_xsmm._rewrite.patterns.epilogue import Following, what_follows
from jax_xsmm._rewrite.patterns.precision import compute_type, is_narrowed
from jax_xsmm._rewrite.program.graph import Node, Value, size_of
from jax_xsmm._rewrite.program.offers import Declined, Site


class Layer(NamedTuple):
    """A product with one of its operands taken for the kernel. Labels are the axes of its result."""

    node: Node
    x: View
    kernel: View
    members: list[int]
    rows: list[int]
    columns: list[int]
    following: Following
    panels: Value | None = None

    @property
    def inputs(self) -> list[Value]:
        return [self.kernel.value, *self.following.inputs, *filter(None, [self.panels])]

    @property
    def order(self) -> Order:
        return [*self.members, self.rows, self.columns]

    @property
    def spelling(self) -> Hashable:
        views = ((view.value.aval, view.runs) for view in (self.x, self.kernel))
        return *views, self.following.spelling, self.panels is None

    def read_x(self, array: jax.Array) -> jax.Array:
        return self.x.read(array, [*self.members, self.rows, depth_labels(self.node)])

    def read_others(self, arrays: Iterator[jax.Array]) -> tuple[jax.Array, Epilogue, jax.Array | None]:
        """It takes its inputs' arrays."""
        kernel = self.kernel.read(next(arrays), [*self.members, depth_labels(self.node), self.columns])
        own, shape = [next(arrays) for _ in self.following.inputs], self.node.outputs[0].shape
        epilogue = self.following.epilogue(own, shape, self.members + self.columns, self.order)
        return kernel, epilogue, next(arrays) if self.panels else None

    def packed(self, site: Site, compute: np.dtype) -> "Layer":
        """With panels, if its kernel is fixed and they pay."""
        rows, columns = (
            size_of(self.node.outputs[0].shape[label] for label in own) for own in (self.rows, self.columns)
        )
        depth = size_of(part.size for part in self.x.parts if part.label < 0)
        if self.members or not packing.pays(rows, depth, columns):
            return self
        return self._replace(
            panels=packing.panels_for(site, self.kernel, [depth_labels(self.node), self.columns], compute)
        )

    def with_arrays(
        self, compute: np.dtype, x: jax.Array, kernel: jax.Array, epilogue: Epilogue, panels: jax.Array | None
    ) -> spec.Layer:
        """Those of one member."""
        flat = {name: array.ravel() for name, array in epilogue.arrays.items() if name in PER_COLUMN}
        epilogue = Epilogue(epilogue.arrays | flat, epilogue.activation)
        return spec.Layer(x, kernel, epilogue, compute, self.following.result.value.dtype, panels)


def _as_layer(site: Site, node: Node, x: View, kernel: View) -> Layer:
    product = View.whole(node.outputs[0])
    members = [label for label in product.labels if label in x.labels and label in kernel.labels]
    rows, columns = ([label for label in product.labels if label not in other.labels] for other in (kernel, x))
    # The operation reads a transposed kernel where it lies, if the transposition is its caller's own.
    kernel = earliest(site.graph, kernel, through=["transpose"])
    return Layer(node, x, kernel, members, rows, columns, what_follows(site, product, members + columns))


def choose_kernel(site: Site, node: Node) -> Layer:
    """The operand that the bias belongs to, or else the one whose axes the program puts last."""
    product = View.whole(node.outputs[0])
    left, right = factors(node, product, depth_labels(node))
    if set(latest(site.graph, product).labels[-1:]) - set(right.labels) and set(right.labels) & set(product.labels):
        left, right = right, left
    layer = _as_layer(site, node, left, right)
    if layer.following.has("bias"):
        return layer
    other = _as_layer(site, node, right, left)
    return other if other.following.has("bias") else layer


def _is_sharded(node: Node) -> bool:
    """On an Explicit mesh, along other axes than the left operand's rows."""
    (depth, _), (_, batch) = node.params["dimension_numbers"]
    left, right = (value.aval.sharding.spec for value in node.inputs)
    return any(left[axis] for axis in depth) or any(own for axis, own in enumerate(right) if axis not in batch)


def types_of(node: Node, site: Site) -> tuple[np.dtype, bool]:
    """The type that it is computed in, and whether `dtype` asks for that."""
    if _is_sharded(node):
        raise Declined("XLA divides it among the devices")
    return compute_type(node, site.rewriter), is_narrowed(node, site.rewriter)
