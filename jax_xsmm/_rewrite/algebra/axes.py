"""Which axis is which, through transposes, broadcasts, reshapes and slices.

A pattern numbers the axes of one array, and follows those labels to other values. Label `[6, 4]` with 0 and 1. Then

    its transpose has the axes            (1), (0)
    its reshape to [24] has               (0, 1)
    its reshape to [2, 3, 4] has          (0 in steps of 3), (0), (1)
    a bias [1, 4] that is added has       (), (1)
    the [6, 12] that it is cut from has   (0), (1 from 8 on)

Each of those is a `View`. It gives its array with the labels in any order, so patterns never transpose by hand.
"""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_xsmm._core.arguments import NATIVE_FLOATS, Shape, cast
from jax_xsmm._rewrite.program.graph import Graph, Node, Value

# These give their input's values. A cast to varying matters to JAX, but not to what is computed.
IDENTITIES = ("copy", "pvary")
RESHAPES = ("broadcast_in_dim", "reshape", "squeeze", "transpose", *IDENTITIES)


class Part(NamedTuple):
    """A labelled axis, or a piece that a reshape has split off it."""

    label: int
    size: int
    full_size: int  # Of the labelled axis.
    step: int = 1  # Along the labelled axis.
    start: int = 0  # Along the value's axis, if that has more than this part.


Run = tuple[Part, ...]  # What one axis of a value holds, the outermost first. An axis of size 1 holds nothing.
Order = Sequence[int | Sequence[int]]  # For each axis of an array, its label or the labels that it merges.


def _size(run: Sequence[Part]) -> int:
    return math.prod(part.size for part in run)


@dataclasses.dataclass(frozen=True)
class View:
    """A value with labelled axes."""

    value: Value
    runs: tuple[Run, ...]

    @classmethod
    def whole(cls, value: Value) -> "View":
        """Each axis is labelled with its position."""
        runs = (() if size == 1 else (Part(axis, size, size),) for axis, size in enumerate(value.shape))
        return cls(value, tuple(runs))

    def on(self, value: Value, runs: Sequence[Run] | None = None) -> "View":
        """The same elements of an operand or a result of an element-wise primitive, which may be broadcast."""
        pairs = zip(value.shape, self.runs if runs is None else runs)
        return View(value, tuple(() if size == 1 else run for size, run in pairs))

    @property
    def parts(self) -> list[Part]:
        return [part for run in self.runs for part in run]

    @property
    def labels(self) -> list[int]:
        """Those that it varies along, in order."""
        return list(dict.fromkeys(part.label for part in self.parts))

    @property
    def size(self) -> int:
        return _size(self.parts)

    @property
    def is_slice(self) -> bool:
        """Whether the value has other elements too."""
        return any(_size(run) != size for run, size in zip(self.runs, self.value.shape))

    def axes(self, labels: Collection[int]) -> range:
        """The axes that hold these labels. None, if others lie between them."""
        own = [axis for axis, run in enumerate(self.runs) if any(part.label in labels for part in run)]
        span = range(own[0], own[-1] + 1) if own else range(0)
        return span if all(axis in own or not self.runs[axis] for axis in span) else range(0)

    def with_part(self, old: Part, new: Part) -> "View":
        return View(self.value, tuple(tuple(new if part == old else part for part in run) for run in self.runs))

    def read(self, array: jax.Array, order: Order) -> jax.Array:
        """The value's array with these axes, after any leading ones that it has gained. Absent labels have size 1."""
        array, extra = jnp.asarray(array), jnp.ndim(array) - len(self.runs)
        for axis, run in enumerate(self.runs, extra):
            if _size(run) != array.shape[axis]:
                array = jax.lax.slice_in_dim(array, run[0].start, run[0].start + run[0].size, axis=axis)
        leading, (parts, sizes, permutation) = array.shape[:extra], self._sorting(order)
        array = array.reshape(*leading, *sizes).transpose(*range(extra), *(extra + axis for axis in permutation))
        full = {part.label: part.full_size for part in parts}
        if self.size != math.prod(full.values()):
            own, repeated = _gaps(parts)
            array = jnp.broadcast_to(array.reshape(*leading, *own), (*leading, *repeated))
        return array.reshape((*leading, *(math.prod(full.get(label, 1) for label in run) for run in _runs_of(order))))

    def written(self, array: jax.Array, order: Order) -> jax.Array:
        """The other way: the value's array, from one with those axes."""
        extra = array.ndim - len(order)
        leading, (_, sizes, permutation) = array.shape[:extra], self._sorting(order)
        array = array.reshape(*leading, *(sizes[axis] for axis in permutation))
        array = array.transpose(*range(extra), *(extra + permutation.index(axis) for axis in range(len(sizes))))
        array = cast(array.reshape(*leading, *self.value.shape), self.value.dtype)
        missing = tuple(self.value.varying - jax.typeof(array).manual_axis_type.varying)
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    def _sorting(self, order: Order) -> tuple[list[Part], list[int], list[int]]:
        """The parts in this order, and the shape and the transposition that put them so.

        Axes are split only if they must be, so that XLA cancels the transpositions of neighbouring layers.
        """
        labels = [label for run in _runs_of(order) for label in run]
        parts = sorted(self.parts, key=lambda part: (labels.index(part.label), -part.step))
        runs: Sequence[Run] = self.runs
        if any(tuple(parts[parts.index(run[0]) :][: len(run)]) != run for run in runs if run):
            runs = [(part,) for part in self.parts]
        moved = iter(
            sorted((axis for axis, run in enumerate(runs) if run), key=lambda axis: parts.index(runs[axis][0]))
        )
        return parts, list(map(_size, runs)), [next(moved) if run else axis for axis, run in enumerate(runs)]


def _runs_of(order: Order) -> list[Sequence[int]]:
    return [[entry] if isinstance(entry, int) else entry for entry in order]


def _gaps(parts: Sequence[Part]) -> tuple[list[int], list[int]]:
    """For sorted parts that are only some of their axes: their shape with room for the others, and that of all."""
    own, full = [], []
    for label in dict.fromkeys(part.label for part in parts):
        pieces = [part for part in parts if part.label == label]
        for outer, part in zip([pieces[0].full_size, *(piece.step for piece in pieces)], pieces):
            own += [1, part.size]
            full += [outer // (part.size * part.step), part.size]
        own, full = [*own, 1], [*full, pieces[-1].step]
    return own, full


def grouped(parts: Sequence[Part], shape: Shape) -> tuple[Run, ...] | None:
    """These parts as the axes of this shape, if they can be split and merged so."""
    remaining, runs = list(parts), list[Run]()
    for size in reversed(shape):
        run: list[Part] = []
        while size != 1:
            if not remaining or size == 0 or remaining[-1].size == 0:
                return None
            part = remaining.pop()
            if size % part.size != 0:
                if not isinstance(size, int) or part.size % size != 0:
                    return None
                remaining.append(part._replace(size=part.size // size, step=part.step * size))
                part = part._replace(size=size)
            size //= part.size
            if run and (part.label, part.step) == (run[0].label, run[0].step * run[0].size):
                run[0] = run[0]._replace(size=run[0].size * part.size)
            else:
                run.insert(0, part)
        runs.insert(0, tuple(run))
    return None if remaining else tuple(runs)


def reshaped(view: View, target: Value) -> View | None:
    """The same elements, in the same order, in a value of another shape."""
    if [size for size in view.value.shape if size != 1] == [size for size in target.shape if size != 1]:
        runs = filter(None, view.runs)
        return View(target, tuple(() if size == 1 else next(runs) for size in target.shape))
    regrouped = None if view.is_slice else grouped(view.parts, target.shape)
    return None if regrouped is None else View(target, regrouped)


def _uncut(view: View, source: Value, starts: Sequence[int]) -> View | None:
    runs = list(view.runs)
    for axis, start in enumerate(starts):
        if source.shape[axis] != view.value.shape[axis]:
            if len(runs[axis]) != 1:
                return None
            runs[axis] = (runs[axis][0]._replace(start=runs[axis][0].start + start),)
    return View(source, tuple(runs))


def is_rounding(node: Node) -> bool:
    return node.name == "convert_element_type" and all(one.dtype in NATIVE_FLOATS for one in node.inputs + node.outputs)


def in_operand(view: View, node: Node) -> View | None:
    """The same elements in the operand of the node that made them, if it only moves them."""
    source, params = node.inputs[0] if node.inputs else view.value, node.params
    match node.name:
        case "copy" | "pvary":
            return view.on(source)
        case "transpose":
            order = list(params["permutation"])
            return view.on(source, [view.runs[order.index(axis)] for axis in range(len(order))])
        case "broadcast_in_dim":
            return view.on(source, [view.runs[axis] for axis in params["broadcast_dimensions"]])
        case "squeeze" | "reshape" if node.name == "squeeze" or params["dimensions"] is None:
            return reshaped(view, source)
        case "split":
            start = sum(params["sizes"][: node.outputs.index(view.value)])
            return _uncut(view, source, [start] * len(source.shape))
        case "slice" if set(params["strides"] or [1]) == {1}:
            return _uncut(view, source, params["start_indices"])
    return None


def in_result(view: View, node: Node) -> View | None:
    """The same elements in the result of a node that reads them, if it only moves them."""
    if node.name not in RESHAPES:
        return None
    if node.name == "transpose":
        later: View | None = view.on(node.outputs[0], [view.runs[axis] for axis in node.params["permutation"]])
    else:
        later = reshaped(view, node.outputs[0])
    return later if later and in_operand(later, node) == view else None


def earliest(graph: Graph, view: View, through: Collection[str] | None = None) -> View:
    """The same elements where they were computed, or as far back as primitives of these names lead."""
    while (
        (node := graph.makers.get(view.value))
        and (not through or node.name in through)
        and (earlier := in_operand(view, node))
    ):
        view = earlier
    return view


def latest(graph: Graph, view: View) -> View:
    """The same elements, as late as their only reader just moves them."""
    while (node := graph.only_reader(view.value)) and (later := in_result(view, node)):
        view = later
    return view


def factors(product: Node, result: View, depth: Sequence[int]) -> list[View]:
    """The two operands of a `dot_general`. `depth` has a label for each contraction axis."""
    contracted, batch = product.params["dimension_numbers"]
    free, views = iter(result.runs[len(batch[0]) :]), []
    for value, own_contracted, own_batch in zip(product.inputs, contracted, batch):
        runs: dict[int, Any] = dict(zip(own_batch, result.runs))
        for axis, label in zip(own_contracted, depth, strict=True):
            runs[axis] = (Part(label, value.shape[axis], value.shape[axis]),)
        views.append(result.on(value, [runs[axis] if axis in runs else next(free) for axis in range(len(value.shape))]))
    return views


def depth_labels(product: Node) -> range:
    """Labels for a product's contraction axes that no whole view has."""
    return range(-len(product.params["dimension_numbers"][0][0]), 0)


def terms(reduction: Node, result: View, along: Sequence[Part]) -> View | None:
    """The operand of a reduction, if the axes that it reduces can be these parts."""
    (operand,), axes = reduction.inputs, sorted(reduction.params["axes"])
    reduced = grouped(along, [operand.shape[axis] for axis in axes])  # type: ignore[arg-type]
    if reduced is None or any(part.label in result.labels for part in along):
        return None
    runs = {True: iter(reduced), False: iter(result.runs)}
    return View(operand, tuple(next(runs[axis in axes]) for axis in range(len(operand.shape))))
