"""Normalisation by a batch's own statistics, with the residual and the activation that follow."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_xsmm._core.arguments import BFLOAT16, NATIVE_FLOATS
from jax_xsmm._core.sharding import on_auto_axes
from jax_xsmm._ops.batch_norm.native import batch_norm
from jax_xsmm._rewrite.algebra import Algebra, Applied, evaluate
from jax_xsmm._rewrite.graph import Graph, Node, Value, size_of
from jax_xsmm._rewrite.interpreter import Replacement, Site, pattern
from jax_xsmm._rewrite.layout import RESHAPES, View, is_rounding
from jax_xsmm._rewrite.patterns.activation import activation_after, is_taken
from jax_xsmm._rewrite.polynomial import Polynomial, Unknown

_AFFINE = frozenset({"add", "sub", "mul", "div", "neg", "convert_element_type", *RESHAPES})
_PRIMITIVES = _AFFINE | {"reduce_sum", "square", "integer_pow", "max", "select_n", "rsqrt", "sqrt"}
_LONGEST = 64  # Primitives between x and the result.


@dataclasses.dataclass(frozen=True)
class _Sum:
    """Over the reduced axes."""

    summand: Polynomial


class _Normalization(Algebra):
    """Values as functions of x. Labels are x's axes."""

    def __init__(self, graph: Graph, x: Value, reduced: Sequence[int]) -> None:
        super().__init__(graph, rounds=x.dtype == BFLOAT16)
        self.x, self.reduced = View.whole(x), {axis for axis in reduced if x.shape[axis] != 1}
        self.inside = {node.outputs[0] for node in graph.descendants(x, _PRIMITIVES, _LONGEST)}
        self.count = size_of(x.shape[axis] for axis in reduced)
        self.mean = Polynomial.of(_Sum(Polynomial.of(self.x))) * (1 / self.count)

    def is_atom(self, view: View) -> bool:
        return view.value is self.x.value

    def is_variance(self, polynomial: Polynomial) -> bool:
        x = Polynomial.of(self.x)
        of_squares = Polynomial.of(_Sum(x**2)) * (1 / self.count) - self.mean**2
        of_offsets = Polynomial.of(_Sum((x - self.mean) ** 2)) * (1 / self.count)
        return polynomial.is_close(of_squares) or polynomial.is_close(of_offsets)

    def computed(self, view: View, node: Node | None) -> Polynomial:
        if node is None or view.value not in self.inside:
            return Polynomial.of(view)
        match node.name:
            case "reduce_sum":
                (summand,), axes = node.inputs, node.params["axes"]
                whole = View.whole(summand)
                remaining = tuple(label for axis, label in enumerate(whole.labels) if axis not in axes)
                summed = {whole.labels[axis] for axis in axes} - {None}
                if (summand.shape, summed, remaining) != (self.x.value.shape, self.reduced, view.labels):
                    raise Unknown("it sums over other axes")
                return Polynomial.of(_Sum(self.expand(whole)))
            case "max":  # Against rounding below 0, where the variance's own gradient is 0 anyway.
                zero, variance = sorted((self.expand(view.on(one)) for one in node.inputs), key=bool)
                if not zero and self.is_variance(variance):
                    return variance
            case "rsqrt":
                return Polynomial.of(Applied("rsqrt", self.expand(view.on(node.inputs[0]))))
            case "sqrt":
                return Polynomial.of(Applied("sqrt", self.expand(view.on(node.inputs[0]))))
            case "div" if self.constant(node.inputs[1]) is None:
                dividend, divisor = (self.expand(view.on(one)) for one in node.inputs)
                if isinstance(divisor.atom, Applied) and divisor.atom.function == "sqrt":
                    return dividend * Applied("rsqrt", divisor.atom.argument)
        polynomial = super().computed(view, node)
        return self.mean if polynomial.is_close(self.mean) else polynomial  # 1 / count may have been rounded.

    def is_per_channel(self, atom: object) -> bool:
        return isinstance(atom, View) and atom.value is not self.x.value and not self.reduced & set(atom.labels)


class _Layer(NamedTuple):
    result: View
    variance: Polynomial
    epsilon: float
    scale: Polynomial
    bias: Polynomial
    residual: View | None


def _as_layer(algebra: _Normalization, result: View) -> _Layer | None:
    try:
        polynomial = algebra.expand(result)
    except Unknown:
        return None
    roots = polynomial.atoms(Applied)
    if len(roots) != 1 or roots[0].function != "rsqrt":
        return None
    epsilon = roots[0].argument.terms.get(frozenset(), 0.0)
    variance, (scaled, rest) = roots[0].argument - epsilon, polynomial.divided(roots[0])
    scale, bias = scaled.divided(algebra.x)[0], rest.where(algebra.is_per_channel)
    if epsilon < 0 or not algebra.is_variance(variance) or scale != scale.where(algebra.is_per_channel):
        return None
    residual = (rest - bias).atom
    if not scaled.is_close(scale * (Polynomial.of(algebra.x) - algebra.mean)):
        return None
    if rest != bias and not (isinstance(residual, View) and set(residual.labels) >= set(algebra.x.labels) - {None}):
        return None
    return _Layer(result, variance, epsilon, scale, bias, residual)


def _summed_values(graph: Graph, root: Node) -> Iterator[tuple[Value, Sequence[int]]]:
    """What the nearest sums before a square root are taken of, and over which axes."""
    pending, seen = list(root.inputs), set[Node]()
    while pending and len(seen) < _LONGEST:
        if (node := graph.makers.get(pending.pop(0))) and node.name in _PRIMITIVES and node not in seen:
            seen.add(node)
            pending += node.inputs
            if node.name == "reduce_sum":
                (x,), maker = node.inputs, graph.makers.get(node.inputs[0])
                widened = maker and is_rounding(maker) and maker.inputs[0].dtype == BFLOAT16
                yield maker.inputs[0] if maker and widened else x, node.params["axes"]


def _needs_statistics_first(graph: Graph, statistics: Sequence[View], inputs: Sequence[Value], result: Value) -> bool:
    """Whether an input is made from the statistics, or after an effect that follows them."""
    made = {view.value for view in statistics}
    last = graph.positions[graph.makers[result]]
    for node in graph.nodes[min((graph.positions[graph.makers[value]] for value in made), default=last) : last]:
        if node.equation.effects:
            return True
        made.update(node.outputs if made.intersection(node.inputs) else ())
    return not made.isdisjoint(inputs)


@pattern("rsqrt", "sqrt")
def find_batch_norm(root: Node, site: Site) -> Replacement | None:
    graph = site.graph
    for x, reduced in itertools.islice(_summed_values(graph, root), 3 * site.rewriter.native):
        # Sums over the last axis but not the first are a layer norm's.
        if x.dtype not in NATIVE_FLOATS or not 1 < size_of(x.shape[axis] for axis in reduced) < 2**24:
            continue
        if len(x.shape) - 1 in reduced and 0 not in reduced or len(reduced) == len(x.shape):
            continue
        algebra, layer = _Normalization(graph, x, reduced), None
        for node in graph.descendants(root.outputs[0], _AFFINE, _LONGEST // 4):
            y = node.outputs[0]
            if (y.shape, y.dtype) != (x.shape, x.dtype) or y.aval.weak_type or is_taken(site, View.whole(y)):
                continue
            longer = _as_layer(algebra, View.whole(y))
            # What another node reads would be computed twice.
            if longer and (layer is None or _is_only_for(graph, layer.result.value, y)):
                layer = longer
        if layer:
            return _replacement(graph, algebra, layer)
    return None


def _is_only_for(graph: Graph, value: Value, later: Value) -> bool:
    while value is not later:
        if (reader := graph.only_reader(value)) is None or reader.name not in _AFFINE:
            return False
        value = reader.outputs[0]
    return True


def _replacement(graph: Graph, algebra: _Normalization, layer: _Layer) -> Replacement | None:
    x, axes = algebra.x.value, range(len(algebra.x.labels))
    channels = [axis for axis in axes if axis not in algebra.reduced]
    # Among convolutions, which have channels last, the transpositions on either side then cancel.
    order = sorted(axes, key=channels.__contains__) if "conv_general_dilated" in graph.primitives else list(axes)
    activation, result = activation_after(graph, layer.result)
    atoms = {*layer.scale.atoms(), *layer.bias.atoms(), layer.residual}
    views = [view for view in algebra.expanded if view in atoms]
    inputs = list(dict.fromkeys([x, *(view.value for view in views)]))

    def unbroadcast(polynomial: Polynomial) -> list[View]:
        # Under shard_map, the operation's statistics vary as its result does.
        own = filter(algebra.is_per_channel, algebra.views_of(polynomial))
        return [view for view in own if view.value.varying == result.value.varying]

    means, variances = unbroadcast(algebra.mean), unbroadcast(layer.variance)
    if _needs_statistics_first(graph, means + variances, inputs, result.value):
        return None

    def function(arrays: Sequence[jax.Array]) -> list[jax.Array]:
        given = dict(zip(inputs, arrays))

        def per_channel(polynomial: Polynomial) -> jax.Array | None:
            array = evaluate(polynomial, lambda view: view.read(given[view.value], channels), views)
            return None if array is None else jnp.broadcast_to(array, [x.shape[axis] for axis in channels])

        y, (mean, var, _) = batch_norm(
            jnp.transpose(given[x], order),
            None if layer.scale == Polynomial.of(1) else per_channel(layer.scale),
            per_channel(layer.bias),
            residual=layer.residual.read(given[layer.residual.value], order) if layer.residual else None,
            activation=activation,
            epsilon=layer.epsilon,
            axis=[order.index(axis) for axis in channels],
        )
        return [
            result.written(y, order),
            *(view.written(mean, channels) for view in means),
            *(view.written(var, channels) for view in variances),
        ]

    outputs = [view.value for view in (result, *means, *variances)]
    specs = [value.aval.sharding.spec for value in outputs]
    last = result.axes(order[-1])
    return Replacement(inputs, outputs, lambda *arrays: on_auto_axes(function, arrays, specs), outputs[1:], last)
