"""Layer, RMS and group norm, with the residual and the activation that follow."""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jax_xsmm._core.arguments import cast, present
from jax_xsmm._core.sharding import on_auto_axes
from jax_xsmm._ops.row_norm import native, spec
from jax_xsmm._rewrite.interpreter import Replacement
from jax_xsmm._rewrite.layout import View
from jax_xsmm._rewrite.patterns.activation import activation_after
from jax_xsmm._rewrite.patterns.norm.algebra import Layer, Normalization, labels_of, parts_of
from jax_xsmm._rewrite.polynomial import Polynomial


class _Runs(NamedTuple):
    """The labels that make up each axis of the operation, and those that it is mapped over."""

    members: list[int]
    examples: list[int]
    outer: list[int]
    groups: list[int]
    channels: list[int]
    inner: list[int]


def _roles(algebra: Normalization, layer: Layer) -> str:
    """A letter for each axis: "r" if it is reduced and "k" if kept, and a capital if the parameters have it."""
    varying = {label for view in layer.scale.atoms() + layer.bias.atoms() for label in labels_of(view)}
    # An axis that is split into groups holds channels, whether or not they have parameters.
    merged = [set(parts_of(label)) for label in algebra.x.labels]
    varying = varying.union(*(own for own in merged if own & algebra.reduced and own - algebra.reduced))
    letters = {label: "r" if label in algebra.reduced else "k" for label in labels_of(algebra.x)}
    roles = "".join(letter.upper() if label in varying else letter for label, letter in letters.items())
    return roles if "R" in roles else re.sub("(?<![Kr])r+$", lambda last: last[0].upper(), roles)


def match(algebra: Normalization, result: View) -> Layer | None:
    labels = set(labels_of(algebra.x))
    if 0 in algebra.axes and labels != algebra.reduced:
        return None
    layer = algebra.as_layer(result, lambda own: own != labels or labels == algebra.reduced)
    roles = set(_roles(algebra, layer)) if layer else set()
    return None if roles in ({"K", "r"}, {"K", "R"}) else layer  # Each row would have parameters of its own.


def _runs(algebra: Normalization, layer: Layer) -> _Runs:
    roles = dict(zip(labels_of(algebra.x), _roles(algebra, layer)))
    for order in list(roles), sorted(roles, key=lambda label: "KkrR".index(roles[label])):
        if found := re.fullmatch("(K*?)(k*)(r*)(K*|k)(R*)(r*)", "".join(map(roles.__getitem__, order))):
            break
    assert found, "the sorted order always fits"
    runs = _Runs(*(order[slice(*found.span(group))] for group in range(1, 7)))
    # Among convolutions, which have channels last, the transpositions on either side then cancel.
    is_among_convolutions = "conv_general_dilated" in algebra.graph.primitives
    return runs._replace(outer=runs.outer + runs.inner, inner=[]) if is_among_convolutions else runs


def replacement(algebra: Normalization, layer: Layer) -> Replacement:
    runs, views = _runs(algebra, layer), algebra.operands(layer)
    activation, result = activation_after(algebra.graph, layer.result)
    order = [label for run in runs for label in run]
    members, examples, outer, groups, width, inner = (math.prod(algebra.shape[label] for label in run) for run in runs)
    name = (
        "rms_norm" if not algebra.centred else "group_norm" if runs.outer + runs.groups + runs.inner else "layer_norm"
    )
    norm, mapped = spec.Norm(name, groups, activation, layer.epsilon), [members] * bool(runs.members)

    def function(arrays: Sequence[jax.Array]) -> list[jax.Array]:
        given = dict(zip(views, arrays))

        def full(view: View) -> jax.Array:
            return algebra.read(view, given[view], order).reshape(*mapped, examples, outer, groups * width, inner)

        def per_channel(polynomial: Polynomial) -> jax.Array | None:
            array = algebra.parameter(polynomial, given, runs.members + runs.groups + runs.channels)
            return None if array is None else array.reshape(*mapped, groups * width)

        operands = present(
            x=cast(full(algebra.x), algebra.dtype),
            scale=None if layer.scale == Polynomial.of(1) else per_channel(layer.scale),
            bias=per_channel(layer.bias),
            residual=full(layer.residual) if layer.residual else None,
        )
        evaluate: Any = functools.partial(native.evaluate, norm)
        y = (jax.vmap(evaluate) if mapped else evaluate)(operands)
        return [algebra.written(result, y.reshape([algebra.shape[label] for label in order]), order)]

    specs, last = [result.value.aval.sharding.spec], algebra.channel_axes(result, order[-1])
    return Replacement(
        [view.value for view in views], [result.value], lambda *arrays: on_auto_axes(function, arrays, specs), (), last
    )
