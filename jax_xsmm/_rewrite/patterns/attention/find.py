"""Which product is attention's second, and what it must not share."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_xsmm._core.arguments import BFLOAT16
from jax_xsmm._rewrite.algebra.axes import View, depth_labels, earliest, factors
from jax_xsmm._rewrite.patterns.attention.call import Match, replacement
from jax_xsmm._rewrite.patterns.attention.scores import read_scores
from jax_xsmm._rewrite.patterns.attention.weights import Weights, read_weights
from jax_xsmm._rewrite.patterns.precision import compute_type
from jax_xsmm._rewrite.program.graph import Graph, Node
from jax_xsmm._rewrite.program.interpreter import Rewriter
from jax_xsmm._rewrite.program.offers import Declined, Replacement, Site


def _compute_type(product: Node, rewriter: Rewriter) -> np.dtype:
    """`jax.nn` asks for the algorithm that bfloat16 operands have anyway."""
    is_usual = product.params["precision"] == jax.lax.DotAlgorithmPreset.BF16_BF16_F32
    return (
        BFLOAT16
        if is_usual and all(one.dtype == BFLOAT16 for one in product.inputs)
        else compute_type(product, rewriter)
    )


def _between(graph: Graph, first: Node, second: Node) -> list[Node]:
    """The first product, and the nodes that lead from it to the second."""
    found, reached = [first], set(first.outputs)
    for node in sorted(graph.ancestors(second.inputs, reached | set(first.inputs)), key=graph.positions.__getitem__):
        if reached.intersection(node.inputs):
            found.append(node)
            reached.update(node.outputs)
    return found


def _check_is_whole(graph: Graph, first: Node, second: Node, found: Replacement, types: list[np.dtype]) -> None:
    nodes = _between(graph, first, second)
    values, inside = {value for node in nodes for value in node.outputs}, {*nodes, second}
    readers = {reader for value in values for reader in graph.readers[value]} & graph.live
    if values & {*graph.returned, *found.inputs} or readers - inside:
        raise Declined("its scores or weights are also read elsewhere")
    if BFLOAT16 not in types and any(value.dtype == BFLOAT16 for value in values):
        raise Declined("it rounds its float32 scores or weights")


def _matched(node: Node, site: Site, view: View, weights: Weights, value: View) -> Replacement:
    graph, keys = site.graph, [label for label in depth_labels(node) if label in view.labels]
    scores = read_scores(graph, weights, keys)
    depth = [label - len(depth_labels(node)) for label in depth_labels(scores.product)]
    query, key = sorted(factors(scores.product, scores.view, depth), key=lambda one: keys[0] in one.labels)
    if set(keys) & set(query.labels):
        raise Declined("its queries vary along the keys")
    types = [_compute_type(product, site.rewriter) for product in (scores.product, node)]
    query, key, value = (earliest(graph, one) for one in (query, key, value))
    match = Match(
        query, key, value, View.whole(node.outputs[0]), view, keys, depth, scores, weights, jnp.promote_types(*types)
    )
    found = replacement(graph, match)
    _check_is_whole(graph, scores.product, node, found, types)
    return found


def find_attention(node: Node, site: Site) -> Replacement:
    """`jax.nn.softmax(jnp.where(mask, query @ key.T * scale + bias, -1e9)) @ value`"""
    operands, reasons = factors(node, View.whole(node.outputs[0]), depth_labels(node)), []
    if any(0 in value.shape for value in node.inputs):
        raise Declined("it is empty")
    for view, value in operands, operands[::-1]:
        try:
            weights = read_weights(site.graph, view, [part for part in view.parts if part.label < 0])
        except Declined as declined:
            reasons.append(declined)
            continue
        if not any(label < 0 for label in view.labels):
            raise Declined("it has only one key", missed="attention")
        try:
            return _matched(node, site, view, weights, value)
        except Declined as declined:
            raise Declined(str(declined), missed="attention") from None
    raise max(reasons, key=lambda declined: bool(declined.missed))
