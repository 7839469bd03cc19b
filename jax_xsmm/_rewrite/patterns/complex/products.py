"""Complex products that are half real. Each is one real product, with half the multiplications."""

from collections.abc import Callable, Sequence

import jax

from jax_xsmm._core.arguments import FLOAT32
from jax_xsmm._core.fallback import is_algorithm
from jax_xsmm._ops.dense import native, spec
from jax_xsmm._ops.linear_scan import pairs
from jax_xsmm._ops.linear_scan.native import COMPLEX64
from jax_xsmm._ops.product.epilogue import Epilogue
from jax_xsmm._rewrite.algebra.axes import View, depth_labels, earliest, factors, latest
from jax_xsmm._rewrite.patterns.complex.twins import PAIR, offer_twin, read_pairs, with_twin, written
from jax_xsmm._rewrite.program.graph import Graph, Node
from jax_xsmm._rewrite.program.offers import Declined, Replacement, Site


def as_real(graph: Graph, view: View) -> View | None:
    """The float32 value that it is, or was converted from."""
    source = earliest(graph, view)
    if (
        (node := graph.makers.get(source.value))
        and node.name == "convert_element_type"
        and view.value.dtype == COMPLEX64
    ):
        view = source.on(node.inputs[0])
    return view if view.value.dtype == FLOAT32 else None


def _multiply(members: Sequence[int]) -> Callable[[jax.Array, jax.Array], jax.Array]:
    def function(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return native.evaluate(spec.Layer(x, kernel, Epilogue({}, None), FLOAT32, FLOAT32), optional=True)

    for _ in members:
        function = jax.vmap(function)
    return function


def _labels(product: View, x: View, kernel: View) -> tuple[list[int], list[int], list[int]]:
    """Of the members, the rows and the columns."""
    rows, columns = ([label for label in product.labels if label not in other.labels] for other in (kernel, x))
    return [label for label in product.labels if label not in rows + columns], rows, columns


def _with_real_operand(site: Site, node: Node, x: View, kernel: View) -> Replacement:
    product, depth = View.whole(node.outputs[0]), list(depth_labels(node))
    members, rows, columns = _labels(product, x, kernel)
    kernel, twin = with_twin(site, kernel), offer_twin(site, product.value)

    def function(reals: jax.Array, numbers: jax.Array) -> list[jax.Array]:
        weights = read_pairs(kernel, numbers, [*members, depth, [*columns, PAIR]])
        sums = _multiply(members)(x.read(reals, [*members, rows, depth]), weights)
        return written(product, twin, sums, [*members, rows, [*columns, PAIR]])

    return Replacement([x.value, kernel.value], [product.value, twin], function)


def _real_part(site: Site, node: Node, result: View, x: View, kernel: View) -> Replacement:
    if set(result.labels[-1:]) - set(kernel.labels):  # The kernel is the one whose axes the program puts last.
        x, kernel = kernel, x
    (members, rows, columns), depth = _labels(result, x, kernel), [*depth_labels(node), PAIR]
    x, kernel = with_twin(site, x), with_twin(site, kernel)

    def function(left: jax.Array, right: jax.Array) -> list[jax.Array]:
        weights = pairs.conjugate(read_pairs(kernel, right, [*members, columns, depth])).mT
        sums = _multiply(members)(read_pairs(x, left, [*members, rows, depth]), weights)
        return [result.written(sums, [*members, rows, columns])]

    return Replacement([x.value, kernel.value], [result.value], function)


def find_complex_product(node: Node, site: Site) -> Replacement:
    """`complex_kernel @ real_x`, or `(complex_kernel @ complex_x).real`"""
    product, graph = View.whole(node.outputs[0]), site.graph
    if product.value.dtype != COMPLEX64 or is_algorithm(node.params["precision"]) or not depth_labels(node):
        raise Declined("it is no product in complex64")
    if any(0 in value.shape or value.aval.sharding.mesh.explicit_axes for value in node.inputs):
        raise Declined("it is empty, or on an Explicit mesh")
    left, right = factors(node, product, depth_labels(node))
    for one, other in (left, right), (right, left):
        if (real := as_real(graph, one)) and real.size == one.size and other.value.dtype == COMPLEX64:
            return _with_real_operand(site, node, real, other)
    result = latest(graph, product)
    reader = graph.only_reader(result.value)
    if not reader or reader.name != "real" or not all(one.dtype == COMPLEX64 for one in node.inputs):
        raise Declined("both of its operands are complex, and its imaginary part is read")
    return _real_part(site, node, result.on(reader.outputs[0]), left, right)
