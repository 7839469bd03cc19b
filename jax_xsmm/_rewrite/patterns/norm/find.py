"""Normalisation by an array's own statistics, found from its square root."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jax_xsmm._core.arguments import FLOAT32, NATIVE_FLOATS
from jax_xsmm._rewrite.algebra.axes import View, is_rounding, reshaped
from jax_xsmm._rewrite.patterns.norm import batch, rows
from jax_xsmm._rewrite.patterns.norm.algebra import AFFINE, LONGEST, PRIMITIVES, ROOTS, Layer, Normalization, source_of
from jax_xsmm._rewrite.program.graph import Graph, Node, Value, size_of
from jax_xsmm._rewrite.program.offers import Declined, Replacement, Site

_NEAREST_SUMS = 3


class _Found(NamedTuple):
    layer: Layer
    replacement: Callable[[Normalization, Layer], Replacement]


def _nearest_sums(graph: Graph, root: Node) -> list[Node]:
    pending, seen, sums = list(root.inputs), set[Node](), list[Node]()
    while pending and len(seen) < LONGEST and len(sums) < _NEAREST_SUMS:
        if (node := graph.makers.get(pending.pop(0))) and node.name in PRIMITIVES and node not in seen:
            seen.add(node)
            pending += node.inputs if node.name not in ROOTS else ()
            sums += [node] * (node.name == "reduce_sum")
    return sums


def _base_of_square(graph: Graph, value: Value) -> Value | None:
    if (node := graph.makers.get(value)) is None:
        return None
    if is_rounding(node) or node.name == "name":  # A sum widens its terms.
        return _base_of_square(graph, node.inputs[0])
    is_power = node.name == "square" or node.name == "integer_pow" and node.params["y"] == 2
    return node.inputs[0] if is_power or node.name == "mul" and node.inputs[0] is node.inputs[1] else None


def _guesses(graph: Graph, root: Node) -> Iterator[tuple[Value, Sequence[int], bool]]:
    """What may be normalised, along which axes, and whether about its mean.

    A layer norm is also an RMS norm of the centred values, so those come last.
    """
    sums = [(node.inputs[0], node.params["axes"]) for node in _nearest_sums(graph, root)]
    if len(sums) > 1:
        for summand, axes in sorted(sums, key=lambda one: _base_of_square(graph, one[0]) is not None):
            yield summand, axes, True
    for summand, axes in sums[:1]:
        if base := _base_of_square(graph, summand):
            yield base, axes, False


def _is_only_for(graph: Graph, value: Value, later: Value) -> bool:
    while value is not later:
        if (reader := graph.only_reader(value)) is None or reader.name not in AFFINE:
            return False
        value = reader.outputs[0]
    return True


def _results(root: Node, site: Site, algebra: Normalization) -> Iterator[View]:
    """The values after the root that are shaped like x. A name on one of them ends the search, so that it is kept."""
    for node in site.graph.descendants(root.outputs[0], AFFINE | {"integer_pow", "name"}, LONGEST // 4):
        y = node.outputs[0]
        if result := reshaped(algebra.x, y):
            if node.name == "name":
                return
            if y.dtype == algebra.dtype and y not in site.covered:
                yield result


def _longest(root: Node, site: Site, algebra: Normalization, reasons: list[str]) -> _Found | None:
    found = None
    for result in _results(root, site, algebra):
        # What another node reads would be computed twice.
        if found and not _is_only_for(site.graph, found.layer.result.value, result.value):
            continue
        for kind in [batch, rows] if batch.suits(algebra) else [rows]:
            try:
                found = _Found(kind.match(algebra, result), kind.replacement)
                break
            except Declined as declined:
                reasons.append(str(declined))
    return found


def find_norm(root: Node, site: Site) -> Replacement:
    """`(x - x.mean(axes)) * lax.rsqrt(x.var(axes) + 1e-5) * scale + bias`"""
    reasons: list[str] = []
    for summand, axes, centred in _guesses(site.graph, root):
        own_type = source_of(site.graph, summand).value.dtype
        if own_type not in NATIVE_FLOATS:
            reasons.append(f"the kernels have no {own_type}")
        elif 0 not in summand.shape and 1 < size_of(summand.shape[axis] for axis in axes) < 2**31:
            for dtype in dict.fromkeys([own_type, FLOAT32]):
                algebra = Normalization(site.graph, summand, axes, centred, dtype)
                if found := _longest(root, site, algebra, reasons):
                    return found.replacement(algebra, found.layer)
    raise Declined(reasons[0], missed="norm") if reasons else Declined("it normalises nothing")
