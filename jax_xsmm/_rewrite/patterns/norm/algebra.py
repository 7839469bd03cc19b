"""Values as functions of the `x` that is normalised.

Labels are the axes of the array that is summed. A group norm merges some of them, and such an axis has their tuple.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_xsmm._core.arguments import BFLOAT16, Shape
from jax_xsmm._rewrite.algebra import Algebra, Applied, evaluate
from jax_xsmm._rewrite.graph import Graph, Node, Value, size_of
from jax_xsmm._rewrite.layout import RESHAPES, View, is_rounding, rearranged
from jax_xsmm._rewrite.polynomial import Polynomial, Unknown

AFFINE = frozenset({"add", "sub", "mul", "div", "neg", "convert_element_type", *RESHAPES})
PRIMITIVES = AFFINE | {"reduce_sum", "square", "integer_pow", "max", "select_n", "rsqrt", "sqrt"}
LONGEST = 64  # Primitives between x and the result.


def parts_of(label: Any) -> tuple[int, ...]:
    return label if isinstance(label, tuple) else () if label is None else (label,)


def labels_of(view: View) -> list[int]:
    return [part for label in view.labels for part in parts_of(label)]


def reshaped(view: View, target: Value, shape: Shape) -> View | None:
    """The same elements in another shape, unless that would cut an axis of `shape`, the one that is labelled."""
    remaining, labels = labels_of(view), list[Any]()
    for size in target.shape:
        own, covered = [], 1
        while covered != size and remaining:
            own.append(remaining.pop(0))
            covered *= shape[own[-1]]
        if covered != size:
            return None
        labels.append(tuple(own) if len(own) > 1 else own[0] if own else None)
    return None if remaining else View(target, tuple(labels))


def _same_before(view: View, node: Node, shape: Shape) -> View | None:
    """The same numbers, before they were reshaped or widened."""
    if is_rounding(node) and node.inputs[0].dtype == BFLOAT16:
        return view.on(node.inputs[0])
    is_reshape = node.name == "reshape" and node.params["dimensions"] is None
    return reshaped(view, node.inputs[0], shape) if is_reshape else None


def source_of(graph: Graph, summand: Value) -> View:
    view = View.whole(summand)
    while (node := graph.makers.get(view.value)) and (earlier := _same_before(view, node, summand.shape)):
        view = earlier
    return view


@dataclasses.dataclass(frozen=True)
class _Sum:
    """Over the reduced axes."""

    summand: Polynomial


class Layer(NamedTuple):
    result: View
    variance: Polynomial
    epsilon: float
    scale: Polynomial
    bias: Polynomial
    residual: View | None


class Normalization(Algebra):
    def __init__(self, graph: Graph, summand: Value, axes: Sequence[int], centred: bool, dtype: np.dtype) -> None:
        super().__init__(graph, rounds=dtype == BFLOAT16)
        self.x, self.shape, self.axes = source_of(graph, summand), summand.shape, axes
        self.centred, self.dtype = centred, dtype
        self.reduced = {axis for axis in axes if self.shape[axis] != 1}
        self.inside = {node.outputs[0] for node in graph.descendants(self.x.value, PRIMITIVES, LONGEST)}
        self.count = size_of(self.shape[axis] for axis in axes)
        self.mean = self._mean_of(Polynomial.of(self.x)) if centred else Polynomial()

    def _mean_of(self, summand: Polynomial) -> Polynomial:
        return Polynomial.of(_Sum(summand)) * (1 / self.count)

    def is_atom(self, view: View) -> bool:
        return view.value is self.x.value

    def _is_variance(self, polynomial: Polynomial) -> bool:
        x = Polynomial.of(self.x)
        return any(map(polynomial.is_close, [self._mean_of(x**2) - self.mean**2, self._mean_of((x - self.mean) ** 2)]))

    def computed(self, view: View, node: Node | None) -> Polynomial:
        if node is None or view.value not in self.inside:
            return Polynomial.of(view)
        if earlier := _same_before(view, node, self.shape):
            return self.expand(earlier)
        match node.name:
            case "reduce_sum":
                (summand,), axes = node.inputs, node.params["axes"]
                whole = View.whole(summand)
                remaining = tuple(label for axis, label in enumerate(whole.labels) if axis not in axes)
                summed = {whole.labels[axis] for axis in axes} - {None}
                if (summand.shape, summed, remaining) != (self.shape, self.reduced, view.labels):
                    raise Unknown("it sums over other axes")
                return Polynomial.of(_Sum(self.expand(whole)))
            case "max":  # Against rounding below 0, where the variance's own gradient is 0 anyway.
                zero, variance = sorted((self.expand(view.on(one)) for one in node.inputs), key=bool)
                if not zero and self._is_variance(variance):
                    return variance
            case "rsqrt" | "sqrt":
                return Polynomial.of(Applied(node.name, self.expand(view.on(node.inputs[0]))))
            case "div" if self.constant(node.inputs[1]) is None:
                dividend, divisor = (self.expand(view.on(one)) for one in node.inputs)
                if isinstance(divisor.atom, Applied) and divisor.atom.function == "sqrt":
                    return dividend * Applied("rsqrt", divisor.atom.argument)
        polynomial = super().computed(view, node)
        return self.mean if polynomial.is_close(self.mean) else polynomial  # 1 / count may have been rounded.

    def as_layer(self, result: View, may_vary_along: Callable[[set[int]], bool]) -> Layer | None:
        """The callable says which sets of axes a scale or a bias may have."""

        def is_parameter(atom: object) -> bool:
            return isinstance(atom, View) and atom.value is not self.x.value and may_vary_along(set(labels_of(atom)))

        try:
            polynomial = self.expand(result)
        except Unknown:
            return None
        roots = polynomial.atoms(Applied)
        if len(roots) != 1 or roots[0].function != "rsqrt":
            return None
        epsilon = roots[0].argument.terms.get(frozenset(), 0.0)
        variance, (scaled, rest) = roots[0].argument - epsilon, polynomial.divided(roots[0])
        scale, bias = scaled.divided(self.x)[0], rest.where(is_parameter)
        if epsilon < 0 or not self._is_variance(variance) or scale != scale.where(is_parameter):
            return None
        if not scaled.is_close(scale * (Polynomial.of(self.x) - self.mean)):
            return None
        residual = (rest - bias).atom
        if rest != bias and not (isinstance(residual, View) and len(labels_of(residual)) == len(labels_of(self.x))):
            return None
        return Layer(result, variance, epsilon, scale, bias, residual)

    def operands(self, layer: Layer) -> list[View]:
        """In the order that they were met."""
        atoms = {self.x, *layer.scale.atoms(), *layer.bias.atoms(), layer.residual}
        return [view for view in self.expanded if view in atoms]

    def _sorted_axes(self, view: View, order: Sequence[int]) -> tuple[list[int], list[int]]:
        """The view's axes as near to this order as they go, and the labels that they then have."""
        places = [[order.index(part) for part in parts_of(label)] for label in view.labels]
        axes = sorted(range(len(places)), key=places.__getitem__)
        return axes, [order[place] for axis in axes for place in places[axis]]

    def read(self, view: View, array: jax.Array, order: Sequence[int]) -> jax.Array:
        """With an axis for each of these labels. It is transposed before it is split, so that transpositions cancel."""
        axes, labels = self._sorted_axes(view, order)
        return rearranged(jnp.transpose(array, axes).reshape([self.shape[label] for label in labels]), labels, order)

    def written(self, view: View, array: jax.Array, order: Sequence[int]) -> jax.Array:
        axes, labels = self._sorted_axes(view, order)
        merged = rearranged(array, order, labels).reshape([view.value.shape[axis] for axis in axes])
        return View.whole(view.value).written(merged, axes)

    def parameter(
        self, polynomial: Polynomial, arrays: dict[View, jax.Array], order: Sequence[int]
    ) -> jax.Array | None:
        """A scale or a bias, with the full size of each of these axes."""
        array = evaluate(polynomial, lambda view: self.read(view, arrays[view], order), list(arrays))
        return None if array is None else jnp.broadcast_to(array, [self.shape[label] for label in order])

    def channel_axes(self, view: View, label: int) -> range:
        """The axis that holds this label, or none."""
        return next((range(axis, axis + 1) for axis, own in enumerate(view.labels) if label in parts_of(own)), range(0))
