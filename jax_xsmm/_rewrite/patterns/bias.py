"""The bias that follows a product."""

from collections.abc import Collection

from jax_xsmm._rewrite.interpreter import Site
from jax_xsmm._rewrite.layout import View, after, origin
from jax_xsmm._rewrite.patterns.activation import is_taken


def bias_after(site: Site, sums: View, labels: Collection[int]) -> tuple[View, View] | None:
    """The bias, which varies along no other axes than these, and the sum."""
    node = site.graph.only_reader(sums.value)
    if not node or node.name != "add" or node.outputs[0].shape != sums.value.shape:
        return None
    others = [value for value in node.inputs if value is not sums.value]
    bias = origin(site.graph, sums.on(others[0])) if others else None
    if bias is None or not set(bias.labels) <= {None, *labels}:
        return None
    result = sums.on(node.outputs[0])
    is_free = result.value not in site.replaced and not is_taken(site, after(site.graph, result))
    return (bias, result) if is_free else None
