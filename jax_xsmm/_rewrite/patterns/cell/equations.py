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
class Match:
    algebra: CellAlgebra
    function: str
    options: dict[str, Any]
    gates: Sequence[Gate]
    states: dict[Value, Polynomial]  # Each carry's new value, in the operation's order.
    before: Keep | None  # Resets of the state that enters a step,
    after: Keep | None  # and of the one that leaves it.

    def results(self) -> dict[Value, list[View]]:
        """The values of the body that are each new state."""
        algebra = self.algebra
        return {
            carry: [view for view in algebra.views_of(new) if algebra.is_whole(view)]
            for carry, new in self.states.items()
        }

    def views(self) -> list[View]:
        """All that the operation reads, in the order that the algebra met them."""
        sums = [part for gate in self.gates for part in vars(gate).values()]
        offsets = {view for one in sums for view in one.atoms(View)}
        products = [product for one in sums for product in one.atoms(Product)]
        return [
            *(view for view in self.algebra.expanded if view in offsets),
            *(view for one in products for view in (one.left, one.kernel) if isinstance(view, View)),
            *(keep.flags for keep in (self.before, self.after) if keep),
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


def _as_lstm(algebra: CellAlgebra, old: Sequence[Polynomial], new: Sequence[Polynomial]) -> Any:
    (c, h), (new_c, new_h) = old, new
    sigmoids = _applied(new_c, "sigmoid")
    for i, f, g, o in itertools.product(sigmoids, sigmoids, _applied(new_c, "tanh"), _applied(new_h, "sigmoid")):
        if new_c == c * f + Polynomial.of(i) * g and new_h == Polynomial.of(o) * Applied("tanh", new_c):
            return "lstm", {}, [_gate(algebra, gate.argument, h) for gate in (i, f, g, o)]
    raise Unknown(_UNKNOWN)


def _as_gru(algebra: CellAlgebra, h: Polynomial, new: Polynomial) -> Any:
    for z, n in itertools.product(_applied(new, "sigmoid"), _applied(new, "tanh")):
        # Some libraries let z open the gate, and 1 - sigmoid(a) is sigmoid(-a).
        signs = {(h - n) * z + n: 1, (Polynomial.of(n) - h) * z + h: -1}
        if new not in signs:
            continue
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
            return "gru", {}, [_gate(algebra, r.argument, h), update, candidate]
        lefts = [one.left for one in n.argument.atoms(Product) if isinstance(one.left, Polynomial)]
        for r in _applied(lefts[0], "sigmoid") if lefts else ():
            return (
                "gru",
                {"reset_after": False},
                [_gate(algebra, r.argument, h), update, _gate(algebra, n.argument, h * r)],
            )
    return None


def _as_single_state(algebra: CellAlgebra, h: Polynomial, new: Polynomial) -> Any:
    if found := _as_gru(algebra, h, new):
        return found
    activation, total = as_activation(new, algebra.rounds)
    return "rnn", {"activation": activation}, [_gate(algebra, total, h)]


def _without_reset(new: Sequence[Polynomial]) -> tuple[Keep | None, Sequence[Polynomial]]:
    for keep in new[0].atoms(Keep):
        parts = [one.divided(keep) for one in new]
        if not any(rest for _, rest in parts):
            return keep, [quotient for quotient, _ in parts]
    return None, new


def _match(algebra: CellAlgebra, carries: Sequence[Value]) -> Match:
    after, new = _without_reset([algebra.expand(algebra.state(algebra.loop.next[carry])) for carry in carries])
    flags = dict.fromkeys(keep for one in algebra.expanded.values() for keep in one.atoms(Keep))
    for before in [None, *flags]:
        old = [Polynomial.of(algebra.state(carry)) * (before or 1) for carry in carries]
        try:
            found = _as_lstm(algebra, old, new) if len(carries) == 2 else _as_single_state(algebra, old[0], new[0])
        except Unknown:
            continue
        function, options, gates = found
        return Match(algebra, function, options, gates, dict(zip(carries, new)), before, after)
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
    if len(carries) > 2 or any(carry.shape != shape or carry.aval.weak_type for carry in carries):
        raise Unknown("its state is not one array, or two of one shape")
    if any(carry.dtype not in NATIVE_FLOATS for carry in carries):
        raise Unknown(f"the kernels have no {carries[0].dtype} or {carries[-1].dtype} state")

    reasons = []
    features = [axis for axis in reversed(range(len(shape))) if 1 < size_of([shape[axis]]) < 2**31]
    for feature in features if size_of(shape) else ():
        algebra = CellAlgebra(loop, carries, products[0], feature, rewriter)
        if not algebra.rounds and any(carry.dtype == BFLOAT16 for carry in carries):
            raise Unknown("it rounds its state")
        for order in itertools.permutations(carries):
            try:
                return _match(algebra, order)
            except Unknown as reason:
                reasons.append(reason)
    raise reasons[0] if reasons else Unknown("its state has only one feature")
