"""Layer, RMS and group norm, with the residual and the activation that follow."""

import enum
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jax_xsmm._core.arguments import cast, present
from jax_xsmm._ops.row_norm import native, spec
from jax_xsmm._rewrite.algebra.axes import View
from jax_xsmm._rewrite.algebra.polynomial import Polynomial
from jax_xsmm._rewrite.patterns.activation import activation_after
from jax_xsmm._rewrite.patterns.norm.algebra import Layer, Normalization
from jax_xsmm._rewrite.program.offers import Declined, Replacement


class _Role(enum.IntEnum):
    """Of an axis. Any norm fits the operation once its axes are in this order."""

    GROUP = enum.auto()  # The scale and bias vary along it.
    EXAMPLE = enum.auto()
    PIXEL = enum.auto()  # It is summed over.
    CHANNEL = enum.auto()  # Both.


class _Axes(NamedTuple):
    """The labels that make up each axis of the operation, and those that it is mapped over.

    A group norm of `[N, H, W, G, C]` has `outer` H and W. With channels first, `[N, G, C, H, W]`, they are `inner`.
    """

    members: list[int]
    examples: list[int]
    outer: list[int]
    groups: list[int]
    channels: list[int]
    inner: list[int]


def _roles(algebra: Normalization, layer: Layer) -> dict[int, _Role]:
    varying = {label for view in layer.scale.atoms() + layer.bias.atoms() for label in view.labels}
    # An axis that is split into groups holds channels, whether or not they have parameters.
    merged = [{part.label for part in run} for run in algebra.x.runs]
    varying = varying.union(*(own for own in merged if own & algebra.reduced and own - algebra.reduced))
    table = {True: (_Role.PIXEL, _Role.CHANNEL), False: (_Role.EXAMPLE, _Role.GROUP)}
    roles = {label: table[label in algebra.reduced][label in varying] for label in algebra.x.labels}
    # A layer norm without parameters has its last axes for channels. An instance norm's are pixels.
    labels = list(roles)
    last = _take_last(labels, roles, _Role.PIXEL)
    if _Role.CHANNEL not in roles.values() and not (labels and roles[labels[-1]] is _Role.GROUP):
        roles |= dict.fromkeys(last, _Role.CHANNEL)
    return roles


def _take_last(labels: list[int], roles: dict[int, _Role], role: _Role) -> list[int]:
    """Removes the labels at the end that have this role, and gives them."""
    taken: list[int] = []
    while labels and roles[labels[-1]] is role:
        taken.insert(0, labels.pop())
    return taken


def _fitted(order: Sequence[int], roles: dict[int, _Role]) -> _Axes | None:
    labels = list(order)
    take = functools.partial(_take_last, labels, roles)
    inner, channels, groups = take(_Role.PIXEL), take(_Role.CHANNEL), take(_Role.GROUP)
    if not groups and [roles[label] for label in labels[-2:]] == [_Role.PIXEL, _Role.EXAMPLE]:
        groups = [labels.pop()]  # Groups that have no parameters.
    outer, examples, members = take(_Role.PIXEL), take(_Role.EXAMPLE), take(_Role.GROUP)
    return None if labels else _Axes(members, examples, outer, groups, channels, inner)


def _axes(algebra: Normalization, layer: Layer) -> _Axes:
    roles = _roles(algebra, layer)
    axes = _fitted(list(roles), roles) or _fitted(sorted(roles, key=roles.__getitem__), roles)
    assert axes, "the sorted order always fits"
    # Among convolutions, which have channels last, the transpositions on either side then cancel.
    is_among_convolutions = "conv_general_dilated" in algebra.graph.primitives
    return axes._replace(outer=axes.outer + axes.inner, inner=[]) if is_among_convolutions else axes


def match(algebra: Normalization, result: View) -> Layer:
    labels = set(algebra.x.labels)
    if 0 in algebra.axes and labels != algebra.reduced:
        raise Declined("it sums over its batch, but is no batch norm")
    layer = algebra.as_layer(result, lambda own: own != labels or labels == algebra.reduced)
    if set(_roles(algebra, layer).values()) in ({_Role.GROUP, _Role.PIXEL}, {_Role.GROUP, _Role.CHANNEL}):
        raise Declined("each row has parameters of its own")
    return layer


def replacement(algebra: Normalization, layer: Layer) -> Replacement:
    axes, views = _axes(algebra, layer), algebra.operands(layer)
    activation, result = activation_after(algebra.graph, layer.result)
    mapped, channels = [axes.members] * bool(axes.members), axes.groups + axes.channels
    order = [*mapped, axes.examples, axes.outer, channels, axes.inner]
    kind = "rms" if not algebra.centred else "group" if axes.outer + axes.groups + axes.inner else "layer"
    groups = math.prod(algebra.shape[label] for label in axes.groups)
    norm = spec.Norm(f"{kind}_norm", groups, activation, layer.epsilon)

    def function(*arrays: jax.Array) -> list[jax.Array]:
        given = dict(zip(views, arrays))
        x = algebra.x.read(given[algebra.x], order)

        def per_channel(polynomial: Polynomial) -> jax.Array | None:
            array = algebra.parameter(polynomial, given, axes.members + channels)
            return None if array is None else array.reshape(*x.shape[: len(mapped)], x.shape[-2])

        operands = present(
            x=cast(x, algebra.dtype),
            scale=None if layer.scale == Polynomial.of(1) else per_channel(layer.scale),
            bias=per_channel(layer.bias),
            residual=layer.residual.read(given[layer.residual], order) if layer.residual else None,
        )
        evaluate: Any = functools.partial(native.evaluate, norm)
        return [result.written((jax.vmap(evaluate) if mapped else evaluate)(operands), order)]

    last = result.axes([label for run in axes for label in run][-1:])
    return Replacement([view.value for view in views], [result.value], function, channels=last).on_any_mesh()
