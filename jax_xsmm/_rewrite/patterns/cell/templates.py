"""Each cell's own `step`, traced. So a cell is found as soon as it is written."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jax_xsmm._ops.recurrent.cells import KINDS, Cell, Rnn
from jax_xsmm._rewrite.algebra import templates
from jax_xsmm._rewrite.algebra.polynomial import Polynomial
from jax_xsmm._rewrite.algebra.templates import Hole
from jax_xsmm._rewrite.patterns.activation import ARGUMENT, activation_templates


class Template(NamedTuple):
    """The new states, in the cell's order.

    Its holes are the old states, by their names; "attention"; each "peephole"; and each gate's "input" (all that is
    known beforehand), "recurrent" product and "recurrent_bias".
    """

    cell: Cell
    states: Sequence[Polynomial]


@functools.cache
def _traced(cell: Cell) -> list[Polynomial]:
    def step(inputs: Sequence[jax.Array], biases: Sequence[jax.Array], state: Any) -> list[jax.Array]:
        def recur(left: jax.Array, phase: int) -> list[jax.Array]:
            first, count = cell.phases[phase]
            products = {gate: templates.times_a_matrix(left, "recurrent", gate) for gate in range(first, first + count)}
            return [one + biases[gate] if biases else one for gate, one in products.items()]

        new, _ = cell.step(inputs, recur, state)
        return [new[name] for name in cell.states]

    def holes(name: str, count: int) -> list[Hole]:
        return [Hole(name, index) for index in range(count)]

    state: dict[str, Any] = {name: Hole(name) for name in (*cell.states, *["attention"] * cell.attends)}
    state |= {"peepholes": holes("peephole", cell.peepholes)} if cell.peepholes else {}
    biases = holes("recurrent_bias", cell.gates * cell.has_recurrent_bias)
    return templates.trace(step, holes("input", cell.gates), biases, state)


def cell_templates() -> Iterator[Template]:
    """A cell comes before its variants, which would match with some holes left empty."""
    for kind in KINDS:
        cell = kind(return_cells=kind.has_c)
        yield Template(cell, _traced(cell))
    (sums,) = _traced(Rnn())
    for name, activation in activation_templates().items():
        yield Template(Rnn(name), [templates.composed(activation, {ARGUMENT: sums})])
