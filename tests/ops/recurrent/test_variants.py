"""Peepholes, projections, attention and masks."""

import dataclasses
import functools

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st
from ops.recurrent.cases import MAIN_CELLS, Case, check, inference, solved, with_gradients
from support import assert_close, run_native, seeded, wide

import jax_xsmm as jx

VARIANTS = {
    "peepholes": {"cell": "lstm_cells", "peepholes": True},
    "projection": {"cell": "lstm", "projected": 5},
    "both": {"cell": "lstm_cells", "peepholes": True, "projected": 35},
    "attention": {"cell": "gru", "attention": True},
    "attention_reset_before": {"cell": "gru_reset_before", "attention": True},
    "rnn": {"cell": "rnn"},
}
RAGGED = {"lengths": True, "resets": True, "mask": True}
variants = pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)


@pytest.mark.sampled(3)
@variants
@pytest.mark.parametrize(
    "fields",
    [RAGGED, RAGGED | {"reverse": True, "time_major": True, "precision": "bfloat16"}],
    ids=["forward", "reverse"],
)
def test_with_every_other_option(backend, variant, fields):
    check(Case(**variant, **fields))


@seeded(12)
@hypothesis.given(st.data())
def test_random_cases(backend, data):
    flags = {name: data.draw(st.booleans()) for name in (*RAGGED, "reverse", "time_major")}
    sizes = {name: data.draw(st.sampled_from([3, 1, 2, 16, 17])) for name in ("steps", "inputs", "hidden")}
    others = {"batch": data.draw(st.sampled_from([(3,), (), (2, 3), (40,)]))}
    others["omitted"] = data.draw(st.sampled_from([(), ("bias", "initial_state")]))
    others["precision"] = data.draw(st.sampled_from(["float32", "mixed"]))
    check(Case(**data.draw(st.sampled_from([*VARIANTS.values()])), **flags, **sizes, **others))


@pytest.mark.parametrize(
    "case",
    [
        Case("lstm", batch=(3,), steps=70, hidden=400, projected=150, peepholes=True, **RAGGED),
        Case("gru", batch=(3,), steps=70, hidden=300, attention=True, **RAGGED, reverse=True),
    ],
    ids=str,
)
def test_threads_that_share_the_units(backend, case):
    check(case)


@pytest.mark.no_kernel
@variants
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.sampled(3)
def test_the_reference(variant, reverse):
    case = Case(**variant, **RAGGED, reverse=reverse)
    arguments, expected = solved(case)
    assert_close(jax.jit(with_gradients(functools.partial(case.call, module=jx.reference)))(*arguments), expected, 2e-5)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("cell", MAIN_CELLS)
def test_rows_padded_on_the_left_are_as_if_run_alone(backend, cell, reverse):
    case, padding = Case(cell, mask=True, reverse=reverse), np.array([0, 2, 6, 5, 1])
    arrays, masks, _ = case.arguments({"mask": np.arange(case.steps) >= padding[:, None]})
    results = inference(case)(arrays, masks)
    for row, skipped in enumerate(padding):
        own = jax.tree.map(lambda array: array[row], {name: arrays[name] for name in ("x", "initial_state")})  # noqa: B023
        alone, _ = dataclasses.replace(case, batch=()).oracle(arrays | own | {"x": own["x"][skipped:]}, {})
        outputs, state = jax.tree.map(lambda array: array[row], wide(results))  # noqa: B023
        assert_close((outputs[skipped:], state), alone, 1e-5)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_packed_kernels(backend, precision):
    case = Case(precision=precision, projected=7, peepholes=True, mask=True)
    arguments, (expected_results, expected_gradients) = solved(case)

    def packed(arrays, masks):
        gates = {"kernel": 4, "recurrent_kernel": 4, "projection": 1}
        return case.call(arrays | {name: jx.pack(arrays[name], gates=count) for name, count in gates.items()}, masks)

    results, gradients = run_native(with_gradients(packed), *arguments)
    case.assert_values(results, expected_results)
    case.assert_gradients(gradients, expected_gradients)


def test_a_mask_may_be_numbers():
    case = Case(mask=True)
    (arrays, masks, _), (expected, _) = solved(case)
    case.assert_values(run_native(case.call, arrays, {"mask": masks["mask"] * np.float32(-2)}), expected)


@pytest.mark.no_kernel
@pytest.mark.parametrize("hidden, size", [(0, 3), (3, 0)])
def test_an_empty_projection(hidden, size):
    ones = functools.partial(np.ones, dtype=np.float32)
    outputs, (c, h) = jx.lstm(
        ones((2, 4, 1)), ones((1, 4 * hidden)), ones((size, 4 * hidden)), projection=ones((hidden, size))
    )
    assert (outputs.shape, c.shape, h.shape) == ((2, 4, size), (2, hidden), (2, size)) and c.all() and not outputs.any()


@pytest.mark.no_kernel
@pytest.mark.parametrize(
    "cell, name, shape, message",
    [
        ("lstm", "peepholes", (4, 19), r"peepholes must have shape \(3, 19\), got \(4, 19\)"),
        ("lstm", "projection", (19, 5), r"recurrent_kernel must have shape \(5, 76\) for projection \(19, 5\)"),
        ("lstm", "projection", (19,), "projection must"),
        ("gru", "attention", (5, 6, 1), r"attention must have shape \(5, 6\)"),
        ("rnn", "mask", (6, 5), r"mask must have shape \(5, 6\)"),
    ],
)
def test_bad_shapes(cell, name, shape, message):
    with pytest.raises(ValueError, match=message):
        Case(cell).call(Case(cell).arrays(), {name: np.ones(shape, np.float32)})
