"""Layers that read one input run as one operation, under every transformation."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from rewrite.checks import assert_alike, assert_same, noise
from support import buffers, on_mesh, targets

import jax_xsmm as jx

pytestmark = pytest.mark.usefixtures("kernels")

ARGS = noise(0, 4, 3, 5), *noise(1, 3, 5, 6, scale=0.5), noise(2, 6)

# Each with the number of operations that it takes.
PROGRAMS = {
    "projections": (lambda x, a, b, c, bias: ((x @ a + bias) / 2, x @ b[:, :4], jnp.tanh(x @ c)), 1),
    "swiglu": (lambda x, a, b, c, bias: jax.nn.silu(x @ a) * (x @ b), 1),
    "geglu": (lambda x, a, b, c, bias: (x @ a + bias) * jax.nn.gelu(x @ b - bias, approximate=False), 1),
    "a gate that is returned": (
        lambda x, a, b, c, bias: (up := x @ a, jax.nn.sigmoid(x @ b) * up, jax.nn.relu(x @ c) * up),
        1,
    ),
    "gates in a chain": (lambda x, a, b, c, bias: jnp.tanh(x @ c) * (jnp.tanh(x @ b) * (x @ a)), None),
    "transposed": (lambda x, a, b, c, bias: (jnp.einsum("ijc,ck->kji", x, a), jnp.einsum("kc,ijc->ijk", b.T, x)), None),
    "a gate in another order": (lambda x, a, b, c, bias: jnp.tanh(x[0] @ a[:, :3]) * (x[0] @ b[:, :3]).T, 2),
    "other axes": (lambda x, a, b, c, bias: (x @ a, jnp.einsum("ijc,ik->jck", x, b[:4])), 2),
    "a residual": (lambda x, a, b, c, bias: jnp.tanh(x @ a + x @ b), 2),
    "a kernel from the other": (lambda x, a, b, c, bias: (y := x @ a, x @ (b * y[0, 0])), 2),
    "in a circle": (
        lambda x, a, b, c, bias: (y := 2 * x, p := x @ a, q := x @ b, r := y @ a, s := y @ c, p, r, q + r, s + p)[5:],
        None,
    ),
    "one is not read": (lambda x, a, b, c, bias: (x @ a, jax.lax.stop_gradient(x @ b)), 1),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_same_function(name):
    function, count = PROGRAMS[name]
    names = assert_same(function, *ARGS)
    assert count is None or names == ["dense"] * count


@pytest.mark.parametrize("moving", range(4))
def test_one_gradient_through_a_chain_of_gates(moving):
    def function(x, a, b, c):
        first = x @ a
        second = jnp.tanh(x @ b) * first
        return jnp.sin(jnp.tanh(x @ c) * second).sum()

    assert len(jx.explain(jx.accelerate(function), *ARGS[:4])) == 1
    assert_alike(*(jax.jit(jax.grad(one, moving))(*ARGS[:4]) for one in (jx.accelerate(function), function)))


def test_a_later_layer_waits_for_a_write():
    def function(x, kernel):
        reference = jax.new_ref(kernel)
        y = x @ kernel
        reference[...] = 2 * kernel
        return y, x @ reference[...]

    assert_alike(jax.jit(jx.accelerate(function))(*ARGS[:2]), jax.jit(function)(*ARGS[:2]))


def both(x, a, b, c, bias):
    return x @ c + bias, jax.nn.silu(x @ a) * (x @ b + bias)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_the_gradient_of_the_input_is_summed_in_the_kernels(dtype, backend):
    args = [jnp.asarray(one, dtype) for one in ARGS]
    assert_same(both, *args, tolerance=2e-5 if dtype == np.float32 else 0.05)
    pull_back = jax.jit(lambda dy, *args: jax.vjp(jx.accelerate(both), *args)[1](dy)[0])
    compiled = pull_back.lower(both(*args), *args).compile()
    assert targets(compiled).count("dense_backward") == 3
    assert "dx_so_far" in buffers(compiled.as_text()) and not re.search(r" (add|copy)\(", compiled.as_text())


@pytest.mark.sampled(8)
@pytest.mark.parametrize("mapped", [*itertools.combinations(range(5), 1), (1, 2, 3), (0, 1), (0, 1, 2, 3, 4)], ids=str)
@pytest.mark.parametrize("moving", [0, 1, 2, 4])
def test_some_operands_are_mapped_and_differentiated_twice(mapped, moving):
    axes = [0 if index in mapped else None for index in range(5)]
    args = [one if axis is None else np.stack([one, -one]) for one, axis in zip(ARGS, axes)]

    def outside(function):
        return jax.vmap(jax.grad(lambda *args: sum(jnp.sin(one).sum() for one in function(*args)), moving), axes)

    assert_same(both, *args, outside=outside, tolerance=1e-4)


def test_a_result_is_mapped_only_with_its_own_operands():
    def outside(function):
        return jax.vmap(function, (None, 0, None, None, None), (None, 0))

    assert_same(both, ARGS[0], np.stack([ARGS[1], ARGS[2]]), *ARGS[2:], outside=outside)


@pytest.mark.parametrize("index", [0, 1])
def test_it_can_be_transposed_where_it_is_linear(index):
    def function(one):
        x, a, b = map(jnp.asarray, (*ARGS[:index], one, *ARGS[index + 1 : 3]))
        return x @ a + 2 * (x @ b) if index == 0 else (x @ a) * jnp.tanh(x @ b)

    dy = function(ARGS[index])
    assert_alike(jax.linear_transpose(jx.accelerate(function), ARGS[index])(dy), jax.vjp(function, ARGS[index])[1](dy))


@pytest.mark.parametrize("policy", [None, jax.checkpoint_policies.dots_with_no_batch_dims_saveable])
def test_checkpoint(policy):
    assert_same(both, *ARGS, outside=lambda function: jax.checkpoint(function, policy=policy))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_rows(kind):
    with on_mesh(kind):
        assert_same(both, jax.device_put(ARGS[0], jax.P("a")), *ARGS[1:])


@pytest.mark.smoke
def test_a_tied_head_reads_its_kernel_where_it_lies():
    step = jax.jit(jax.grad(jx.accelerate(lambda table, x: jnp.sin(x @ table.T).sum())))
    compiled = step.lower(ARGS[1].T, ARGS[0]).compile()
    assert {"transposed_kernel", "dtransposed_kernel"} <= buffers(compiled.as_text())
    assert_alike(compiled(ARGS[1].T, ARGS[0]), jax.grad(lambda table: jnp.sin(ARGS[0] @ table.T).sum())(ARGS[1].T))
