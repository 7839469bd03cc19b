"""Weights that do not change are packed once, and mean what they did."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from rewrite.checks import assert_alike, assert_same, compilations, equations, noise

import jax_xsmm as jx

pytestmark = pytest.mark.usefixtures("kernels")


def conv(x, kernel, stride=1):
    return lax.conv_general_dilated(x, kernel, (stride,) * 2, "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


LAYERS = {
    "dense": (lambda x, kernel: jnp.tanh(x @ kernel), (5, 7), (7, 19)),
    "transposed kernel": (lambda x, kernel: x @ kernel.T, (5, 7), (19, 7)),
    "part of a kernel": (lambda x, kernel: x @ kernel[:, 3:20], (5, 7), (7, 30)),
    "one input": (lambda x, kernel: jax.nn.silu(x @ kernel[0:7]) * (x @ kernel[7:]), (5, 7), (14, 19)),
    "pointwise": (conv, (2, 3, 4, 6), (1, 1, 6, 19)),
    "gathered": (functools.partial(conv, stride=2), (1, 5, 4, 6), (3, 3, 6, 19)),
    "in place": (conv, (5, 3, 4, 6), (2, 3, 6, 35)),
    "channels first": (lambda x, kernel: lax.conv(x, kernel, (1, 1), "VALID"), (2, 6, 4, 5), (19, 6, 2, 3)),
}


def is_packed(function, *args):
    return "packed once" in str(jx.explain(jx.accelerate(function), *args))


@pytest.mark.sampled(6)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("name", LAYERS)
def test_a_kernel_that_is_closed_over(backend, name, dtype):
    layer, *shapes = LAYERS[name]
    x, kernel = noise(0, *shapes[0], dtype=dtype), jnp.asarray(noise(1, *shapes[1], scale=0.3))

    def function(x):
        return layer(x, kernel.astype(dtype))

    assert_same(function, x, tolerance=2e-5 if dtype is np.float32 else 2e-2)
    assert is_packed(function, x) and not is_packed(layer, x, kernel.astype(dtype))


def test_a_constant_that_is_passed_to_the_accelerated_function():
    layer, x, kernel = LAYERS["pointwise"][0], noise(0, 2, 3, 4, 6), jnp.asarray(noise(1, 1, 1, 6, 19))
    function = jax.jit(functools.partial(jx.accelerate(layer), kernel=kernel))
    assert_alike(function(x), layer(x, kernel))
    assert "packed_kernel" in function.lower(x).as_text()


def automaton(state, kernel):
    def step(state, _):
        return jnp.tanh(conv(state, kernel)), state.sum()

    return lax.scan(step, state, length=5)


@pytest.mark.smoke
@pytest.mark.parametrize("mapped", [False, True])
def test_the_kernel_of_a_loop_is_packed_before_it(mapped):
    state, kernel = noise(0, 2, 3, 4, 6), noise(1, 2, 3, 6, 6, scale=0.3)
    outside = functools.partial(jax.vmap, in_axes=(None, 0)) if mapped else lambda function: function
    assert_same(automaton, state, np.stack([kernel, -kernel]) if mapped else kernel, outside=outside)
    (loop,) = (
        one for one in jax.make_jaxpr(jx.accelerate(automaton))(state, kernel).eqns if one.primitive.name == "scan"
    )
    assert is_packed(automaton, state, kernel)
    assert not {"pad", "transpose"} & {one.primitive.name for one in equations(loop.params["jaxpr"])}


@pytest.mark.smoke
@pytest.mark.parametrize("shape", [(2, 3, 6, 6), (6, 6)], ids=["conv", "dense"])
def test_the_kernel_of_a_while_loop(shape):
    def function(state, kernel, limit):
        def step(own):
            return jnp.tanh(conv(own[0], kernel) if kernel.ndim == 4 else own[0] @ kernel), own[1] + 1.0

        return lax.while_loop(lambda own: own[1] < limit, step, (state, 0.0))

    def with_tangents(function):
        return jax.jit(lambda *args: jax.jvp(function, args, args))

    args = noise(0, 2, 3, 4, 6), noise(1, *shape, scale=0.3), np.float32(3)
    assert_alike(with_tangents(jx.accelerate(function))(*args), with_tangents(function)(*args))
    assert is_packed(function, *args)
    mapped, limits = jax.vmap(function, (None, None, 0)), np.float32([1, 3])
    assert_alike(jax.jit(jx.accelerate(mapped))(*args[:2], limits), mapped(*args[:2], limits))


def test_a_kernel_that_is_used_many_times_is_packed_once():
    kernel = jnp.asarray(noise(1, 6, 6))

    def function(x):
        return functools.reduce(lambda x, _: jnp.tanh(x @ kernel), range(5), x)

    assert_same(function, x := noise(0, 4, 6))
    assert len(jax.make_jaxpr(jx.accelerate(function))(x).consts) == 2


@pytest.mark.no_kernel
def test_shapes_are_found_from_weights_that_were_donated():
    kernel = jnp.ones((6, 19))
    kernel.delete()
    assert jax.eval_shape(jx.accelerate(lambda x: jnp.tanh(x @ kernel)), noise(0, 4, 6)).shape == (4, 19)


def test_a_kernel_that_the_loop_changes_is_not():
    def function(state, kernel):
        return lax.scan(lambda own, _: ((jnp.tanh(conv(*own)), own[1] * 0.9), None), (state, kernel), length=5)[0]

    args = noise(0, 2, 3, 4, 6), noise(1, 2, 3, 6, 6, scale=0.3)
    assert_same(function, *args)
    assert not is_packed(function, *args)


def test_outside_jit_a_call_sees_the_weights_as_they_are_now():
    x, kernel = noise(0, 2, 3, 4, 6), noise(1, 1, 1, 6, 19)
    function = jx.accelerate(lambda x: conv(x, kernel))
    first = np.asarray(function(x))
    kernel *= 2
    with compilations() as compiled:
        second = function(x)
    assert not compiled
    np.testing.assert_array_equal(second, 2 * first)


@pytest.mark.no_kernel
@pytest.mark.usefixtures("by_size")
@pytest.mark.parametrize(
    ("rows", "side", "expected"), [(64, 512, True), (4096, 512, False), (64, 32, False), (64, 8200, False)]
)
def test_it_takes_few_rows_and_weights_of_a_middling_size(rows, side, expected):
    kernel = np.broadcast_to(np.float32(1), (side, side))
    assert is_packed(lambda x: jax.nn.relu(x @ kernel), np.ones((rows, side), np.float32)) == expected
