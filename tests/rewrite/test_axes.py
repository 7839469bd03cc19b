"""A view gives the elements that the program moved, whatever moved them."""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from rewrite.checks import noise

from jax_xsmm._rewrite.algebra.axes import Part, View, depth_labels, earliest, factors, latest, terms
from jax_xsmm._rewrite.program.graph import Graph


def graph_of(function, *arrays):
    return Graph.of(jax.make_jaxpr(function)(*arrays))


def other_shape(rng, shape):
    """Splits or merges two axes, or adds one of size 1."""
    axis = rng.randrange(len(shape))
    divisor = rng.choice([one for one in range(1, shape[axis] + 1) if shape[axis] % one == 0])
    split = *shape[:axis], divisor, shape[axis] // divisor, *shape[axis + 1 :]
    return rng.choice([split, (*shape[:axis], math.prod(shape[axis : axis + 2]), *shape[axis + 2 :])])


def moved(rng, x, kinds):
    axis = rng.randrange(x.ndim)
    match rng.choice(kinds):
        case "transpose":
            return lax.transpose(x, rng.sample(range(x.ndim), x.ndim))
        case "reshape":
            return x.reshape(other_shape(rng, x.shape))
        case "broadcast":
            return jnp.broadcast_to(jnp.expand_dims(x, axis), (*x.shape[:axis], 2, *x.shape[axis:]))
    return lax.slice_in_dim(x, x.shape[axis] // 3, None, axis=axis)


def chain(seed, kinds):
    """A function that gives x after each of some moves."""

    def function(x):
        rng, arrays = random.Random(seed), [x]
        for _ in range(4):
            arrays.append(moved(rng, arrays[-1], kinds))
        return arrays

    return function


X = np.arange(288, dtype=np.float32).reshape(4, 6, 12)


def test_reading_where_it_was_computed_gives_the_same_elements():
    reached = 0
    for seed in range(60):
        function = chain(seed, ["transpose", "reshape", "reshape", "broadcast", "slice"])
        graph, arrays = graph_of(function, X), jax.jit(function)(X)
        view = earliest(graph, View.whole(graph.outputs[-1]))
        reached += view.value is graph.inputs[0]
        order = random.Random(seed).sample(range(arrays[-1].ndim), arrays[-1].ndim)
        expected = np.transpose(arrays[-1], order)
        actual = view.read(arrays[graph.outputs.index(view.value)], order)
        np.testing.assert_array_equal(np.broadcast_to(actual, expected.shape), expected, str(seed))
    assert reached > 40


def test_writing_as_late_as_possible_gives_the_same_elements():
    reached = 0
    for seed in range(40):
        function = chain(seed, ["transpose", "reshape"])
        graph = graph_of(lambda x, function=function: function(x)[-1], X)
        view = latest(graph, View.whole(graph.inputs[0]))
        if view.value is graph.outputs[0]:
            reached += 1
            sequence = np.stack([X, -X]).transpose(0, 3, 1, 2).reshape(2, 12, 24)  # It has gained an axis.
            np.testing.assert_array_equal(view.written(jnp.asarray(sequence), [2, [0, 1]])[1], function(-X)[-1])
    assert reached > 30


def test_a_reshape_that_tears_an_axis_ends_the_search():
    graph = graph_of(lambda x: x.reshape(6, 4), np.ones((4, 6)))
    assert earliest(graph, View.whole(graph.outputs[0])).value is graph.outputs[0]


def test_the_axes_that_hold_a_label():
    graph = graph_of(lambda x: x.reshape(4, 2, 1, 3, 12), X)
    view = latest(graph, View.whole(graph.inputs[0]))
    assert (view.labels, view.axes([1]), view.axes([0, 2]), view.axes([7])) == (
        [0, 1, 2],
        range(1, 4),
        range(0),
        range(0),
    )


@pytest.mark.parametrize("formula", ["ab,bc->ac", "abc,dca->bd", "abc,adc->abd", "a,b->ab"])
def test_the_factors_of_a_product(formula):
    sizes = dict(zip("abcd", (2, 3, 4, 5)))
    operands = [noise(0, *map(sizes.get, axes)) for axes in formula.split("->")[0].split(",")]
    graph = graph_of(lambda *pair: jnp.einsum(formula, *pair), *operands)
    result, arrays = earliest(graph, View.whole(graph.outputs[0])), dict(zip(graph.inputs, operands))
    depth = depth_labels(node := graph.makers[result.value])
    pair = [earliest(graph, view) for view in factors(node, result, depth)]
    left, right = (view.read(arrays[view.value], [*sorted(result.labels), depth]) for view in pair)
    np.testing.assert_allclose((left * right).sum(-1), np.einsum(formula, *operands), atol=1e-5)


def test_the_terms_of_a_sum():
    graph = graph_of(lambda x: x.sum((0, 2)), X)
    result, node = View.whole(graph.outputs[0]), graph.nodes[0]
    np.testing.assert_array_equal(terms(node, result, [Part(5, 48, 48)]).read(X, [0, 5]).sum(1), X.sum((0, 2)))
    assert terms(node, result, [Part(5, 12, 12)]) is None
    assert terms(node, result, [Part(0, 48, 48)]) is None  # The result has that label.
