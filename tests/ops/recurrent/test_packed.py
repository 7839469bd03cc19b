"""Recurrent layers with kernels from `jx.pack`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ops.recurrent.cases import BOTH_PASSES, GATES, MAIN_CELLS, Case, compile_native, solved, types_of, with_gradients

import jax_xsmm as jx

KERNELS = ("kernel", "recurrent_kernel")
pack = jax.jit(jx.pack, static_argnames=("dtype", "gates"))
unpack = jax.jit(jx.unpack)


def padding_of(kernel):
    return np.asarray(pack(np.ones(kernel.shape, kernel.dtype), gates=kernel.gates).panels) == 0


def with_nan_padding(kernel):
    return jax.tree.map(lambda panels: np.where(padding_of(kernel), np.array(np.nan, panels.dtype), panels), kernel)


@functools.cache
def programs(case, names, gates):
    """The arrays with these kernels packed, and the programs for inference and for training."""
    (arrays, masks, cotangents), _ = solved(case)
    arrays = arrays | {name: pack(arrays[name], gates=gates) for name in names}
    inference = compile_native(case.call, arrays, masks, calls=["recurrent_forward"])
    return arrays, inference, compile_native(with_gradients(case.call), arrays, masks, cotangents, calls=BOTH_PASSES)


def check_packed(case, names=KERNELS, gates=None, prepare=lambda kernel: kernel):
    (_, masks, cotangents), (expected_results, expected_gradients) = solved(case)
    arrays, inference, training = programs(case, names, gates or GATES[case.kind])
    arrays = arrays | {name: prepare(arrays[name]) for name in names}
    results, gradients = training(arrays, masks, cotangents)
    case.assert_values(inference(arrays, masks), expected_results)
    case.assert_values(results, expected_results)
    assert jax.tree.structure(gradients) == jax.tree.structure(arrays)
    assert jax.tree.leaves(types_of(gradients)) == jax.tree.leaves(types_of(arrays))
    case.assert_gradients(gradients | {name: unpack(gradients[name]) for name in names}, expected_gradients)
    for name in names:  # Or it would count towards a global gradient norm.
        assert not np.asarray(gradients[name].panels)[padding_of(arrays[name])].any()


@pytest.mark.sampled(3)
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "mixed"])
@pytest.mark.parametrize("cell", MAIN_CELLS)
def test_both_kernels_packed(backend, cell, precision):
    check_packed(Case(cell, precision))


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "mixed"])
@pytest.mark.parametrize("cell", MAIN_CELLS)
def test_the_padding_of_a_packed_kernel_reaches_nothing(backend, cell, precision):
    check_packed(Case(cell, precision), prepare=with_nan_padding)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("case", [Case("lstm"), Case("gru", "bfloat16"), Case("gru_reset_before", "mixed")], ids=str)
def test_one_packed_and_one_plain(backend, case, name):
    check_packed(case, (name,))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "case",
    [
        Case("lstm", "bfloat16_weights"),
        Case("gru", hidden=1, inputs=1),
        Case("lstm", hidden=100, batch=(1,), steps=1),
        Case("gru", "bfloat16", hidden=64, inputs=64, batch=(32,)),
        Case("lstm_cells", hidden=100, inputs=65, batch=(70,), steps=9, lengths=True, resets=True),
        Case("gru_reset_before", hidden=520, inputs=130, batch=(3,), lengths=True, resets=True, reverse=True),
    ],
    ids=str,
)
def test_sizes_and_options(backend, case):
    check_packed(case)


@pytest.mark.parametrize("case", [Case("lstm"), Case("gru", "bfloat16")], ids=str)
def test_kernels_packed_without_gates_are_still_right(backend, case):
    check_packed(case, gates=1)


def test_packing_as_bfloat16_sets_the_compute_type(backend):
    case = Case("lstm", "bfloat16")
    arrays, float32_arrays = case.arrays(), Case("lstm").arrays()
    packed = {name: pack(float32_arrays[name], dtype=jnp.bfloat16, gates=4) for name in KERNELS}
    results = jx.lstm(**arrays | packed)
    assert results[0].dtype == jnp.bfloat16
    case.assert_values(results, case.oracle(arrays, {})[0])
