"""Runs matched attention as the operation."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_xsmm._core.arguments import FLOAT32, Arrays, cast, present, saturated_int32, total
from jax_xsmm._core.machine import always_native
from jax_xsmm._ops.attention import native, spec
from jax_xsmm._rewrite.algebra.axes import Part, View
from jax_xsmm._rewrite.algebra.choices import Conditions
from jax_xsmm._rewrite.algebra.positions import FAR, Limit, Positions
from jax_xsmm._rewrite.patterns.attention.scores import Scores
from jax_xsmm._rewrite.patterns.attention.weights import Weights
from jax_xsmm._rewrite.program.graph import Graph, Value, size_of
from jax_xsmm._rewrite.program.offers import Declined, Replacement

Labels = list[int]

# Below these, a head is over before its operands are packed. The last is for a layer that has only one.
_LEAST_KEYS, _LEAST_PAIRS, _LEAST_QUERIES = 16, 256, 4
_HEAD_SIZES = range(4, 257)  # Wider heads' blocks leave the cache.


@dataclasses.dataclass(frozen=True)
class Match:
    """The result's axes have their positions for labels."""

    query: View
    key: View
    value: View
    result: View
    pairs: View  # The weights, which have every label of a query or a key.
    keys: Labels
    depth: Labels
    scores: Scores
    weights: Weights
    compute: np.dtype


class _Axes:
    """Which labels make each of the operation's axes."""

    def __init__(self, match: Match) -> None:
        self.sizes = {
            part.label: part.full_size
            for view in (match.query, match.key, match.value, match.pairs)
            for part in view.parts
        }
        rows = [
            label for label in dict.fromkeys(match.query.labels + match.pairs.labels) if label in match.result.labels
        ]
        paired = [label for label in rows if label in match.key.labels + match.value.labels]
        masked = {label for one in match.scores.open for label in one.flags.labels}
        own = [label for label in rows if label not in paired]
        self.queries = sorted(own, key=lambda label: (label in masked, self.size_of([label])))[-1:]
        group = [label for label in own if label not in self.queries]
        has_heads = len(paired) > 1 or group or rows[:1] != paired
        self.examples, self.key_heads = (paired[:-1], paired[-1:]) if has_heads else (paired, [])
        self.heads, self.keys = self.key_heads + group, match.keys
        self.width = [label for label in match.result.labels if label not in rows]

    def size_of(self, labels: Labels) -> float:
        return size_of(self.sizes.get(label, 1) for label in labels)

    def groups(self, *last: Labels) -> list[Labels]:
        return [*([label] for label in self.examples), *last]

    @property
    def labels(self) -> Labels:
        return self.examples + self.heads + self.queries + self.keys

    def table(self, array: jax.Array) -> jax.Array:
        """From an axis for each label to the operation's. One that it does not vary along keeps the size 1."""
        own, groups = dict(zip(self.labels, array.shape, strict=True)), self.groups(self.heads, self.queries, self.keys)
        varies = [any(own[label] != 1 for label in group) for group in groups]
        return _merged(
            array, [[self.sizes[label] if flag else 1 for label in group] for group, flag in zip(groups, varies)]
        )

    def heads_of(self, view: View, array: jax.Array, *last: Labels) -> jax.Array:
        """With all the labels of these groups, also those that it does not vary along."""
        sizes = self.sizes | {part.label: part.full_size for part in view.parts}
        groups = [[label for label in group if label in sizes] for group in self.groups(*last)]
        if set(labels := sum(groups, [])) <= set(view.labels):  # In one step, so that the operation sees how it lies.
            return view.read(array, groups)
        return _merged(view.read(array, labels), [[sizes[label] for label in group] for group in groups])


def _merged(array: jax.Array, sizes: Sequence[list[int]]) -> jax.Array:
    return jnp.broadcast_to(array, sum(sizes, [])).reshape(*map(math.prod, sizes))


def _without_repeats(key: View, value: View, labels: Labels) -> tuple[View, View]:
    """Key heads that are repeated for their groups, as they were before."""
    own, other = ([part for part in view.parts if part.label in labels] for view in (key, value))
    if len(own) == len(other) == 1 and own[0][:4] == other[0][:4] and own[0].size * own[0].step == own[0].full_size:
        key, value = (
            view.with_part(part, Part(part.label, part.size, part.size, start=part.start))
            for view, part in ((key, own[0]), (value, other[0]))
        )
    return key, value


class _Call:
    def __init__(self, graph: Graph, match: Match) -> None:
        self._match, self.axes = match, _Axes(match)
        self._key, self._value = _without_repeats(match.key, match.value, self.axes.key_heads)
        shut, kept = match.scores.open, match.weights.kept
        self._drops_shut = bool(shut) and set(shut) <= set(kept)
        self._kept = tuple(one for one in kept if not (self._drops_shut and one in shut))

        size = self.axes.sizes[match.keys[0]]
        has_positions = len(match.keys) == 1 and size_of(self.axes.sizes.values()) < math.inf and size < FAR
        positions = Positions(graph, self.axes.labels, size)
        limits = {one: positions.limits(one) if has_positions else None for one in shut}
        self._limits: list[Limit] = [limit for own in limits.values() for limit in own or ()]
        others = [one for one, own in limits.items() if own is None]
        self._of_queries = tuple(one for one in others if not set(one.flags.labels) & set(match.keys))
        self._of_pairs = tuple(one for one in others if one not in self._of_queries)

    @property
    def inputs(self) -> list[Value]:
        match, conditions = self._match, self._kept + self._of_queries + self._of_pairs
        views = [match.query, match.key, match.value, *match.scores.multipliers, *match.scores.divisors]
        views += [term.view for term in match.scores.biases] + [one.flags for one in conditions]
        return list(dict.fromkeys(view.value for view in views + [one.view for one in self._limits if one.view]))

    def _all(self, conditions: Conditions, given: Mapping[Value, jax.Array]) -> jax.Array | None:
        flags = [(one.flags.read(given[one.flags.value], self.axes.labels) != 0) == one.when for one in conditions]
        return functools.reduce(jnp.logical_and, flags) if flags else None

    def _bounds(self, given: Mapping[Value, jax.Array]) -> jax.Array | None:
        if not self._limits and not self._of_queries:
            return None
        first = jnp.zeros([1] * len(self.axes.labels), np.int32)
        end = first + np.iinfo(np.int32).max
        for is_end, offset, view in self._limits:
            limit = offset + (
                saturated_int32(view.read(given[view.value], self.axes.labels)).clip(-2 * FAR, 2 * FAR) if view else 0
            )
            first, end = (first, jnp.minimum(end, limit)) if is_end else (jnp.maximum(first, limit), end)
        if (is_real := self._all(self._of_queries, given)) is not None:
            end = jnp.where(is_real, end, 0)
        return jnp.concatenate([self.axes.table(one) for one in jnp.broadcast_arrays(first, end)], -1)

    def _operands(self, given: Mapping[Value, jax.Array]) -> Arrays:
        match, axes, scores = self._match, self.axes, self._match.scores

        def floats(view: View) -> jax.Array:
            return cast(view.read(given[view.value], axes.labels), FLOAT32)

        query = axes.heads_of(match.query, given[match.query.value], axes.queries, axes.heads, match.depth)
        for view in scores.multipliers:
            query = cast(query, FLOAT32) * axes.table(floats(view)).swapaxes(-3, -2)
        for view in scores.divisors:
            query = cast(query, FLOAT32) / axes.table(floats(view)).swapaxes(-3, -2)
        tables = present(
            bias=total(*(floats(view) if factor == 1 else floats(view) * factor for view, factor in scores.biases)),
            mask=self._all(self._of_pairs, given),
            keep=self._all(self._kept, given),
        )
        return present(
            query=query,
            key=axes.heads_of(self._key, given[match.key.value], axes.keys, axes.key_heads, match.depth),
            value=axes.heads_of(self._value, given[match.value.value], axes.keys, axes.key_heads, axes.width),
            bounds=self._bounds(given),
            **{name: axes.table(array) for name, array in tables.items()},
        )

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        match, axes, scores, gain = self._match, self.axes, self._match.scores, self._match.weights.gain
        drops = self._drops_shut or bool(self._kept)
        with np.errstate(over="ignore"):
            fill = float(np.float32(scores.fill))
        scoring = spec.Scoring(
            match.compute,
            match.result.value.dtype,
            scores.scale,
            fill,
            scores.shutting,
            self._drops_shut,
            gain if drops else 1.0,
        )
        y = spec.over_batch(native.evaluate, scoring, self._operands(dict(zip(self.inputs, arrays))))
        return [
            match.result.written(
                y if drops or gain == 1 else y * gain, axes.groups(axes.queries, axes.heads, axes.width)
            )
        ]


def _check_pays(axes: _Axes, depth: Labels) -> None:
    keys, queries, group = map(axes.size_of, (axes.keys, axes.queries, axes.heads[len(axes.key_heads) :]))
    if keys < _LEAST_KEYS or keys * queries * group < _LEAST_PAIRS or not axes.heads and queries < _LEAST_QUERIES:
        raise Declined("its heads have too few queries or keys to gain")
    if not all(axes.size_of(labels) in _HEAD_SIZES for labels in (depth, axes.width)):
        raise Declined("its heads are too narrow or too wide to gain")


def replacement(graph: Graph, match: Match) -> Replacement:
    call = _Call(graph, match)
    if not always_native.value:
        _check_pays(call.axes, match.depth)
    for view in match.query, match.key, match.value:
        sharded = {part.label for run, own in zip(view.runs, view.value.aval.sharding.spec) if own for part in run}
        if sharded - set(call.axes.examples[:1]):
            raise Declined("XLA divides it among the devices")
    return Replacement(call.inputs, [match.result.value], call).on_any_mesh()
