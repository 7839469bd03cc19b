"""Batch norm, with the residual and the activation that follow."""

from collections.abc import Sequence

import jax

from jax_xsmm._core.arguments import cast
from jax_xsmm._ops.batch_norm.native import batch_norm
from jax_xsmm._rewrite.algebra.axes import View
from jax_xsmm._rewrite.algebra.polynomial import Polynomial
from jax_xsmm._rewrite.patterns.activation import activation_after
from jax_xsmm._rewrite.patterns.norm.algebra import Layer, Normalization
from jax_xsmm._rewrite.program.graph import Graph, Value
from jax_xsmm._rewrite.program.offers import Declined, Replacement


def suits(algebra: Normalization) -> bool:
    """Whether its sums run over a batch."""
    axes, rank = algebra.axes, len(algebra.shape)
    is_of_rows = rank - 1 in axes and 0 not in axes or len(axes) == rank
    return not is_of_rows and algebra.centred and algebra.count < 2**24


def match(algebra: Normalization, result: View) -> Layer:
    return algebra.as_layer(result, algebra.reduced.isdisjoint)


def _needs_statistics_first(graph: Graph, statistics: Sequence[View], inputs: Sequence[Value], result: Value) -> bool:
    """Whether an input is made from the statistics, or after an effect that follows them."""
    made = {view.value for view in statistics}
    last = graph.positions[graph.makers[result]]
    for node in graph.nodes[min((graph.positions[graph.makers[value]] for value in made), default=last) : last]:
        if node.has_effects:
            return True
        made.update(node.outputs if made.intersection(node.inputs) else ())
    return not made.isdisjoint(inputs)


def replacement(algebra: Normalization, layer: Layer) -> Replacement:
    graph, axes = algebra.graph, range(len(algebra.shape))
    channels = [axis for axis in axes if axis not in algebra.reduced]
    # Among convolutions, which have channels last, the transpositions on either side then cancel.
    order = sorted(axes, key=channels.__contains__) if "conv_general_dilated" in graph.primitives else list(axes)
    activation, result = activation_after(graph, layer.result)
    views = algebra.operands(layer)
    inputs = [view.value for view in views]

    def unbroadcast(polynomial: Polynomial) -> list[View]:
        # Under shard_map, the operation's statistics vary as its result does.
        own = (view for view in algebra.views_of(polynomial) if algebra.reduced.isdisjoint(view.labels))
        return [view for view in own if view.value.varying == result.value.varying]

    means, variances = unbroadcast(algebra.mean), unbroadcast(layer.variance)
    if _needs_statistics_first(graph, means + variances, inputs, result.value):
        raise Declined("its statistics are needed before its other operands", missed="norm")

    def function(*arrays: jax.Array) -> list[jax.Array]:
        given = dict(zip(views, arrays))
        y, (mean, var, _) = batch_norm(
            cast(algebra.x.read(given[algebra.x], order), algebra.dtype),
            None if layer.scale == Polynomial.of(1) else algebra.parameter(layer.scale, given, channels),
            algebra.parameter(layer.bias, given, channels),
            residual=layer.residual.read(given[layer.residual], order) if layer.residual else None,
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
    return Replacement(inputs, outputs, function, outputs[1:], result.axes(order[-1:])).on_any_mesh()
