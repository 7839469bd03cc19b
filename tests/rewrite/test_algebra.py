"""Expansions and templates."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jax_xsmm._rewrite.algebra import templates
from jax_xsmm._rewrite.algebra.axes import View
from jax_xsmm._rewrite.algebra.constants import as_mask
from jax_xsmm._rewrite.algebra.expand import Algebra, applied
from jax_xsmm._rewrite.algebra.polynomial import Polynomial
from jax_xsmm._rewrite.algebra.templates import Hole
from jax_xsmm._rewrite.program.graph import Graph
from jax_xsmm._rewrite.program.offers import Declined

SQUARE = np.ones((3, 3), np.float32)


def expanded(function):
    """The result and the argument. Sums are along the last axis."""
    graph = Graph.of(jax.make_jaxpr(function)(SQUARE))
    x, y = View.whole(graph.inputs[0]), View.whole(graph.outputs[0])
    return Algebra(graph, along=x.parts[1:]).expand(y), Polynomial.of(x)


def by_hand(shift, axis=1):
    def softmax(x):
        powers = jnp.exp(x - shift(x))
        return powers * (1 / powers.sum(axis, keepdims=True))

    return softmax


@pytest.mark.parametrize(
    "softmax",
    [
        jax.nn.softmax,
        lambda x: jax.nn.softmax(x.T, 0).T,
        by_hand(lambda x: 0),
        by_hand(lambda x: x.max(1)[:, None]),
        by_hand(lambda x: checkpoint_name(lax.stop_gradient(x.max(1, keepdims=True)), "small")),
    ],
)
def test_spellings_of_softmax(softmax):
    actual, x = expanded(lambda x: 2 * softmax(x / 4 + 1) + x)
    assert actual == applied("softmax", x * 0.25 + 1) * 2 + x


def test_what_is_no_softmax():
    actual, x = expanded(lambda x: jnp.exp(x) / (1 + jnp.exp(x).sum(1, keepdims=True)))
    assert actual == applied("exp", x) * applied("reciprocal", applied("sum", applied("exp", x)) + 1)
    for other_axes in lambda x: jax.nn.softmax(x, 0), by_hand(lambda x: x.max(1)[None]):
        with pytest.raises(Declined, match="other axes"):
            expanded(other_axes)


@pytest.mark.parametrize("root", [lax.rsqrt, lambda x: 1 / jnp.sqrt(x), lambda x: x**-0.5, lambda x: (x**0.5) ** -1])
def test_spellings_of_a_root(root):
    actual, x = expanded(root)
    assert actual == applied("rsqrt", x)


def test_rounding_is_not_seen_through():
    with pytest.raises(Declined, match="convert_element_type"):
        expanded(lambda x: x.astype(jnp.bfloat16).astype(np.float32))


@pytest.mark.parametrize(
    ("function", "when"),
    [
        (lambda on: on, True),
        (lambda on: 1 - on.T.astype("f"), False),
        (lambda on: 1.0 - ~on, True),
        (lambda on: 2 - on, None),
    ],
)
def test_masks(function, when):
    graph = Graph.of(jax.make_jaxpr(function)(SQUARE > 0))
    mask = as_mask(graph, View.whole(graph.outputs[0]))
    assert (mask and (mask.flags.value, mask.when)) == (None if when is None else (graph.inputs[0], when))


def test_a_template_with_a_gate_that_opens_the_other_way():
    gate, state = Hole("gate"), Hole("state")
    (template,) = templates.trace(lambda a, h: jax.nn.sigmoid(a) * h, gate, state)

    def fill(function):
        actual, x = expanded(function)
        filling = templates.match([(template, actual)], {state: x}, lambda hole, atoms: not atoms, False)
        return filling and filling[gate].constant

    def sigmoid(x):
        return jax.nn.sigmoid(0 * x + 3)

    assert fill(lambda x: x * sigmoid(x)) == 3
    assert fill(lambda x: x - x * sigmoid(x)) == -3
    assert fill(lambda x: x + x * sigmoid(x)) is None
    assert fill(lambda x: x * jax.nn.sigmoid(x)) is None  # Only a constant fits.
