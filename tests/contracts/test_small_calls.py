"""Calls too small to pay for a foreign call compile to plain JAX, and mean the same."""

import bisect

import jax
import numpy as np
import pytest
from contracts.cases import TOLERANCE, fixture_over, prepare
from contracts.operations import OPERATIONS, VARIANTS
from support import assert_close, buffers, normal, run_native, targets, wide

import jax_xsmm as jx
from jax_xsmm._core.machine import always_native

pytestmark = [pytest.mark.usefixtures("by_size"), pytest.mark.sampled(3)]
case = fixture_over(OPERATIONS + VARIANTS)
MANY = 8192  # So many of any listed call are large.


@pytest.mark.sampled(6)
@pytest.mark.no_kernel
def test_values_and_derivatives(case):
    def everything(point, direction):
        return jax.jvp(case.value_and_gradient, (point,), (direction,))

    compiled = jax.jit(everything).lower(case.point, case.direction).compile()
    assert bool(targets(compiled)) == case.entry.at_any_size
    expected = (case.value, case.gradient), (case.jacobian @ case.direction, case.hessian @ case.direction)
    case.assert_close(compiled(case.point, case.direction), expected)


@pytest.mark.no_kernel
def test_explain_says_so(case):
    entries = jx.explain(case.native, *case.operands)
    assert entries and all(entry.native != ("too small" in entry.reason) for entry in entries)
    assert any(entry.native for entry in entries) == case.entry.at_any_size


def test_a_native_backward_pass_reads_what_a_plain_forward_pass_saved(case):
    """As in `jacrev`, only the backward pass is mapped."""

    def saved_and_gradients(point, cotangents):
        _, pullback = jax.vjp(case.function, point)
        return jax.tree.leaves(pullback), jax.vmap(pullback)(cotangents)[0]

    def natively(point):
        value, pullback = jax.vjp(case.function, point)
        return value, jax.tree.leaves(pullback)

    cotangents = normal(0, MANY, case.value.size)
    compiled = jax.jit(saved_and_gradients).lower(case.point, cotangents).compile()
    assert not {"recurrent_forward", "batch_normalize", "batch_statistics", "brgemm"} & set(targets(compiled))
    saved, gradients = compiled(case.point, cotangents)
    case.assert_close(gradients, wide(cotangents) @ case.jacobian)
    with always_native(True):
        assert_close(saved, run_native(natively, case.point)[1], TOLERANCE)


@pytest.mark.no_kernel
@pytest.mark.parametrize("entry", OPERATIONS, ids=lambda entry: entry.function.__name__)
def test_vmap_makes_a_tiny_call_large_after_it_has_been_differentiated(entry):
    case = prepare(entry)
    points = jax.ShapeDtypeStruct((MANY, case.point.size), np.float32)
    mapped = jax.jit(jax.vmap(case.value_and_gradient)).lower(points)
    with always_native(True):
        expected = jax.jit(jax.vmap(case.value_and_gradient)).lower(points)
    assert buffers(mapped.as_text()) == buffers(expected.as_text()) != set()


@pytest.mark.parametrize("name", ["dense", "batch_norm", "rnn", "brgemm"])
def test_both_sides_of_the_border(name):
    (entry,) = (entry for entry in OPERATIONS if entry.function.__name__ == name)
    case = prepare(entry)

    def is_native(rows):
        return jx.explain(case.native, *(jax.ShapeDtypeStruct(shape, np.float32) for shape in entry.sized(rows)))[
            0
        ].native

    border = bisect.bisect(range(MANY), False, key=is_native)
    for rows in border - 1, border:
        operands = entry.operands(rows)
        compiled = jax.jit(case.native).lower(*operands).compile()
        assert bool(targets(compiled)) == (rows == border)
        assert_close(compiled(*operands), case.reference(*operands), TOLERANCE)


@pytest.mark.parametrize("name", ["dense", "rnn"])
def test_a_packed_kernel_is_native_sooner_as_plain_jax_would_unpack_it(name):
    x, kernels = normal(0, 1, 1, 180), [normal(1, 180, 180, scale=0.1)] * (1 if name == "dense" else 2)
    assert not targets(jax.jit(getattr(jx, name)).lower(x, *kernels).compile())
    actual = run_native(getattr(jx, name), x, *map(jx.pack, kernels))
    assert_close(actual, getattr(jx.reference, name)(x, *kernels), TOLERANCE)


@pytest.mark.no_kernel
def test_an_open_size_counts_as_large():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2"), np.float32)
    exported = jax.export.export(jax.jit(jx.dense), disabled_checks=jx.export_checks())(x, normal(0, 2, 2))
    assert "jax_xsmm_dense_forward" in exported.mlir_module()


def test_a_kernel_of_one_number_is_left_to_xla_but_not_in_a_recurrent_layer():
    x, kernel = normal(0, 64, 1000, 1), normal(1, 1, 1)
    assert not targets(jax.jit(jax.grad(lambda kernel: jx.dense(x, kernel).var())).lower(kernel).compile())
    assert_close(run_native(jx.rnn, x, kernel, kernel / 4), jx.reference.rnn(x, kernel, kernel / 4), TOLERANCE)
