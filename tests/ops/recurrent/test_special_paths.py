"""Calls that leave something out: the kernel, the outputs, or the native forward pass."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ops.recurrent.cases import GATES, MAIN_CELLS, Case, solved, types_of, with_gradients
from support import assert_close, buffers, normal, run_native, targets, wide

import jax_xsmm as jx

RAGGED = {"lengths": True, "resets": True}


@functools.cache
def projected(case):
    """The program without a kernel, its arguments, and the right answers: those for the identity matrix."""
    arrays, masks, cotangents = case.arguments()
    results, gradients = case.expected(arrays | {"kernel": np.eye(case.inputs)}, masks, cotangents)
    arguments = arrays | {"kernel": None}, masks, cotangents
    compiled = jax.jit(with_gradients(case.call)).lower(*arguments).compile()
    return compiled, arguments, results, gradients | {"kernel": None}


@pytest.mark.parametrize(
    "case",
    [
        Case("lstm", inputs=76, **RAGGED),
        Case("gru", "bfloat16", inputs=57, time_major=True),
        Case("gru_reset_before", inputs=57, reverse=True, **RAGGED),
        Case("rnn", inputs=19, omitted=("bias", "initial_state")),
    ],
    ids=str,
)
def test_without_a_kernel_x_is_projected_already(backend, case):
    compiled, arguments, expected_results, expected_gradients = projected(case)
    results, gradients = compiled(*arguments)
    assert types_of(gradients) == types_of(arguments[0])
    case.assert_values(results, expected_results)
    case.assert_gradients(gradients, expected_gradients)


@pytest.mark.parametrize(
    "library", [jx, pytest.param(jx.reference, marks=pytest.mark.no_kernel)], ids=["native", "reference"]
)
def test_a_projected_x_is_not_rounded(library):
    x, options = normal(0, 2, 1, 5), {"activation": None, "dtype": jnp.bfloat16, "out_dtype": jnp.float32}
    assert_close(jax.jit(lambda x: library.rnn(x, None, jnp.eye(5), **options)[0])(x), x, 0)


@pytest.mark.parametrize("kind", GATES)
def test_a_kernel_without_rows_is_not_a_missing_one(kind):
    case = Case(kind, inputs=0)
    arguments, (results, _) = solved(case)
    case.assert_values(run_native(case.call, *arguments[:2]), results)


@functools.cache
def final_state_only(case):
    return jax.jit(lambda *arguments: case.call(*arguments)[1]).lower(case.arrays(), case.masks()).compile()


@pytest.mark.parametrize("cell", ["lstm_cells", "gru_reset_before"])
def test_outputs_that_nobody_reads_are_not_written(backend, cell):
    case = Case(cell, **RAGGED)
    arguments, ((_, expected), _) = solved(case)
    assert not {"c", "h"} & buffers(final_state_only(case).as_text())
    case.assert_values(final_state_only(case)(*arguments[:2]), expected)


@pytest.mark.parametrize(
    "case",
    [
        *(Case(cell, batch=(4,), hidden=3, reverse=True, **RAGGED) for cell in [*MAIN_CELLS, "rnn_gelu"]),
        Case("lstm_cells", "mixed", batch=(4,), hidden=3, reverse=True, time_major=True),
    ],
    ids=str,
)
def test_the_native_backward_pass_reads_the_record_of_a_plain_forward_pass(by_size, case):
    (arrays, masks, cotangents), (_, expected) = solved(case)

    def many(arrays, cotangents):
        pullback = jax.vjp(lambda arrays: case.call(arrays, masks), arrays)[1]
        return jax.vmap(pullback)(jax.tree.map(lambda one: jax.lax.broadcast(one, (256,)), cotangents))[0]

    compiled = jax.jit(many).lower(arrays, cotangents).compile()
    assert targets(compiled) == ["recurrent_backward"]
    case.assert_gradients(jax.tree.map(lambda stack: stack[-1], wide(compiled(arrays, cotangents))), expected)


@pytest.mark.parametrize("rows", [1, 3, 150])
def test_a_bias_gradient_keeps_terms_that_a_long_float32_sum_would_lose(backend, rows):
    cotangent = np.full((500, rows, 4), 5e-8, np.float32)
    cotangent[-1, 0] = 1  # The backward pass starts here.
    x, zeros = np.zeros_like(cotangent), np.zeros((4, 4), np.float32)

    def loss(bias):
        return (jx.rnn(x, None, zeros, bias, activation=None, time_major=True)[0] * cotangent).sum()

    np.testing.assert_allclose(run_native(jax.grad(loss), zeros[0]), cotangent.sum((0, 1), np.float64), rtol=4e-6)
