"""Which cell, if any, a group of carries is. Each match rebuilds the cell's polynomial and demands equality."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from jax_xsmm._core.arguments import BFLOAT16, NATIVE_FLOATS
from jax_xsmm._rewrite.algebra import Applied
from jax_xsmm._rewrite.graph import Value, size_of
from jax_xsmm._rewrite.interpreter import Rewriter
from jax_xsmm._rewrite.layout import View
from jax_xsmm._rewrite.loops import Loop
from jax_xsmm._rewrite.patterns.activation import as_activation
from jax_xsmm._rewrite.patterns.cell.algebra import CellAlgebra, Keep, Product
from jax_xsmm._rewrite.polynomial import Polynomial, Unknown

_UNKNOWN = "its equations are those of no cell that the kernels know"


@dataclasses.dataclass(frozen=True)
class Gate:
    """A gate's sum, in the parts that the operations take."""

    recurrent: Polynomial  # Products of the state.
    inputs: Polynomial  # Products of inputs.
    offsets: Polynomial  # Whatever else is known beforehand.
    recurrent_offsets: Polynomial = Polynomial()


@dataclasses.dataclass(frozen=True)
class Cell:
    function: str
    options: dict[str, Any]
    gates: Sequence[Gate]
    peepholes: Sequence[Polynomial] = ()
    projection: Polynomial = Polynomial()  # A product, of which only the kernel counts.
    attention: Polynomial = Polynomial()


@dataclasses.dataclass(frozen=True)
class Match:
    algebra: CellAlgebra
    cell: Cell
    states: dict[Value, Polynomial]  # Each carry's new value, in the operation's order.
    before: Keep | None  # Resets of the state that enters a step,
    after: Keep | None  # and of the one that leaves it.
    taken: Keep | None  # The steps that are not skipped.

    def results(self) -> dict[Value, list[View]]:
        """The values of the body that are each new state. The operation computes none at a skipped step."""

        def is_offered(view: View, carry: Value) -> bool:
            whole = self.algebra.is_whole(view, carry)
            return whole and (self.taken is None or self.algebra.is_read_only_where(view, self.taken))

        return {
            carry: [view for view in self.algebra.views_of(new) if is_offered(view, carry)]
            for carry, new in self.states.items()
        }

    def views(self) -> list[View]:
        """All that the operation reads, in the order that the algebra met them."""
        cell = self.cell
        sums = [part for gate in cell.gates for part in vars(gate).values()]
        sums += [*cell.peepholes, cell.projection, cell.attention]
        offsets = {view for one in sums for view in one.atoms(View)}
        products = [product for one in sums for product in one.atoms(Product)]
        return [
            *(view for view in self.algebra.expanded if view in offsets),
            *(view for one in products for view in (one.left, one.kernel) if isinstance(view, View)),
            *(keep.flags for keep in (self.before, self.after, self.taken) if keep),
        ]


def _gate(algebra: CellAlgebra, total: Polynomial, state: Polynomial) -> Gate:
    def products(holds: Any) -> Polynomial:
        alone = [one for one in total.atoms(Product) if holds(one.left)]
        return Polynomial(term for term in total.terms.items() if term[0] in [frozenset({(one, 1)}) for one in alone])

    offsets = total.where(lambda atom: isinstance(atom, View) and algebra.is_given(atom.value))
    gate = Gate(products(lambda left: left == state), products(lambda left: isinstance(left, View)), offsets)
    if gate.recurrent + gate.inputs + offsets != total:
        raise Unknown(_UNKNOWN)
    return gate


def _applied(polynomial: Polynomial, function: str) -> list[Applied]:
    return [atom for atom in polynomial.atoms(Applied) if atom.function == function]


def _factor_of(polynomial: Polynomial, product: Polynomial) -> Polynomial:
    """What multiplies the first term of the product."""
    for atom in next(iter(product))[1]:
        polynomial = polynomial.divided(atom)[0]
    return polynomial


def _as_lstm(algebra: CellAlgebra, old: Sequence[Polynomial], new: Sequence[Polynomial]) -> Cell:
    (c, h), (new_c, new_h), projection = old, new, Polynomial()
    if isinstance(new_h.atom, Product) and isinstance(new_h.atom.left, Polynomial):
        new_h, projection = new_h.atom.left, new_h

    def is_fixed(atom: object) -> bool:
        return isinstance(atom, View) and not algebra.loop.sources(atom.value)

    if (len(new_c.terms), len(new_h.terms)) != (2, 1):  # So that there are few ways to try.
        raise Unknown(_UNKNOWN)
    sigmoids = _applied(new_c, "sigmoid")
    for i, f, g, o in itertools.product(sigmoids, sigmoids, _applied(new_c, "tanh"), _applied(new_h, "sigmoid")):
        if new_c == c * f + Polynomial.of(i) * g and new_h == Polynomial.of(o) * Applied("tanh", new_c):
            seen = (i, c), (f, c), (o, new_c)
            peepholes = [_factor_of(gate.argument, state).where(is_fixed) for gate, state in seen]
            sums = [gate.argument - state * peephole for (gate, state), peephole in zip(seen, peepholes)]
            gates = [_gate(algebra, total, h) for total in (*sums[:2], g.argument, sums[2])]
            return Cell("lstm", {}, gates, peepholes, projection)
    raise Unknown(_UNKNOWN)


def _as_gru(algebra: CellAlgebra, h: Polynomial, new: Polynomial) -> Cell | None:
    def is_per_row(atom: object) -> bool:
        return isinstance(atom, View) and algebra.is_given(atom.value) and algebra.feature not in atom.labels

    for z, n in itertools.product(_applied(new, "sigmoid"), _applied(new, "tanh")):
        heeded = _factor_of(new, h * z).where(is_per_row)
        # Some libraries let z open the gate, and 1 - sigmoid(a) is sigmoid(-a).
        signs = {(h - n) * z * heeded + n: 1, (Polynomial.of(n) - h) * z + h: -1}
        if new not in signs:
            continue
        attention = Polynomial.of(1) - heeded if signs[new] > 0 else Polynomial()
        update = _gate(algebra, z.argument * signs[new], h)
        for r in _applied(n.argument, "sigmoid"):
            inside, outside = n.argument.divided(r)
            scaled, added = _gate(algebra, inside, h), _gate(algebra, outside, h)
            if (
                scaled.inputs
                or added.recurrent
                or any(algebra.loop.sources(one.value) for one in scaled.offsets.atoms())
            ):
                raise Unknown(_UNKNOWN)
            candidate = Gate(scaled.recurrent, added.inputs, added.offsets, scaled.offsets)
            return Cell("gru", {}, [_gate(algebra, r.argument, h), update, candidate], attention=attention)
        lefts = [one.left for one in n.argument.atoms(Product) if isinstance(one.left, Polynomial)]
        for r in _applied(lefts[0], "sigmoid") if lefts else ():
            gates = [_gate(algebra, r.argument, h), update, _gate(algebra, n.argument, h * r)]
            return Cell("gru", {"reset_after": False}, gates, attention=attention)
    return None


def _as_single_state(algebra: CellAlgebra, h: Polynomial, new: Polynomial) -> Cell:
    if found := _as_gru(algebra, h, new):
        return found
    activation, total = as_activation(new, algebra.rounds)
    return Cell("rnn", {"activation": activation}, [_gate(algebra, total, h)])


def _without_reset(new: Sequence[Polynomial]) -> tuple[Keep | None, Sequence[Polynomial]]:
    for keep in new[0].atoms(Keep):
        parts = [one.divided(keep) for one in new]
        if not any(rest for _, rest in parts):
            return keep, [quotient for quotient, _ in parts]
    return None, new


def _without_skips(old: Sequence[Polynomial], new: Sequence[Polynomial]) -> tuple[Keep | None, Sequence[Polynomial]]:
    for keep in new[0].atoms(Keep):
        parts = [(one - state * keep.opposite).divided(keep) for state, one in zip(old, new)]
        if not any(rest for _, rest in parts):
            return keep, [quotient for quotient, _ in parts]
    return None, new


def _match(algebra: CellAlgebra, carries: Sequence[Value]) -> Match:
    states = [Polynomial.of(algebra.state(carry)) for carry in carries]
    taken, new = _without_skips(states, [algebra.expand(algebra.state(algebra.loop.next[one])) for one in carries])
    after, new = (None, new) if taken else _without_reset(new)
    flags = dict.fromkeys(keep for one in algebra.expanded.values() for keep in one.atoms(Keep) if not taken)
    for before in [None, *flags]:
        old = [state * (before or 1) for state in states]
        try:
            cell = _as_lstm(algebra, old, new) if len(carries) == 2 else _as_single_state(algebra, old[0], new[0])
        except Unknown:
            continue
        return Match(algebra, cell, dict(zip(carries, new)), before, after, taken)
    raise Unknown(_UNKNOWN)


def match_cell(loop: Loop, carries: Sequence[Value], rewriter: Rewriter) -> Match | None:
    """None if the carries feed no product of their own. Raises `Unknown` if they do, but are no cell."""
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
        raise Unknown("its state is not one array, or two of one rank")
    if any(carry.dtype not in NATIVE_FLOATS for carry in carries):
        raise Unknown(f"the kernels have no {carries[0].dtype} or {carries[-1].dtype} state")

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
                raise Unknown("it rounds its state")
            try:
                return _match(algebra, order)
            except Unknown as reason:
                reasons.append(reason)
    raise reasons[0] if reasons else Unknown("its states have only one feature, or no common batch")
