"""A loop's next states as polynomials in gates, products and the old states. Labels are the axes of a state."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from jax_xsmm._core.arguments import BFLOAT16
from jax_xsmm._rewrite.algebra import Algebra
from jax_xsmm._rewrite.graph import Node, Value
from jax_xsmm._rewrite.interpreter import Rewriter
from jax_xsmm._rewrite.layout import View, Window, is_rounding, origin
from jax_xsmm._rewrite.loops import BOUND, Loop
from jax_xsmm._rewrite.patterns.dense import sides_of
from jax_xsmm._rewrite.patterns.precision import compute_type
from jax_xsmm._rewrite.polynomial import Polynomial, Unknown

DEPTH = -1  # The label of a kernel's rows.


@dataclasses.dataclass(frozen=True)
class Product:
    """Something of the state's, or an input, times some rows and columns of a kernel."""

    left: Polynomial | View
    kernel: View
    rows: range


@dataclasses.dataclass(frozen=True)
class Keep:
    """1 where a row's flag is `when`, and else 0."""

    flags: View
    when: bool

    @property
    def opposite(self) -> "Keep":
        return Keep(self.flags, not self.when)


class CellAlgebra(Algebra):
    def __init__(self, loop: Loop, carries: Sequence[Value], product: Node, feature: int, rewriter: Rewriter) -> None:
        super().__init__(loop.body, all(one.dtype == BFLOAT16 for one in product.inputs), loop.constants)
        self.loop, self.rewriter, self.compute = loop, rewriter, compute_type(product, rewriter)
        self._own = loop.bits(carries) | BOUND
        self.shape, self.feature = carries[0].shape, feature
        self.hidden, self._states = self.shape[feature], [self.state(carry) for carry in carries]

    def state(self, value: Value) -> View:
        return View.of(value, range(len(self.shape)), Window(self.feature, 0, value.shape[self.feature]))

    def is_whole(self, view: View, carry: Value) -> bool:
        """Whether it is all of its value, and has all of this state's axes."""
        sizes = dict(zip(view.labels, view.value.shape))
        has_axes = all(sizes.get(axis, 1) == size for axis, size in enumerate(carry.shape))
        return has_axes and view.window == self.state(carry).window

    def is_read_only_where(self, view: View, keep: Keep) -> bool:
        def selects(node: Node) -> bool:
            if node.inputs.count(view.value) != 1:
                return False
            if node.name == "mul":
                return self._mask(view.on(node.inputs[node.inputs[0] is view.value]), True) == keep
            is_choice = node.name == "select_n" and len(node.inputs) == 3
            return is_choice and self._flag(view.on(node.inputs[0]), node.inputs[2] is view.value) == keep

        return view.value not in self.graph.returned and all(map(selects, self.graph.readers[view.value]))

    def is_given(self, value: Value) -> bool:
        """Whether it is known before the cell has run."""
        return not self.loop.sources(value) & self._own

    def computed(self, view: View, node: Node | None) -> Polynomial:
        if node is None:
            return Polynomial.of(view)
        if self.is_given(view.value):
            return self._given(view, node)
        if node.name == "dot_general":
            return self._product(view, node)
        if node.name == "select_n" and len(node.inputs) == 3:
            cases = [view.on(one) for one in node.inputs[1:]]
            for when, (kept, other) in (False, node.inputs[1:]), (True, node.inputs[:0:-1]):
                if self.constant(other) == 0 and (keep := self._flag(view.on(node.inputs[0]), when)):
                    return self.expand(view.on(kept)) * keep
            if (keep := self._flag(view.on(node.inputs[0]), False)) and any(map(self._is_old_state, cases)):
                return self.expand(cases[0]) * keep + self.expand(cases[1]) * keep.opposite
            raise Unknown("its state is selected, but not reset to zero by a flag for each row")
        if node.name == "mul":
            for mask, kept in node.inputs, node.inputs[::-1]:
                if keep := self._mask(view.on(mask), True):
                    return self.expand(view.on(kept)) * keep
        return super().computed(view, node)

    def _is_old_state(self, view: View) -> bool:
        return origin(self.graph, view) in self._states

    def _given(self, view: View, node: Node) -> Polynomial:
        """Sums and products of inputs are opened, so that the kernels can take an input instead of its projection."""
        if self.loop.sources(view.value) and node.name in ("add", "dot_general"):
            try:
                return self._product(view, node) if node.name == "dot_general" else super().computed(view, node)
            except Unknown:
                pass
        return Polynomial.of(view)

    def _flag(self, view: View, when: bool) -> Keep | None:
        view = origin(self.graph, view)
        is_flag = view.value.dtype == np.bool_ or view.value in self.loop.indicators
        if not is_flag or view.window or not self.is_given(view.value):
            return None
        node = self.graph.makers.get(view.value)
        return self._flag(view.on(node.inputs[0]), not when) if node and node.name == "not" else Keep(view, when)

    def _mask(self, view: View, when: bool) -> Keep | None:
        """A number that is provably 0 or 1, as it was made from a boolean."""
        view = origin(self.graph, view)
        node = self.graph.makers.get(view.value)
        if node and node.name == "convert_element_type" and view.value.dtype != np.bool_:
            return self._mask(view.on(node.inputs[0]), when)
        if node and node.name == "sub" and self.constant(node.inputs[0]) == 1:
            return self._mask(view.on(node.inputs[1]), not when)
        return self._flag(view, when)

    def _product(self, view: View, node: Node) -> Polynomial:
        sides = sides_of(node)
        kernel = next((side for side in sides if self.feature in (view.labels[axis] for axis in side.labels)), None)
        if kernel is None or len(kernel.depth) != 1 or self.loop.sources(node.inputs[kernel.index]):
            raise Unknown("its weights change from step to step, or are no matrix")
        if compute_type(node, self.rewriter) != self.compute:
            raise Unknown("its products differ in precision")
        if node.outputs[0].dtype == BFLOAT16 and not self.rounds:
            raise Unknown("it rounds a product")

        def labels(index: int, depth: int) -> list[int | None]:
            side = sides[index]
            found = dict(
                zip([*side.batch, *side.free], [view.labels[i] for i in (*range(len(side.batch)), *side.labels)])
            )
            return [found.get(axis, depth) for axis in range(len(node.inputs[index].shape))]

        weights = View.of(node.inputs[kernel.index], labels(kernel.index, DEPTH), view.window)
        left = node.inputs[1 - kernel.index]
        whole = Window(self.feature, 0, left.shape[sides[1 - kernel.index].depth[0]])
        total, first = Polynomial(), 0
        for part, size in self._parts(View.of(left, labels(1 - kernel.index, self.feature), whole), whole.size):
            given = self.is_given(part.value)
            if not given and size not in (state.value.shape[self.feature] for state in self._states):
                raise Unknown("it multiplies only part of its state")
            total += Product(
                origin(self.graph, part) if given else self.expand(part), weights, range(first, first + size)
            )
            first += size
        return total

    def _parts(self, view: View, size: int) -> Iterator[tuple[View, int]]:
        """What was joined along the features, each with its number of them."""
        source = origin(self.graph, view)
        node = self.graph.makers.get(source.value)
        if node and is_rounding(node) and self.rounds and not self.is_given(source.value):
            yield from self._parts(source.on(node.inputs[0]), size)
            return
        axis = source.labels.index(self.feature) if source.window else None
        joins = node and node.name == "concatenate" and node.params["dimension"] == axis
        if not (node and joins and axis is not None and source.value.shape[axis] == size) or self.is_given(
            source.value
        ):
            yield view, size
            return
        for part in node.inputs:
            own = part.shape[axis]
            yield from self._parts(View.of(part, source.labels, Window(self.feature, 0, own)), own)
