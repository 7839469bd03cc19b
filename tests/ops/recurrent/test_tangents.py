"""Forward mode, whose steps are one native call unless a tangent enters within a step."""

import functools

import jax
import pytest
from ops.recurrent import oracle as recurrent_oracle
from ops.recurrent.cases import Case
from support import targets, wide

RAGGED = {"lengths": True, "resets": True, "mask": True}
WITHIN_STEPS = "peepholes", "attention", "projection"


@functools.cache
def pushed(case, names):
    """The compiled tangents in the named arguments, its arguments, and the oracle's finite differences."""
    arrays, masks, _ = case.arguments()
    directions = {name: one for name, one in case.arguments(masks, seed=1)[0].items() if name in names}

    def tangents(arrays, masks, directions):
        point = {name: arrays[name] for name in directions}
        return jax.jvp(lambda point: case.call(arrays | point, masks), [point], [directions])[1]

    def oracle_at(distance):
        moved = {
            name: jax.tree.map(lambda array, direction: array + distance * direction, *wide((arrays[name], one)))
            for name, one in directions.items()
        }
        return recurrent_oracle.layer(case.kind, wide(arrays) | moved, **masks, **case.options)[0]

    expected = jax.tree.map(lambda after, before: (after - before) / 2e-6, oracle_at(1e-6), oracle_at(-1e-6))
    arguments = arrays, masks, directions
    return jax.jit(tangents).lower(*arguments).compile(), arguments, expected


def check(case, names, is_native):
    compiled, arguments, expected = pushed(case, names)
    assert ("recurrent_tangent" in targets(compiled)) == is_native
    assert (" while(" in compiled.as_text()) != is_native
    case.assert_gradients(compiled(*arguments), expected)


@pytest.mark.parametrize(
    "case",
    [
        Case("lstm_cells", peepholes=True, projected=5, **RAGGED),
        Case("lstm", "bfloat16", reverse=True, time_major=True, **RAGGED),
        Case("lstm", batch=(3,), steps=4, hidden=300),  # Threads share the units.
        Case("gru", attention=True, reverse=True, **RAGGED),
        Case("gru", batch=(2, 20), time_major=True, lengths=True),
        Case("gru_reset_before", attention=True, resets=True, reverse=True),
        Case("rnn_gelu", **RAGGED),
    ],
    ids=str,
)
def test_all_operands_of_the_products(backend, case):
    check(case, tuple(name for name in case.arrays() if name not in WITHIN_STEPS), is_native=True)


@pytest.mark.parametrize("name", ["initial_state", "recurrent_bias", "attention"])
def test_one_argument_alone(backend, name):
    check(Case("gru", attention=True, **RAGGED), (name,), is_native=name not in WITHIN_STEPS)
