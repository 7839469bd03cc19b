"""Which axis is which, through transposes, broadcasts and slices.

A pattern numbers the axes of one array, and follows those labels to the values that it is made from.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_xsmm._core.arguments import NATIVE_FLOATS, cast
from jax_xsmm._rewrite.graph import Graph, Node, Value

Labels = tuple[int | None, ...]

# These give their input's values. A name or a cast to varying matters to JAX, but not to what is computed.
IDENTITIES = ("copy", "pvary")
RESHAPES = ("broadcast_in_dim", "reshape", "squeeze", "transpose", *IDENTITIES)


@dataclasses.dataclass(frozen=True)
class Window:
    """Part of the axis with this label."""

    label: int
    start: int
    size: int


@dataclasses.dataclass(frozen=True)
class View:
    """A value with a label on each axis, bar those of size 1."""

    value: Value
    labels: Labels
    window: Window | None = None

    @classmethod
    def of(cls, value: Value, labels: Sequence[int | None], window: Window | None = None) -> "View":
        """A scalar takes any labels, as it does any shape in an element-wise primitive."""
        own = tuple(None if size == 1 else label for size, label in zip(value.shape, labels))
        return cls(value, own, window if window and window.label in own else None)

    @classmethod
    def whole(cls, value: Value) -> "View":
        return cls.of(value, range(len(value.shape)))

    def on(self, value: Value) -> "View":
        """The same part of an operand or a result of an element-wise primitive."""
        return View.of(value, self.labels, self.window)

    def axes(self, label: int) -> range:
        """The one with this label, or none."""
        return range(axis := self.labels.index(label), axis + 1) if label in self.labels else range(0)

    def shifted(self, value: Value, offset: int) -> "View":
        assert self.window
        return View.of(value, self.labels, dataclasses.replace(self.window, start=self.window.start + offset))

    def read(self, array: jax.Array, order: Sequence[int]) -> jax.Array:
        """The value's array with one axis for each of these labels, after any leading axes that it has gained."""
        extra = jnp.ndim(array) - len(self.labels)
        if self.window and self.window.size != array.shape[axis := extra + self.labels.index(self.window.label)]:
            array = jax.lax.slice_in_dim(array, self.window.start, self.window.start + self.window.size, axis=axis)
        return rearranged(jnp.asarray(array) if not extra + len(self.labels) else array, self.labels, order)

    def written(self, array: jax.Array, order: Sequence[int]) -> jax.Array:
        """The other way: the value's array, from one with those axes."""
        array = cast(rearranged(array, order, self.labels), self.value.dtype)
        missing = tuple(self.value.varying - jax.typeof(array).manual_axis_type.varying)
        return jax.lax.pcast(array, missing, to="varying") if missing else array


def rearranged(array: jax.Array, old: Sequence[int | None], new: Sequence[int | None]) -> jax.Array:
    """From one labelling of the last axes to another. An axis that only one of them has is of size 1."""
    extra = array.ndim - len(old)
    common = [label for label in new if label is not None and label in old]
    if dropped := [extra + axis for axis, label in enumerate(old) if label not in common]:
        array = jax.lax.squeeze(array, dropped)
    kept = [label for label in old if label in common]
    array = jax.lax.transpose(array, [*range(extra), *(extra + kept.index(label) for label in common)])
    added = [extra + axis for axis, label in enumerate(new) if label not in common]
    return jax.lax.expand_dims(array, added) if added else array


def _relabelled(source: View, target: Value) -> View | None:
    """Across a reshape that only adds or drops axes of size 1."""
    if [size for size in source.value.shape if size != 1] != [size for size in target.shape if size != 1]:
        return None
    labels = (label for size, label in zip(source.value.shape, source.labels) if size != 1)
    return View.of(target, [None if size == 1 else next(labels) for size in target.shape], source.window)


def is_rounding(node: Node) -> bool:
    return node.name == "convert_element_type" and all(one.dtype in NATIVE_FLOATS for one in node.inputs + node.outputs)


def before(view: View, node: Node) -> View | None:
    """The same elements in an input of the node that made them, if it only moves them."""
    source, params, window = node.inputs[0] if node.inputs else view.value, node.params, view.window
    axis = view.labels.index(window.label) if window else None
    match node.name:
        case "copy" | "pvary":
            return view.on(source)
        case "transpose":
            order = list(params["permutation"])
            return View.of(source, [view.labels[order.index(axis)] for axis in range(len(order))], window)
        case "broadcast_in_dim":
            return View.of(source, [view.labels[axis] for axis in params["broadcast_dimensions"]], window)
        case "squeeze" | "reshape" if node.name == "squeeze" or params["dimensions"] is None:
            return _relabelled(view, source)
        case "split" if params["axis"] == axis:
            return view.shifted(source, sum(params["sizes"][: node.outputs.index(view.value)]))
        case "slice" if axis is not None and set(params["strides"] or [1]) == {1}:
            others_whole = all(a == b for i, (a, b) in enumerate(zip(source.shape, view.value.shape)) if i != axis)
            return view.shifted(source, params["start_indices"][axis]) if others_whole else None
    return None


def origin(graph: Graph, view: View) -> View:
    """The same elements where they were computed."""
    while (node := graph.makers.get(view.value)) and (earlier := before(view, node)):
        view = earlier
    return view


def moved_by(view: View, node: Node) -> View | None:
    """The same elements in the result of a node that reads them, if it only moves them."""
    if node.name not in RESHAPES:
        return None
    if node.name == "transpose":
        later: View | None = View.of(node.outputs[0], [view.labels[axis] for axis in node.params["permutation"]])
    else:
        later = _relabelled(view, node.outputs[0])
    return later if later and before(later, node) == view else None


def after(graph: Graph, view: View) -> View:
    """The same elements, as late as their only reader just moves them."""
    while (node := graph.only_reader(view.value)) and (later := moved_by(view, node)):
        view = later
    return view
