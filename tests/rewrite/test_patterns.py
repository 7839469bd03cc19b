"""Programs at the edges of the patterns, which the generators do not reach."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from rewrite import layer_programs, loop_programs
from rewrite.checks import BIAS, CELLS, KERNEL, XS, X, assert_alike, assert_same, found, noise, only
from rewrite.loop_programs import Choices

import jax_xsmm as jx


def normalised(x, scale=1.0, bias=0.0):
    return (x - x.mean(0)) * jax.lax.rsqrt(x.var(0) + 1e-3) * scale + bias


@pytest.mark.parametrize("miss", loop_programs.MISSES)
def test_no_near_miss_is_taken_for_a_cell(miss):
    """Only traced: the slow tests run them."""
    own = Choices(loop_programs.MISSES[miss][0], miss, reset="before", batch=(4,))
    program = loop_programs.program(own)
    assert not only(found(jx.accelerate(program.function), *program.args), *CELLS)


@pytest.mark.parametrize("kind", loop_programs.GATES)
def test_the_cells_that_the_near_misses_spoil_are_found(kind):
    program = loop_programs.program(Choices(kind, reset="before", batch=(4,)))
    assert len(only(found(jx.accelerate(program.function), *program.args), *CELLS)) == 1


@pytest.mark.parametrize("miss", layer_programs.NORM_MISSES)
def test_no_near_miss_is_taken_for_a_batch_norm(miss):
    program = layer_programs.batch_norm(0, miss)
    assert not found(jx.accelerate(program.function), *program.args)


@pytest.mark.smoke
@pytest.mark.parametrize("reverse", [False, True])
def test_resets_before_and_after_a_step_in_either_direction(reverse):
    own = Choices("rnn", reset="both", reverse=reverse, batch=(8,), shown=("h", "old h", "carried h"))
    loop_programs.program(own).check()


@pytest.mark.sampled(2)
@pytest.mark.parametrize("sizes", [{"steps": 0}, {"batch": (0,)}, {"inputs": 0}, {"hidden": 0}, {"hidden": 1}], ids=str)
def test_loops_with_sizes_of_0_and_1(sizes):
    program = loop_programs.program(Choices("rnn", layout="joined", **sizes))
    dataclasses.replace(program, counts={}).check()


@pytest.mark.parametrize(("rows", "depth", "columns"), [(0, 2, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_layers(rows, depth, columns):
    def function(x, kernel, bias):
        y = jnp.tanh(x @ kernel + bias)
        return normalised(y) if rows and depth else y

    assert_same(function, noise(0, rows, depth), noise(1, depth, columns), noise(2, columns))


def test_an_unknown_cell_loses_the_products_of_its_inputs():
    def function(kernel, bias, h, xs):
        def step(h, x):
            h = jnp.sin(x @ kernel + bias + h @ kernel.T)
            return h, h @ kernel

        return jax.lax.scan(step, h, xs, reverse=True)

    assert_same(function, KERNEL, BIAS, X, XS)
    assert "x float32[20,4]" in jx.explain(jx.accelerate(function), KERNEL, BIAS, X, XS)[0].arrays


@pytest.mark.parametrize(("most", "expected"), [(1, "resets"), (2, "factors")])
def test_a_mask_that_is_made_before_the_loop(most, expected):
    def function(kernel, h, xs, done):
        masks = (most - done.astype(np.float32))[..., None]
        return jax.lax.scan(lambda h, x: (jnp.tanh((h * x[1]) @ kernel + x[0]), h), h, (xs, masks))

    assert only(assert_same(function, KERNEL, X, XS, XS[..., 0] > 0), *CELLS) == ["rnn"]
    assert expected in jx.explain(jx.accelerate(function), KERNEL, X, XS, XS[..., 0] > 0)[0].arrays


def test_a_state_whose_features_come_first():
    def function(kernel, h, xs):
        return jax.lax.scan(lambda h, x: (jnp.tanh(kernel @ h + x + BIAS[:, None] + BIAS), h), h, xs)

    assert assert_same(function, KERNEL, X, XS) == ["rnn"]


def test_carries_that_swap_stay_or_are_weak():
    def function(kernel, h, xs):
        def step(carry, x):
            h, a, b, same, count, constant = carry
            h = jnp.tanh(h @ kernel + x * a + same * constant + count)
            return (h, b, a, same, count + 0.1, 2.0), (count, 1.0, kernel, x, h)

        return jax.lax.scan(step, (h, h, -h, h, 0.0, 1.0), xs)

    assert assert_same(function, KERNEL, X, XS) == ["rnn"]


def test_a_cell_without_inputs_and_one_that_feeds_on_its_own_output():
    def function(kernel, h):
        def decode(carry, _):
            h = jnp.tanh(carry[0] @ kernel + carry[1])
            return (h, jax.nn.softmax(h)), h

        free = jax.lax.scan(lambda h, _: (jnp.tanh(h @ kernel), h), h, length=5)
        return free, jax.lax.scan(decode, (h, h), length=5)

    assert only(assert_same(function, KERNEL, X), *CELLS) == ["rnn"]


def test_a_cell_that_is_jitted_and_called_twice_in_a_step():
    own = Choices("lstm", layout="apart", biases="both")

    @jax.jit
    def cell(weights, state, x):
        return loop_programs.Cell(own, lambda name, *_: weights["bias" in name], None).lstm(state, x, False)[0]

    def function(weights, h, xs):
        def step(states, x):
            first = cell(weights, states[0], x)
            return (first, cell(weights, states[1], first[1])), None

        return jax.lax.scan(step, ((h, h), (h, h)), xs)

    assert found(jx.accelerate(function), (KERNEL, BIAS), X, XS) == ["lstm"] * 2


def test_a_custom_vjp_on_a_cells_input_sees_each_step():
    @jax.custom_vjp
    def unit_gradient(x):
        return x

    unit_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent / jnp.linalg.norm(cotangent),))

    def function(kernel, h, xs):
        return jax.lax.scan(lambda h, x: (jnp.tanh(h @ kernel + x @ unit_gradient(kernel)), h), h, xs)

    assert_same(function, KERNEL, X, XS, forward=False)


def test_two_norms_that_share_their_statistics():
    def function(x, scale, bias):
        centred, root = x - x.mean(0), jax.lax.rsqrt(x.var(0) + 1e-3)
        return centred * (root * scale), centred * (root * bias), root

    assert assert_same(function, X, BIAS, BIAS + 1) == ["batch_norm"]


def test_two_norms_that_swap_their_statistics():
    def function(a, b):
        (mean_a, var_a), (mean_b, var_b) = (a.mean(0), a.var(0)), (b.mean(0), b.var(0))
        return (a - mean_a) / jnp.sqrt(var_a + 1e-3) + mean_b, (b - mean_b) / jnp.sqrt(var_b + 1e-3) + mean_a

    assert_same(function, X, KERNEL)


def test_a_norm_that_is_scaled_by_its_own_statistics():
    assert_same(lambda x: normalised(x, jnp.exp(x.mean(0)), jnp.cos(x.max(0))), X)


def test_a_norm_whose_statistics_are_never_formed():
    def function(x):
        sums = x.sum(0)
        return (x - 0.125 * sums - 0.125 * sums) * jax.lax.rsqrt((x * x).sum(0) / 4 + 0.5 - sums * sums / 16)

    assert assert_same(function, X) == ["batch_norm"]


def test_a_residual_that_is_another_norm():
    def function(x, kernel, bias):
        return jax.nn.relu(normalised(x, bias) + normalised(x @ kernel, 1 + bias, bias))

    assert only(assert_same(function, X, KERNEL, BIAS), "batch_norm") == ["batch_norm"] * 2


def test_a_bias_that_is_another_product():
    def function(x, kernel):
        return jnp.tanh(x[0] @ kernel + kernel @ x[1]), (x @ kernel + kernel[0] @ x).T

    assert assert_same(function, X, KERNEL) == ["dense"] * 4


def test_constants_that_print_alike_stay_apart():
    def function(x):
        return x * np.array(0.501, np.float32), x * np.array(0.502, np.float32), x * 0.0, 1 / (x * -0.0)

    with np.printoptions(precision=1):
        assert_alike(jx.accelerate(function)(X), jax.jit(function)(X))


@pytest.mark.parametrize("dtype", [np.float16, np.int32, np.complex64])
def test_other_types_are_left(dtype):
    def function(kernel, h, xs):
        return jax.lax.scan(lambda h, x: (h @ kernel + x @ kernel, h), h, xs)

    args = [(2 * array).astype(dtype) for array in (KERNEL, X, XS[:2])]
    assert not found(jx.accelerate(function), *args)
    assert_alike(jx.accelerate(function)(*args), jax.jit(function)(*args), 5e-3)


def test_layers_that_are_spelt_alike_share_a_trace_only_if_their_shapes_agree():
    def function(a, b, c, d):
        return [jnp.tanh(jnp.tensordot(*pair, (1, 0))) for pair in [(a, b), (c, d), (a + 1, 2 * b)]]

    assert assert_same(function, noise(0, 2, 5), noise(1, 5, 3, 4), noise(2, 2, 5, 3), noise(3, 5, 4)) == ["dense"] * 3
