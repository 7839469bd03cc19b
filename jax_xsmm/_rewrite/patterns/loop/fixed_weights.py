"""The products of a loop's carries with weights that are the same at every step, in a cell that has no kernel.

XLA would pack the weights at each step, and on the way back add an outer product to their gradient. Here they are
packed once. Their derivative is that of the loop with something added to each product: the product's other operand
times the weights' tangent, which is made for all steps at once. Transposed, that is one large product after the loop.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jax_xsmm._core.arguments import native_operand
from jax_xsmm._core.machine import always_native
from jax_xsmm._ops.product import fixed
from jax_xsmm._rewrite.algebra.axes import View, depth_labels, factors
from jax_xsmm._rewrite.patterns.precision import compute_type
from jax_xsmm._rewrite.program.graph import Graph, Node, Value, size_of
from jax_xsmm._rewrite.program.interpreter import Rewriter
from jax_xsmm._rewrite.program.loops import Loop, Operands, Remainder, Steps
from jax_xsmm._rewrite.program.offers import Declined, Replacement
from jax_xsmm._rewrite.program.rules import holds_a_users_rule

MOST_ROWS = 128  # Of a step's product. With more it is efficient as it is, and its operands are better left in cache.
_FEWEST_WEIGHTS = 1 << 13  # Of all the products together. XLA compiles a loop with fewer well.


@dataclasses.dataclass(frozen=True)
class FixedWeights:
    """Labels are the axes of the product."""

    node: Node
    x: View
    kernel: View
    compute: np.dtype

    @property
    def result(self) -> View:
        return View.whole(self.node.outputs[0])

    @functools.cached_property
    def axes(self) -> tuple[list[int], list[int], list[int]]:
        """Those of the members, the rows and the columns."""
        labels = self.result.labels
        rows, columns = ([label for label in labels if label not in other.labels] for other in (self.kernel, self.x))
        return [label for label in labels if label not in rows + columns], rows, columns

    @property
    def rows(self) -> float:
        return size_of(self.result.value.shape[label] for label in self.axes[1])

    @property
    def is_packed(self) -> bool:
        """Not if each example has a matrix of its own, as in attention over a memory. XLA streams through those."""
        return not (self.axes[0] and self.rows == 1)

    def _over_members(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.reduce(lambda inner, _: jax.vmap(inner), self.axes[0], function)

    def prepared(self, kernel: jax.Array) -> Any:
        if not self.is_packed:
            return kernel
        members, _, columns = self.axes
        matrices = native_operand(self.kernel.read(kernel, [*members, depth_labels(self.node), columns]), self.compute)
        return self._over_members(lambda matrix: fixed.prepared(matrix, self.compute))(matrices)

    def plainly(self, rewriter: Rewriter, x: jax.Array, kernel: jax.Array) -> jax.Array:
        return rewriter.run(Graph([self.x.value, self.kernel.value], [self.node], self.node.outputs), [x, kernel])[0]

    def replacement(self, rewriter: Rewriter, kernel: Any, added: jax.Array | None) -> Replacement:
        members, rows, columns = self.axes

        def function(x: jax.Array) -> list[jax.Array]:
            if self.is_packed:
                multiply = self._over_members(functools.partial(fixed.multiply, compute=self.compute))
                sums = multiply(self.x.read(x, [*members, rows, depth_labels(self.node)]), kernel)
                result = self.result.written(sums, [*members, rows, columns])
            else:
                result = self.plainly(rewriter, x, kernel)
            return [result if added is None else result + added]

        return Replacement([self.x.value], self.node.outputs, function)


def fixed_weights_among(loop: Loop, nodes: Sequence[Node], rewriter: Rewriter) -> list[FixedWeights]:
    values = [value for node in loop.body.nodes for value in node.inputs + node.outputs]
    if any(node.has_effects for node in loop.body.nodes) or not all(value.is_array for value in values):
        return []
    if any(value.aval.sharding.mesh.explicit_axes for value in values):
        return []
    # An outer `vmap` would meet a `custom_vjp` only after our rule has linearised it, which JAX refuses.
    if any(holds_a_users_rule(node.equation) for node in loop.body.nodes):
        return []
    found = []
    for node in nodes:
        if node.name == "dot_general" and sum(not loop.sources(one) for one in node.inputs) == 1 and depth_labels(node):
            pair = factors(node, View.whole(node.outputs[0]), depth_labels(node))
            x, kernel = sorted(pair, key=lambda view: not loop.sources(view.value))
            try:
                product = FixedWeights(node, x, kernel, compute_type(node, rewriter))
            except Declined:
                continue
            is_whole = all(0 < size_of(value.shape) < float("inf") for value in node.inputs)
            if is_whole and product.axes[2] and product.rows <= MOST_ROWS:
                found.append(product)
    weights = sum(size_of(kernel.shape) for kernel in {product.kernel.value for product in found})
    return found if always_native.value or weights >= _FEWEST_WEIGHTS else []


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, SymbolicZero) or tangent.dtype == jax.dtypes.float0


def _noting_which_move(arrays: Any, moving: list[bool]) -> Any:
    """The same arrays. `linearize` fills in the tangents that are 0, but what follows must not get those."""
    identity = jax.custom_jvp(lambda arrays: arrays)

    def rule(primals: Any, tangents: Any) -> Any:
        moving[:] = [not _is_zero(tangent) for tangent in jax.tree.leaves(tangents)]
        return primals[0], tangents[0]  # Not through `identity`, or an outer derivative would note its own.

    identity.defjvp(rule, symbolic_zeros=True)
    return identity(arrays)


def scan(
    steps: Steps, products: Sequence[FixedWeights], carries: Sequence[Value], ys: Sequence[Value], reason: str
) -> Any:
    """As `Steps.scan`. The rule may be traced much later, so nothing here closes over an array."""
    loop, rewriter, length = steps.loop, steps.rewriter, steps.length
    part = steps.part([*(loop.next[carry] for carry in carries), *ys, *(one.x.value for one in products)], carries)
    remainder = Remainder(loop, rewriter, length, part, carries, reason)

    def run(kernels: Sequence[jax.Array], operands: Operands, added: dict[int, jax.Array]) -> Any:
        """Also gives each product's other operand, at every step."""
        prepared = [product.prepared(kernel) for product, kernel in zip(products, kernels)]

        def settle(slices: dict[int, jax.Array]) -> dict[Node, Replacement]:
            return {one.node: one.replacement(rewriter, prepared[i], slices.get(i)) for i, one in enumerate(products)}

        final, sequences = remainder.run(operands, added, settle)
        return (final, sequences[: len(ys)]), {index: sequences[len(ys) + index] for index in added}

    @jax.custom_jvp
    def results_of(kernels: Sequence[jax.Array], operands: Operands) -> Any:
        return run(kernels, operands, {})[0]

    def rule(primals: Any, tangents: Any) -> Any:
        (kernels, operands), (dkernels, doperands), moving = primals, tangents, list[bool]()
        tree: Any
        leaves, tree = jax.tree.flatten(operands)
        dleaves = {index: one for index, one in enumerate(jax.tree.leaves(doperands)) if not _is_zero(one)}
        zeros = {
            index: one.result.written(jnp.zeros((length, *one.result.value.shape)), range(len(one.result.runs)))
            for index, one in enumerate(products)
            if not _is_zero(dkernels[index])
        }

        def perturbed(own: dict[int, jax.Array], added: dict[int, jax.Array]) -> Any:
            results, xs = run(kernels, tree.unflatten([own.get(i, leaf) for i, leaf in enumerate(leaves)]), added)
            return _noting_which_move(results, moving), xs

        results, push, xs = jax.linearize(perturbed, {index: leaves[index] for index in dleaves}, zeros, has_aux=True)
        dadded = {
            index: jax.vmap(functools.partial(products[index].plainly, rewriter), (0, None))(x, dkernels[index])
            for index, x in xs.items()
        }
        structure: Any
        outputs, structure = jax.tree.flatten(results)
        pushed = zip(outputs, jax.tree.leaves(push(dleaves, dadded)), moving or [False] * len(outputs))
        own = [one if moves else SymbolicZero(jax.typeof(output).to_tangent_aval()) for output, one, moves in pushed]
        return results, structure.unflatten(own)

    results_of.defjvp(rule, symbolic_zeros=True)
    return results_of(steps.compute([product.kernel.value for product in products]), steps.operands(part, carries))
