"""A loop's next states as polynomials in gates, products and the old states. Labels are the axes of a state."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from jax_xsmm._core.arguments import BFLOAT16
from jax_xsmm._rewrite.algebra.axes import Part, View, earliest, factors, is_rounding
from jax_xsmm._rewrite.algebra.constants import Mask, as_mask
from jax_xsmm._rewrite.algebra.expand import Algebra, Applied, Product
from jax_xsmm._rewrite.algebra.polynomial import Polynomial
from jax_xsmm._rewrite.patterns.cell.rows import in_same_rows
from jax_xsmm._rewrite.patterns.precision import compute_type
from jax_xsmm._rewrite.program.graph import Node, Value
from jax_xsmm._rewrite.program.interpreter import Rewriter
from jax_xsmm._rewrite.program.loops import IMMOVABLE, Loop
from jax_xsmm._rewrite.program.offers import Declined

DEPTH = -1  # The label of a kernel's rows.


class CellAlgebra(Algebra):
    def __init__(self, loop: Loop, carries: Sequence[Value], product: Node, feature: int, rewriter: Rewriter) -> None:
        super().__init__(loop.body, all(one.dtype == BFLOAT16 for one in product.inputs), outer=loop.constants)
        self.loop, self.rewriter, self.compute = loop, rewriter, compute_type(product, rewriter)
        self._own = loop.bits(carries) | IMMOVABLE
        self.shape, self.feature = carries[0].shape, feature
        self.batch = [axis for axis in range(len(self.shape)) if axis != feature]
        self.hidden, self._states = self.shape[feature], list(map(View.whole, carries))

    def is_given(self, value: Value) -> bool:
        """Whether it is known before the cell has run."""
        return not self.loop.sources(value) & self._own

    def is_read_only_where(self, view: View, mask: Mask) -> bool:
        """Whether its other rows reach no result, even by way of cells that are stacked on it."""
        pending, seen = [view], {view}
        while pending:
            if (view := pending.pop()).value in self.graph.returned:
                return False
            for node in self.graph.readers[view.value]:
                if not self._selects(view, node, mask):
                    if (later := in_same_rows(view, node, self.feature)) is None:
                        return False
                    pending += set(later) - seen
                    seen.update(later)
        return True

    def _selects(self, view: View, node: Node, mask: Mask) -> bool:
        if node.inputs.count(view.value) != 1:
            return False
        if node.name == "mul":
            return self._row_mask(view.on(node.inputs[node.inputs[0] is view.value])) == mask
        own = self._row_mask(view.on(node.inputs[0])) if node.name == "select_n" and len(node.inputs) == 3 else None
        return own == (mask if node.inputs[-1] is view.value else mask.opposite)

    def computed(self, view: View, node: Node) -> Polynomial:
        if self.is_given(view.value):
            return self._given(view, node)
        if node.name == "dot_general":
            return self._product(view, node)
        if node.name == "select_n" and len(node.inputs) == 3 and self.is_given(node.inputs[0]):
            return self._selected(view, node)
        if node.name == "mul":
            for flags, other in node.inputs, node.inputs[::-1]:
                if mask := self._row_mask(view.on(flags)):
                    return self.expand(view.on(other)) * mask
        return super().computed(view, node)

    def _selected(self, view: View, node: Node) -> Polynomial:
        flags, *cases = map(view.on, node.inputs)
        is_zero = [self.constant(case.value) == 0 for case in cases]
        mask = self._row_mask(flags)
        if not mask and is_zero[0] and flags.value.dtype == np.bool_ and not self.loop.sources(flags.value):
            return self.expand(cases[1]) * self.expand(flags)  # Dropout, with one mask for all steps.
        if not mask or not any(is_zero) and not any(map(self._is_state, cases)):
            raise Declined("its state is selected, but not reset to zero by a flag for each row")
        return self.expand(cases[0]) * mask.opposite + self.expand(cases[1]) * mask

    def _is_state(self, view: View) -> bool:
        """As it was, or after a reset."""
        return set(self.expand(view).atoms(View | Applied | Product)) in [{state} for state in self._states]

    def _without_dropout(self, left: Polynomial) -> tuple[Polynomial, Polynomial]:
        """And its factors that are the same at every step."""
        if len(left.terms) != 1:
            return left, Polynomial.of(1)
        ((number, atoms),) = left
        fixed = [atom for atom in atoms if isinstance(atom, View) and not self.loop.sources(atom.value)]
        rest = math.prod((atom for atom in atoms if atom not in fixed), start=Polynomial.of(1))
        return rest, math.prod(map(Polynomial.of, fixed), start=Polynomial.of(number))

    def _given(self, view: View, node: Node) -> Polynomial:
        """Sums and products of inputs are opened, so that the kernels can take an input instead of its projection."""
        if self.loop.sources(view.value) and node.name in ("add", "dot_general"):
            try:
                return self._product(view, node) if node.name == "dot_general" else super().computed(view, node)
            except Declined:
                pass
        return Polynomial.of(view)

    def _row_mask(self, view: View) -> Mask | None:
        mask = as_mask(self.graph, view, self.loop.indicators) if self.is_given(view.value) else None
        return mask if mask and self.feature not in mask.flags.labels else None

    def _product(self, view: View, node: Node) -> Polynomial:
        is_matrix = len(node.params["dimension_numbers"][0][0]) == 1
        pair = sorted(factors(node, view, [DEPTH]), key=lambda one: self.feature in one.labels) if is_matrix else []
        if [self.feature in one.labels for one in pair] != [False, True] or self.loop.sources(pair[1].value):
            raise Declined("its weights change from step to step, or are no matrix")
        if compute_type(node, self.rewriter) != self.compute:
            raise Declined("its products differ in precision")
        if node.outputs[0].dtype == BFLOAT16 and not self.rounds:
            raise Declined("it rounds a product")
        left, kernel = pair
        for part in left.parts:
            left = left.with_part(part, part._replace(label=self.feature)) if part.label == DEPTH else left
        total, first = Polynomial(), 0
        for piece in self._joined(left):
            size, is_given = self._features(piece), self.is_given(piece.value)
            if not is_given and size not in map(self._features, self._states):
                raise Declined("it multiplies only part of its state")
            rows, first = range(first, first + size), first + size
            if is_given:
                total += Product(earliest(self.graph, piece), kernel, rows)
            else:
                operand, scale = self._without_dropout(self.expand(piece))
                total += Product(operand, kernel, rows, scale)
        return total

    def _features(self, view: View) -> int:
        return next((part.full_size for part in view.parts if part.label == self.feature), 1)

    def _joined(self, view: View) -> Iterator[View]:
        """What was concatenated along the features to make it."""
        source = earliest(self.graph, view)
        node = None if self.is_given(source.value) else self.graph.makers.get(source.value)
        size = self._features(view)
        whole = Part(self.feature, size, size)
        if node and is_rounding(node) and self.rounds and self._features(source) == size:
            yield from self._joined(source.on(node.inputs[0]))
        elif node and node.name == "concatenate" and source.runs[axis := node.params["dimension"]] == (whole,):
            if source.value.shape[axis] != size:
                raise Declined("it multiplies only part of its state")
            for piece in node.inputs:
                own = Part(self.feature, piece.shape[axis], piece.shape[axis])
                yield from self._joined(source.with_part(whole, own).on(piece))
        else:
            yield view
