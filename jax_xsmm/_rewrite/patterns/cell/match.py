"""Which cell, if any, a group of carries is, and what in the program each of its operands is."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from jax_xsmm._core.arguments import BFLOAT16, NATIVE_FLOATS
from jax_xsmm._ops.recurrent.cells import Cell
from jax_xsmm._rewrite.algebra import templates
from jax_xsmm._rewrite.algebra.axes import View
from jax_xsmm._rewrite.algebra.constants import Mask
from jax_xsmm._rewrite.algebra.expand import Applied, Product
from jax_xsmm._rewrite.algebra.polynomial import Polynomial
from jax_xsmm._rewrite.algebra.templates import Filling, Hole
from jax_xsmm._rewrite.patterns.cell.algebra import CellAlgebra
from jax_xsmm._rewrite.patterns.cell.templates import cell_templates
from jax_xsmm._rewrite.program.graph import Value, size_of
from jax_xsmm._rewrite.program.interpreter import Rewriter
from jax_xsmm._rewrite.program.loops import Loop
from jax_xsmm._rewrite.program.offers import Declined


@dataclasses.dataclass(frozen=True)
class Match:
    algebra: CellAlgebra
    cell: Cell
    filling: Filling
    projection: Polynomial  # A product, of which only the kernel counts; or 0.
    states: dict[Value, Polynomial]  # Each carry's new value, in the cell's order.
    entering: Mask | View | None  # What each row's state is multiplied by as it enters a step,
    leaving: Mask | View | None  # and as it leaves one.
    taken: Mask | None  # The steps that are not skipped.
    resets_skipped: bool = False  # Whether `entering` acts on those that are, too.

    @property
    def dropouts(self) -> list[Polynomial]:
        """What each gate multiplies its recurrent product's operand by."""
        return [next((one.scale for one in own.atoms(Product)), Polynomial.of(1)) for own in self.operands("recurrent")]

    def operands(self, name: str) -> list[Polynomial]:
        """What fills the holes of this name, in order."""
        holes = [hole for hole in self.filling if isinstance(hole, Hole) and hole.name == name]
        return [self.filling[hole] for hole in sorted(holes, key=lambda hole: hole.index)]

    def results(self) -> dict[Value, list[View]]:
        """The values of the body that are each new state. The operation computes none at a skipped step."""

        def is_offered(view: View, carry: Value) -> bool:
            is_whole = not view.is_slice and view.size == View.whole(carry).size
            return is_whole and (self.taken is None or self.algebra.is_read_only_where(view, self.taken))

        return {
            carry: [view for view in self.algebra.views_of(new) if is_offered(view, carry)]
            for carry, new in self.states.items()
        }

    def views(self) -> list[View]:
        """All that the operation reads, in the order that the algebra met them."""
        names = "input", "recurrent", "recurrent_bias", "peephole", "attention"
        sums = [*(one for name in names for one in self.operands(name)), self.projection]
        offsets = {view for one in sums + self.dropouts for view in one.atoms(View)}
        products = [product for one in sums for product in one.atoms(Product)]
        return [
            *(view for view in self.algebra.expanded if view in offsets),
            *(view for one in products for view in (one.left, one.kernel) if isinstance(view, View)),
            *(one.flags if isinstance(one, Mask) else one for one in (self.entering, self.leaving, self.taken) if one),
        ]


def _fits(algebra: CellAlgebra, hole: Hole, atoms: list[Any]) -> bool:
    """Whether the operation can take a term with these atoms as part of this operand."""
    if len(atoms) == 1 and isinstance(atoms[0], Product):
        return isinstance(atoms[0].left, View) if hole.name == "input" else atoms[0].left == hole.left
    if hole.name == "recurrent" or not all(isinstance(one, View) and algebra.is_given(one.value) for one in atoms):
        return False
    if hole.name == "attention":
        return all(algebra.feature not in view.labels for view in atoms)
    return hole.name == "input" or not algebra.loop.sources(*(view.value for view in atoms))


def _without_mask(old: Sequence[Polynomial], new: Sequence[Polynomial]) -> tuple[Mask | None, Sequence[Polynomial]]:
    """If each new state is `where(mask, something, old)`, the mask and those somethings."""
    for mask in new[0].atoms(Mask):
        parts = [(one - other * mask.opposite).divided(mask) for one, other in zip(new, old)]
        if not any(rest for _, rest in parts):
            return mask, [quotient for quotient, _ in parts]
    return None, new


def _row_factors(algebra: CellAlgebra, polynomials: Sequence[Polynomial]) -> list[Mask | View]:
    """The masks, and then the other numbers, that each step has for each row."""
    masks = dict.fromkeys(mask for one in polynomials for mask in one.atoms(Mask))
    atoms = {view for one in polynomials for view in one.atoms(View) if algebra.feature not in view.labels}
    given = (view for view in algebra.expanded if view in atoms and algebra.is_given(view.value))
    return [*masks, *(view for view in given if algebra.loop.sources(view.value))]


def _without_leaving(
    algebra: CellAlgebra, new: Sequence[Polynomial]
) -> tuple[Mask | View | None, Sequence[Polynomial]]:
    for factor in _row_factors(algebra, new[:1]):
        parts = [one.divided(factor) for one in new]
        if not any(rest for _, rest in parts):
            return factor, [quotient for quotient, _ in parts]
    return None, new


def _match(algebra: CellAlgebra, carries: Sequence[Value]) -> Match:
    old = [Polynomial.of(View.whole(carry)) for carry in carries]
    whole = [algebra.expand(View.whole(algebra.loop.next[carry])) for carry in carries]
    for entering in None, *_row_factors(algebra, list(algebra.expanded.values())):
        entered = [state * (entering or 1) for state in old]
        taken, new = _without_mask(old, whole)
        if resets_skipped := not taken and isinstance(entering, Mask):
            taken, new = _without_mask(entered, whole)
        leaving, new = (None, new) if taken else _without_leaving(algebra, new)

        # The kernels can project the output of a cell that has a state beside it.
        is_projected = len(carries) == 2 and isinstance(getattr(new[-1].atom, "left", None), Polynomial)
        unprojected, projection = ([new[0], new[1].atom.left], new[1]) if is_projected else (new, Polynomial())
        for cell, states in cell_templates():
            if len(states) == len(carries):
                known, pairs = dict(zip(map(Hole, cell.states), entered)), list(zip(states, unprojected))
                if filling := templates.match(pairs, known, lambda *term: _fits(algebra, *term), algebra.rounds):
                    flags = entering, leaving, taken, resets_skipped and taken is not None
                    return _checked(Match(algebra, cell, filling, projection, dict(zip(carries, new)), *flags))
    raise Declined(_why_not(algebra))


def _checked(match: Match) -> Match:
    scales = [{one.scale for one in own.atoms(Product)} for own in match.operands("recurrent")]
    if any(len(own) > 1 for own in scales) or any(
        one.scale != Polynomial.of(1) for one in match.projection.atoms(Product)
    ):
        raise Declined("a gate multiplies its state under several dropout masks, or its projection has one")
    return match


def _why_not(algebra: CellAlgebra) -> str:
    functions = [atom.function for one in algebra.expanded.values() for atom in one.atoms(Applied)]
    foreign = [name for name in functions if name not in ("logistic", "tanh", "relu")]
    return f"it passes through {foreign[-1]}" if foreign else "its equations are those of no cell that the kernels know"


def match_cell(loop: Loop, carries: Sequence[Value], rewriter: Rewriter) -> Match | None:
    """None if the carries feed no product of their own. Raises `Declined` if they do, but are no cell."""
    nodes = sorted(loop.body.ancestors(loop.next[carry] for carry in carries), key=loop.body.positions.__getitem__)
    products = [
        node for node in nodes if node.name == "dot_general" and loop.sources(*node.inputs) & loop.bits(carries)
    ]
    if not products:
        return None
    shape = carries[0].shape
    differing = {
        axis for carry in carries for axis, size in enumerate(carry.shape) if (size,) != shape[axis : axis + 1]
    }
    if len(carries) > 2 or any(len(carry.shape) != len(shape) for carry in carries):
        raise Declined("its state is not one array, or two of one rank")
    if any(carry.dtype not in NATIVE_FLOATS for carry in carries):
        raise Declined(f"the kernels have no {carries[0].dtype} or {carries[-1].dtype} state")

    reasons = []
    features = [
        axis
        for axis in reversed(range(len(shape)))
        if differing <= {axis} and all(1 < size_of([carry.shape[axis]]) < 2**31 for carry in carries)
    ]
    for feature in features if size_of(shape) else ():
        algebra = None
        for order in itertools.permutations(carries):
            if algebra is None or differing:
                algebra = CellAlgebra(loop, order, products[0], feature, rewriter)
            if not algebra.rounds and any(carry.dtype == BFLOAT16 for carry in carries):
                raise Declined("it rounds its state")
            try:
                return _match(algebra, order)
            except Declined as declined:
                reasons.append(declined)
    raise reasons[0] if reasons else Declined("its states have only one feature, or no common batch")
