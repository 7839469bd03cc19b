"""The fused activations: their error bounds, their limits and their names."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ops.dense.oracle import FUNCTIONS, KINKED, NAMES, value_and_slope
from support import assert_close, normal, targets, wide

import jax_xsmm as jx
from jax_xsmm._core import activations

WIDTH = 67  # Whole vectors and a masked tail, at every vector width.
LARGEST = np.finfo(np.float32).max


@functools.cache
def compiled_activation(name, shape):
    def activation(z, cotangent):
        y, pull_back = jax.vjp(lambda z: jx.dense(z, np.eye(shape[1], dtype=np.float32), activation=name), z)
        return y, *pull_back(cotangent)

    argument = jax.ShapeDtypeStruct(shape, jnp.float32)
    compiled = jax.jit(activation).lower(argument, argument).compile()
    assert targets(compiled) == ["dense_forward", "dense_backward"]
    return compiled


def native_value_and_slope(name, z, cotangent=1.0):
    """Through an identity kernel, so the activation is the only source of error."""
    z = np.asarray(z, np.float32)
    return wide(compiled_activation(name, z.shape)(z, np.full_like(z, cotangent)))


def column(*values):
    """Gives each value a row of its own, because the zeros of a wider identity would turn infinity into NaN."""
    return np.array(values, np.float32)[:, None]


@functools.cache
def sweep(name):
    """Inputs of every magnitude, densest where the functions bend or underflow, with their true results."""
    points = 1000 * WIDTH
    spans = [np.linspace(0, 2, points), np.linspace(2, 20, points), np.linspace(20, 110, points)]
    magnitudes = np.concatenate([*spans, np.geomspace(1e-37, 3e38, points)])
    z = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
    z = wide(np.random.default_rng(0).permutation(z).reshape(-1, WIDTH))
    return z, *value_and_slope(name, z)


def assert_within(error, bound, z):
    outside = ~(error <= bound)  # NaN is outside too.
    assert not outside.any(), f"{outside.sum()} errors over the bound, such as {error[outside][:5]} at {z[outside][:5]}"


@pytest.mark.no_kernel
@pytest.mark.parametrize("name", NAMES)
def test_the_oracle_is_the_jax_function(name):
    z = np.linspace(-12, 12, 97)
    with jax.enable_x64():
        expected = jax.jit(jax.vmap(jax.value_and_grad(FUNCTIONS[name])))(z)
    assert_close(value_and_slope(name, z), expected, 1e-13)


@pytest.mark.no_kernel
def test_the_oracle_has_every_activation():
    assert sorted(activations.FUNCTIONS) == sorted(NAMES)


@pytest.mark.parametrize("name", ["relu", "relu6"])
def test_the_plain_clips_are_exact(backend, name):
    z, *expected = sweep(name)
    np.testing.assert_array_equal(native_value_and_slope(name, z), expected)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", KINKED)
def test_the_slope_at_each_kink_is_that_of_jax(backend, name):
    z = column(-3, 0, 3, 6)
    expected = np.vectorize(jax.jit(jax.value_and_grad(FUNCTIONS[name])))(z)
    np.testing.assert_allclose(native_value_and_slope(name, z), expected, rtol=2e-7)


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "hard_sigmoid"])
def test_relative_error_of_the_gates(backend, name):
    z, expected, _ = sweep(name)
    actual, _ = native_value_and_slope(name, z)
    flushed = (np.abs(expected) < 1e-37) & (actual == 0)
    assert_within(np.where(flushed, 0, np.abs(actual - expected)), 4e-7 * np.abs(expected), z)
    assert np.abs(actual).max() == 1


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ["gelu", "silu", "exact_gelu", "hard_swish", "leaky_relu", "elu", "softplus", "mish"])
def test_error_of_the_other_rectifiers(backend, name):
    z, expected, _ = sweep(name)
    actual, _ = native_value_and_slope(name, z)
    assert_within(np.abs(actual - expected), 5e-7 * np.maximum(1, np.abs(z)), z)


@pytest.mark.parametrize("name", NAMES)
def test_error_of_the_derivative(backend, name):
    z, _, expected = sweep(name)
    _, actual = native_value_and_slope(name, z)
    assert_within(np.abs(actual - expected), 2e-6, z)


@pytest.mark.parametrize("name", NAMES)
def test_huge_and_infinite_inputs_give_the_limits(backend, name):
    z = column(1e4, 1e13, 1e20, LARGEST, np.inf)
    top = {"sigmoid": (1, 0), "tanh": (1, 0), "hard_sigmoid": (1, 0), "relu6": (6, 0)}.get(name, (z, 1))
    bottom = {"tanh": (-1, 0), "elu": (-1, 0), "leaky_relu": (np.float32(-0.01) * z, 0.01)}.get(name, (0, 0))
    for inputs, (limit, limit_slope) in (z, top), (-z, bottom):
        value, slope = native_value_and_slope(name, inputs)
        np.testing.assert_array_equal(value, limit)
        np.testing.assert_allclose(slope, limit_slope, rtol=0, atol=2e-6)


@pytest.mark.parametrize("name", NAMES)
def test_nan_and_zero_behave_as_in_jax(backend, name):
    z = column(np.nan, 0.0, -np.nan, -0.0, np.nan)
    value, slope = native_value_and_slope(name, z)
    value_at_zero, slope_at_zero = value_and_slope(name, np.float64(0))
    slope_at_nan = {"relu": 0, "relu6": 0, "hard_sigmoid": 0, "leaky_relu": 0.01}.get(name, np.nan)
    np.testing.assert_allclose(value, np.where(z == 0, value_at_zero, np.nan), rtol=4e-7)
    np.testing.assert_allclose(slope, np.where(z == 0, slope_at_zero, slope_at_nan), rtol=2e-6)


@pytest.mark.parametrize("cotangent", [np.nan, np.inf])
def test_an_inactive_relu_stops_any_cotangent(backend, cotangent):
    _, gradient = native_value_and_slope("relu", column(-1, 0, np.nan, -np.inf, 1), cotangent)
    np.testing.assert_array_equal(gradient, column(0, 0, 0, 0, cotangent))


@pytest.mark.parametrize("name", NAMES)
def test_the_reference_has_the_same_limits(name):
    z = column(-np.inf, -LARGEST, -1e20, np.nan, 1e20, LARGEST, np.inf)

    def activation(z):
        y, pull_back = jax.vjp(lambda z: jx.reference.dense(z, jnp.ones((1, 1)), activation=name), z)
        return y, *pull_back(jnp.ones_like(y))

    np.testing.assert_allclose(jax.jit(activation)(z), native_value_and_slope(name, z), rtol=0, atol=2e-6)


@pytest.mark.parametrize("name", NAMES[:-1])
def test_the_jax_function_stands_for_its_name(name):
    x, kernel = normal(0, 3, 5), normal(1, 5, 4)
    by_function = jx.dense(x, kernel, activation=getattr(jax.nn, name))
    assert_close(by_function, value_and_slope(name, wide(x) @ wide(kernel))[0], 1e-6)


@pytest.mark.no_kernel
@pytest.mark.parametrize("activation", ["swish ", "ReLU", "", 1, True, jax.nn.selu, "clip", jnp.sin, ["relu"]])
def test_an_unknown_activation_lists_the_known_ones(activation):
    with pytest.raises(ValueError, match="activation.*relu.*silu"):
        jx.dense(np.ones((2, 3), np.float32), np.ones((3, 4), np.float32), activation=activation)
