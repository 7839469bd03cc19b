"""Recurrent layers on real sequences: lengths, resets, both directions, streaming and memory."""

import dataclasses
import functools
import itertools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies
from ops.recurrent.cases import (
    BOTH_PASSES,
    MAIN_CELLS,
    Case,
    check,
    compile_native,
    inference,
    solved,
    training,
    with_gradients,
)
from support import assert_close, seeded, wide

FLAGS = ("lengths", "resets", "reverse", "time_major")
SHOWING_CELLS = ["lstm_cells", "gru", "gru_reset_before", "rnn"]
COMBINATIONS = [dict(zip(FLAGS, values)) for values in itertools.product([False, True], repeat=len(FLAGS))]


def ragged(cell, precision="float32", **fields):
    return Case(cell, precision, lengths=True, resets=True, **fields)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("case", [Case(cell, **flags) for cell in SHOWING_CELLS for flags in COMBINATIONS], ids=str)
def test_every_combination_of_options(backend, case):
    check(case)


@pytest.mark.parametrize("precision", ["bfloat16", "mixed"])
@pytest.mark.parametrize("cell", SHOWING_CELLS)
def test_ragged_batches_in_bfloat16(backend, cell, precision):
    check(ragged(cell, precision, reverse=precision == "bfloat16", time_major=precision == "mixed"))


@pytest.mark.parametrize("cell", MAIN_CELLS)
def test_reversed_rows_of_different_lengths(backend, cell):
    case = Case(cell, batch=(4,), steps=5, lengths=True, reverse=True)
    check(case, case.arguments({"lengths": np.array([4, 5, 0, 1], np.int32)}))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("cell", SHOWING_CELLS)
class TestMasks:
    def test_lengths_are_clamped(self, backend, cell, reverse):
        case = Case(cell, lengths=True, reverse=reverse)
        check(case, case.arguments({"lengths": np.array([-1, 7, -(2**31), 2**31 - 1, 3], np.int32)}))

    def test_a_batch_of_only_padding_keeps_its_state_despite_resets(self, backend, cell, reverse):
        case = ragged(cell, reverse=reverse)
        arguments = case.arguments({"lengths": np.zeros(5, np.int32), "resets": np.ones((5, 6), bool)})
        check(case, arguments)
        assert_close(inference(case)(*arguments[:2])[1], arguments[0]["initial_state"], 0)

    def test_resets_in_the_padding_are_ignored(self, backend, cell, reverse):
        case = ragged(cell, reverse=reverse)
        arrays, masks, cotangents = case.arguments()
        padding = case.padding(masks)
        with_resets = training(case)(arrays, masks | {"resets": padding}, cotangents)
        assert_close(with_resets, training(case)(arrays, masks | {"resets": np.zeros_like(padding)}, cotangents), 0)

    def test_a_reset_at_the_first_step(self, backend, cell, reverse):
        """It zeroes the initial state going forward, and the final state in reverse."""
        case = Case(cell, resets=True, reverse=reverse)
        arguments = case.arguments({"resets": np.tile(np.arange(6) == 0, (5, 1))})
        (_, final), gradients = training(case)(*arguments)
        assert not np.any(final if reverse else gradients["initial_state"])
        check(case, arguments)

    def test_each_episode_runs_as_if_alone(self, backend, cell, reverse):
        case = Case(cell, resets=True, reverse=reverse)
        arrays = case.arrays()
        arrays["initial_state"] = jax.tree.map(np.zeros_like, arrays["initial_state"])
        outputs, _ = inference(case)(arrays, {"resets": np.tile(np.arange(6) == 2, (5, 1))})
        episodes = [case.oracle(arrays | {"x": x}, {})[0][0] for x in np.split(np.asarray(arrays["x"]), [2], axis=1)]
        case.assert_values(outputs, jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *episodes))

    def test_nan_does_not_cross_a_reset(self, backend, cell, reverse):
        case = Case(cell, resets=True, reverse=reverse)
        arrays, masks, cotangents = case.arguments({"resets": np.tile(np.isin(np.arange(6), [2, 4]), (5, 1))})
        poisoned = np.array(arrays["x"])
        poisoned[:, 2:4] = np.nan

        def other_episodes(x):
            (outputs, state), gradients = wide(training(case)(arrays | {"x": x}, masks, cotangents))
            sequences = jax.tree.map(lambda array: array[:, [0, 1, 4, 5]], (outputs, gradients["x"]))
            return sequences, state, gradients["initial_state"]

        assert_close(other_episodes(poisoned), other_episodes(arrays["x"]), 0)


@pytest.mark.parametrize(
    "lengths",
    [
        [4, 6, 0, 1, 9],
        np.array([4, 127, -128, 1, 0], np.int8),
        np.array([4, 255, 0, 1, 128], np.uint8),
        np.array([4, 2**32 - 1, 0, 1, 2**31], np.uint32),
        np.array([4, 2**32 + 1, -(2**32) + 1, 1, 2**31], np.int64),
    ],
    ids=["list", "int8", "uint8", "uint32", "int64"],
)
def test_lengths_of_any_integer_type(lengths):
    case = Case("gru")
    arrays, masks = case.arrays(), {"lengths": lengths}
    with jax.enable_x64():
        results = case.call(arrays, masks)
    case.assert_values(results, case.oracle(arrays, masks)[0])


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("cell", SHOWING_CELLS)
def test_chunks_give_what_one_long_call_gives(backend, cell, reverse):
    chunk = ragged(cell, reverse=reverse)
    whole = dataclasses.replace(chunk, steps=3 * chunk.steps)
    masks = whole.masks()
    masks["resets"][::2, chunk.steps] = True  # On the seam between two calls.
    arrays, _, _ = whole.arguments(masks)
    state, outputs, starts = arrays["initial_state"], {}, range(0, whole.steps, chunk.steps)
    for start in reversed(starts) if reverse else starts:
        window = np.s_[:, start : start + chunk.steps]
        outputs[start], state = inference(chunk)(
            arrays | {"x": np.asarray(arrays["x"])[window], "initial_state": state},
            {"lengths": masks["lengths"] - start, "resets": masks["resets"][window]},
        )
    joined = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *(outputs[start] for start in starts))
    whole.assert_values((joined, state), whole.oracle(arrays, masks)[0])


def step_by_step(case):
    """The time-major `case` as a scan of one-step calls."""

    def stream(arrays, masks):
        def step(state, inputs):
            x, masks = jax.tree.map(lambda array: array[None], inputs)
            outputs, state = case.call(arrays | {"x": x, "initial_state": state}, masks)
            return state, outputs[0]

        state, outputs = jax.lax.scan(step, arrays["initial_state"], (arrays["x"], masks))
        return outputs, state

    return stream


@functools.cache
def streamed_training(case):
    return compile_native(with_gradients(step_by_step(case)), *case.arguments(), calls=BOTH_PASSES)


@pytest.mark.parametrize("cell", MAIN_CELLS)
def test_one_step_calls_in_a_scan(backend, cell):
    case = Case(cell, resets=True, time_major=True)
    arguments, expected = solved(case)
    results, gradients = streamed_training(case)(*arguments)
    case.assert_values(results, expected[0])
    case.assert_gradients(gradients, expected[1])


def test_a_bfloat16_lstm_streams_for_a_thousand_calls(backend):
    """The cell grows by steps far below bfloat16's resolution, so it stalls if the state is ever rounded."""
    whole = Case("lstm", "bfloat16", batch=(2,), steps=1000, omitted=("initial_state",))
    arrays = whole.arrays()
    arrays["bias"] = jnp.asarray(np.repeat([-4.0, 10.0, 4.0, 0.0], whole.hidden), jnp.bfloat16)
    one_step, state = jax.jit(whole.call), None
    for x in np.split(np.asarray(arrays["x"]), whole.steps, axis=1):
        _, state = one_step(arrays | {"x": x, "initial_state": state}, {})
    assert [part.dtype for part in state] == [jnp.float32, jnp.float32]
    whole.assert_values(state, inference(whole)(arrays, {})[1])
    whole.assert_values(state, whole.oracle(arrays, {})[0][1])


def scratch_bytes(program):
    return program.memory_analysis().temp_size_in_bytes


@pytest.mark.no_kernel
@pytest.mark.parametrize("cell", MAIN_CELLS)
def test_an_undifferentiated_call_saves_no_gates(cell):
    case = ragged(cell, steps=10_000)
    one_gate_in_bfloat16 = 2 * np.prod(case.positions) * case.hidden
    assert scratch_bytes(inference(case)) < one_gate_in_bfloat16


@pytest.mark.no_kernel
@pytest.mark.parametrize("cell", MAIN_CELLS)
def test_training_memory_is_linear_in_time(cell):
    short, long = (scratch_bytes(training(Case(cell, steps=steps))) for steps in (1_000, 10_000))
    assert long <= 10.1 * short


@pytest.mark.sampled(2)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("cell", SHOWING_CELLS)
@seeded(examples=20)
@hypothesis.given(
    lengths=numpy_strategies.arrays(np.int32, 5, elements=st.integers(-1, 7)),
    resets=numpy_strategies.arrays(bool, (5, 6), fill=st.nothing()),
)
def test_any_lengths_and_resets(backend, cell, reverse, lengths, resets):
    case = ragged(cell, reverse=reverse)
    check(case, case.arguments({"lengths": lengths, "resets": resets}))


@seeded(examples=20)
@hypothesis.given(
    st.builds(
        Case,
        cell=st.sampled_from([*SHOWING_CELLS, "lstm", "rnn_sigmoid"]),
        precision=st.sampled_from(["float32", "bfloat16", "mixed"]),
        batch=st.lists(st.integers(1, 7), max_size=2).map(tuple),
        steps=st.integers(1, 12),
        inputs=st.integers(1, 70),
        hidden=st.integers(4, 70),  # Below that, a gradient can be one sum that cancels, with no scale to judge it by.
        **dict.fromkeys(FLAGS, st.booleans()),
    )
)
def test_any_shape(backend, case):
    check(case)
