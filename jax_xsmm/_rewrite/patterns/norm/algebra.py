"""Values as functions of the `x` that is normalised. Labels are the axes of the array that is summed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_xsmm._core.arguments import BFLOAT16
from jax_xsmm._rewrite.algebra.axes import RESHAPES, View, in_operand, is_rounding
from jax_xsmm._rewrite.algebra.expand import ARITHMETIC, Algebra, Applied, applied, evaluate
from jax_xsmm._rewrite.algebra.polynomial import Polynomial
from jax_xsmm._rewrite.program.graph import Graph, Node, Value, size_of
from jax_xsmm._rewrite.program.offers import Declined

ROOTS = "rsqrt", "sqrt", "pow"
AFFINE = frozenset({"add", "sub", "mul", "div", "neg", "convert_element_type", *RESHAPES})
PRIMITIVES = AFFINE | ARITHMETIC | {"reduce_sum", "max", "select_n", "name", *ROOTS}
LONGEST = 64  # Primitives between x and the result.


def _is_widening(node: Node) -> bool:
    return is_rounding(node) and node.inputs[0].dtype == BFLOAT16


def source_of(graph: Graph, summand: Value) -> View:
    """The same numbers, before they were reshaped or widened."""
    view = View.whole(summand)
    while (node := graph.makers.get(view.value)) and (node.name == "reshape" or _is_widening(node)):
        if not (earlier := in_operand(view, node) if node.name == "reshape" else view.on(node.inputs[0])):
            break
        view = earlier
    return view


class Layer(NamedTuple):
    result: View
    variance: Polynomial
    epsilon: float
    scale: Polynomial
    bias: Polynomial
    residual: View | None


class Normalization(Algebra):
    def __init__(self, graph: Graph, summand: Value, axes: Sequence[int], centred: bool, dtype: np.dtype) -> None:
        along = [part for part in View.whole(summand).parts if part.label in axes]
        super().__init__(graph, dtype == BFLOAT16, along)
        self.x, self.shape, self.axes = source_of(graph, summand), summand.shape, axes
        self.centred, self.dtype = centred, dtype
        self.reduced = {part.label for part in along}
        self.inside = {node.outputs[0] for node in graph.descendants(self.x.value, PRIMITIVES, LONGEST)}
        self.count = size_of(self.shape[axis] for axis in axes)
        self.mean = self._mean_of(Polynomial.of(self.x)) if centred else Polynomial()

    def _mean_of(self, summand: Polynomial) -> Polynomial:
        return applied("sum", summand) * (1 / self.count)

    def atom_for(self, view: View) -> View | None:
        return view if view.value is self.x.value else None

    def _is_variance(self, polynomial: Polynomial) -> bool:
        x = Polynomial.of(self.x)
        return any(map(polynomial.is_close, [self._mean_of(x**2) - self.mean**2, self._mean_of((x - self.mean) ** 2)]))

    def computed(self, view: View, node: Node) -> Polynomial:
        if view.value not in self.inside:
            return Polynomial.of(view)
        if _is_widening(node):
            return self.expand(view.on(node.inputs[0]))
        if node.name == "max":  # Against rounding below 0, where the variance's own gradient is 0 anyway.
            zero, variance = sorted((self.expand(view.on(one)) for one in node.inputs), key=bool)
            if not zero and self._is_variance(variance):
                return variance
        polynomial = super().computed(view, node)
        return self.mean if polynomial.is_close(self.mean) else polynomial  # 1 / count may have been rounded.

    def as_layer(self, result: View, may_vary_along: Callable[[set[int]], bool]) -> Layer:
        """The callable says which sets of axes a scale or a bias may have."""

        def is_parameter(atom: object) -> bool:
            return isinstance(atom, View) and atom.value is not self.x.value and may_vary_along(set(atom.labels))

        polynomial = self.expand(result)
        roots = [atom for atom in polynomial.atoms(Applied) if atom.function != "sum"]
        if len(roots) != 1 or roots[0].function != "rsqrt":
            raise Declined("it is not divided by just one square root")
        epsilon, (scaled, rest) = roots[0].argument.constant, polynomial.divided(roots[0])
        variance, scale, bias = roots[0].argument - epsilon, scaled.divided(self.x)[0], rest.where(is_parameter)
        if epsilon < 0 or not self._is_variance(variance):
            raise Declined("its square root is not that of its variance plus a constant")
        if not scale or not scaled.is_close(scale * (Polynomial.of(self.x) - self.mean)):
            raise Declined("what it scales is not what it measures")
        if scale != scale.where(is_parameter):
            raise Declined("its scale varies along other axes than its channels")
        residual = (rest - bias).atom
        if rest != bias and not (isinstance(residual, View) and residual.size == self.x.size):
            raise Declined("what it adds is no bias and no residual")
        return Layer(result, variance, epsilon, scale, bias, residual)

    def operands(self, layer: Layer) -> list[View]:
        """In the order that they were met."""
        atoms = {self.x, *layer.scale.atoms(), *layer.bias.atoms(), layer.residual}
        return [view for view in self.expanded if view in atoms]

    def parameter(
        self, polynomial: Polynomial, arrays: dict[View, jax.Array], order: Sequence[int]
    ) -> jax.Array | None:
        """A scale or a bias, with the full size of each of these axes."""
        array = evaluate(polynomial, lambda view: view.read(arrays[view], order), list(arrays))
        return None if array is None else jnp.broadcast_to(array, [self.shape[label] for label in order])
