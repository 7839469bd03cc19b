"""Comparisons of positions, as limits along one axis.

`jnp.tril` has `row + 0 >= column`. Along the columns that is "below `row + 1`", which needs no square array.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_xsmm._rewrite.algebra.axes import View, earliest
from jax_xsmm._rewrite.algebra.constants import Mask, constant
from jax_xsmm._rewrite.program.graph import Graph, size_of

FAR = 2**29  # Beyond every position, and int32 holds the sum of three.
_DEEPEST = 8


class Limit(NamedTuple):
    """Positions are below, or else at least, `offset` plus the integers of `view`."""

    is_end: bool
    offset: np.ndarray  # With an axis for each label.
    view: View | None = None


class _Ramp(NamedTuple):
    """`slope * position + offset`, in whole numbers."""

    slope: int
    offset: np.ndarray

    def plus(self, other: "_Ramp", sign: int) -> "_Ramp":
        return _Ramp(self.slope + sign * other.slope, self.offset + sign * other.offset)


@dataclasses.dataclass(frozen=True)
class Positions:
    """Along the last of these labels, which has this size."""

    graph: Graph
    labels: Sequence[int]
    size: int

    def limits(self, condition: Mask) -> list[Limit] | None:
        """Those that together mean the same."""
        view = earliest(self.graph, condition.flags)
        if (node := self.graph.makers.get(view.value)) is None or node.name not in ("lt", "le", "gt", "ge"):
            return None
        # As `low + margin <= high`.
        low, high = (earliest(self.graph, view.on(one)) for one in node.inputs)
        low, high = (low, high) if node.name.startswith("l") == condition.when else (high, low)
        margin = int(node.name.endswith("t") == condition.when)
        if (absolute := self.graph.makers.get(low.value)) and absolute.name == "abs":
            limits = [self._limit(low.on(absolute.inputs[0]), sign, margin, high) for sign in (1, -1)]
        else:
            limits = [self._limit(low, 1, margin, high)]
        return None if None in limits else list(filter(None, limits))

    def _limit(self, low: View, sign: int, margin: int, high: View) -> Limit | None:
        """For `sign * low + margin <= high`. One side may be integers that do not vary along the positions."""
        left, right = self._ramp(low), self._ramp(high)
        given = low if left is None else high if right is None else None
        if (
            left is right is None
            or given
            and (self.labels[-1] in given.labels or not jnp.issubdtype(given.value.dtype, jnp.integer))
        ):
            return None
        zero = _Ramp(0, np.zeros([1] * len(self.labels), np.int64))
        slope, offset = zero.plus(left or zero, sign).plus(right or zero, -1)
        if abs(slope) != 1 or given and (slope != (1 if given is high else -sign) or np.abs(offset).max() >= FAR):
            return None
        offset = np.clip(1 - margin - offset if slope > 0 else offset + margin, -FAR, FAR)
        return Limit(slope > 0, offset.astype(np.int32), given)

    def _ramp(self, view: View, depth: int = _DEEPEST) -> _Ramp | None:
        """None unless the value's type holds each of its numbers exactly."""
        view, dtype = earliest(self.graph, view), view.value.dtype
        if jnp.issubdtype(dtype, jnp.integer):
            least, most = max(-int(jnp.iinfo(dtype).max), int(jnp.iinfo(dtype).min)), int(jnp.iinfo(dtype).max)
        elif jnp.issubdtype(dtype, jnp.floating):
            least, most = -(2 ** jnp.finfo(dtype).nmant), 2 ** jnp.finfo(dtype).nmant
        else:
            return None
        if not depth or size_of(view.value.shape) == np.inf or (ramp := self._unchecked(view, depth)) is None:
            return None
        ends = [
            int(one) + step
            for one in (ramp.offset.min(), ramp.offset.max())
            for step in (0, ramp.slope * (self.size - 1))
        ]
        return ramp if max(least, -(2**52)) <= min(ends) and max(ends) <= min(most, 2**52) else None

    def _unchecked(self, view: View, depth: int) -> _Ramp | None:
        node, known = self.graph.makers.get(view.value), view.value.known
        if (number := constant(self.graph, view.value)) is not None:
            return self._fitted(np.full([1] * len(self.labels), number))
        if known is not None and not isinstance(known, jax.core.Tracer) and len(view.labels) == 1:
            return self._fitted(np.asarray(known)[tuple(self._indices(view, axis) for axis in range(len(view.runs)))])
        if node is None:
            return None
        if node.name == "iota":
            return self._fitted(self._indices(view, node.params["dimension"]))
        if node.name == "cumsum" and not node.params["reverse"] and constant(self.graph, node.inputs[0]) == 1:
            return self._fitted(self._indices(view, node.params["axis"]) + 1)
        if node.name not in ("add", "sub", "convert_element_type"):
            return None
        first, *others = (self._ramp(view.on(one), depth - 1) for one in node.inputs)
        if not others or first is None:
            return first
        return others[0] and first.plus(others[0], 1 if node.name == "add" else -1)

    def _indices(self, view: View, axis: int) -> np.ndarray:
        """Along one axis of the value, with an axis for each label."""
        indices, run = np.zeros([1] * len(self.labels), np.int64), view.runs[axis]
        for part in run:
            own = np.arange(part.full_size).reshape([-1 if label == part.label else 1 for label in self.labels])
            indices = indices * part.size + own // part.step % part.size
        return indices + (run[0].start if run else 0)

    def _fitted(self, numbers: np.ndarray) -> _Ramp | None:
        numbers = numbers.astype(np.float64)
        if not (np.abs(numbers) <= 2**52).all() or (numbers % 1).any():
            return None
        whole = numbers.astype(np.int64)
        slope = int(whole[..., 1].flat[0] - whole.flat[0]) if whole.shape[-1] > 1 else 0
        return _Ramp(slope, whole[..., :1]) if (np.diff(whole) == slope).all() else None
