"""Convolutions against sums in float64, one tap at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ops.windows.oracle import by_taps
from support import assert_close, buffers, normal, run_native, targets, wide

import jax_xsmm as jx

HIGHEST = jax.lax.Precision.HIGHEST


def random_layer(seed):
    rng = np.random.default_rng(seed)
    axes = rng.choice([1, 2, 2, 3])

    def each(*choices):
        return tuple(rng.choice(choices, axes).tolist())

    window, dilation, input_dilation = each(1, 2, 3, 3, 5), each(1, 1, 1, 2), each(1, 1, 1, 2, 3)
    padding = tuple(zip(each(-1, 0, 1, 1, 2, 4), each(-1, 0, 1, 1, 3)))
    space = [(taps - 1) * gap + 3 + int(rng.integers([40, 14, 3][axes - 1])) for taps, gap in zip(window, dilation)]
    groups, inputs, outputs = [
        (1, 3, 8),
        (1, 1, 5),
        (1, 17, 35),
        (1, 40, 3),
        (3, 5, 7),
        (19, 1, 1),
        (5, 1, 3),
        (2, 1, 17),
    ][seed % 8]
    options = {"strides": each(1, 1, 2, 3), "padding": padding, "dilation": dilation, "input_dilation": input_dilation}
    shapes = (int(rng.integers(1, 4)), *space, groups * inputs), (*window, inputs, groups * outputs)
    return *shapes, options | {"groups": groups}


def check(x_shape, kernel_shape, options, dtype=jnp.float32, activation=None, tolerance=2e-6, mean=0.0, **others):
    x, kernel = normal(1, *x_shape, dtype=dtype) + mean, normal(2, *kernel_shape, dtype=dtype, scale=0.2)
    bias, ones = normal(3, kernel_shape[-1]), (1,) * (len(x_shape) - 2)
    layer = functools.partial(jx.conv, activation=activation, out_dtype=jnp.float32, **options, **others)
    dy = normal(4, *jax.eval_shape(layer, x, kernel, bias).shape, dtype=dtype).astype(jnp.float32)

    def passes(x, kernel, bias, dy):
        y, pull = jax.vjp(layer, x, kernel, bias)
        return y, pull(dy)

    y, gradients = run_native(passes, x, kernel, bias, dy)
    # The sign of a sum near 0 is a matter of rounding, so ReLU's slope is taken from the result.
    slope = {None: lambda z: 1, "relu": lambda z: wide(y) > 0, "tanh": lambda z: 1 - np.tanh(z) ** 2}[activation]
    given = {"strides": ones, "dilation": ones, "input_dilation": ones, "groups": 1} | options
    z, expected = by_taps(*wide((x, kernel, bias)), lambda z: wide(dy) * slope(z), **given)
    value = {None: z, "relu": np.maximum(z, 0), "tanh": np.tanh(z)}[activation]
    assert_close(y, value, tolerance * max(1, np.abs(z).max() / np.abs(value).max()))
    assert_close(gradients, expected, 8e-3 if dtype == jnp.bfloat16 else 4 * tolerance if activation else tolerance)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", [*range(24), *(pytest.param(n, marks=pytest.mark.slow) for n in range(24, 400))])
def test_random_layers(seed):
    dtype = jnp.bfloat16 if seed % 5 == 2 else jnp.float32
    check(*random_layer(seed), dtype, (None, "relu", "tanh")[seed % 3], precision=HIGHEST)


@pytest.mark.sampled(6)
@pytest.mark.parametrize(
    ("groups", "width"), [(9, 2), (7, 3), (8, 4), (5, 4), (3, 6), (3, 8), (2, 11), (3, 16), (2, 24)]
)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_narrow_groups(groups, width, dtype, backend):
    (*image, _), (*window, _, _), options = random_layer(groups * width)
    shapes = (*image, groups * width), (*window, width, groups * width)
    check(*shapes, options | {"groups": groups}, dtype, "relu")


def test_a_multipliers_gradients_are_added_up_before_they_are_rounded():
    x, dy = jnp.ones((1, 1, 2), jnp.bfloat16), jnp.array([[[1 + 2**-7, 1 + 2**-6] * 2]], jnp.bfloat16)
    kernel = jnp.array([[[1 + 2**-7, -1] * 2]], jnp.bfloat16)
    (dx,) = run_native(lambda x: jax.vjp(lambda x: jx.conv(x, kernel, groups=2), x)[1](dy), x)
    assert dx.dtype == jnp.bfloat16 and (dx == 2**-14).all()


SAME = {"padding": ((1, 1), (1, 1))}


@pytest.mark.sampled(3)
@pytest.mark.smoke
@pytest.mark.parametrize(
    ("x_shape", "kernel_shape", "options"),
    [
        ((5, 30, 33, 3), (3, 3, 3, 20), SAME),
        ((3, 21, 21, 70), (1, 1, 70, 130), {"padding": ((0, 0), (0, 0))}),
        ((2, 9, 9, 150), (3, 3, 150, 70), SAME | {"strides": (2, 2)}),
        ((4, 8, 8, 33), (4, 4, 33, 20), {"padding": ((2, 2), (2, 2)), "input_dilation": (2, 2)}),
        ((3, 20, 20, 70), (3, 3, 1, 70), SAME | {"groups": 70}),
        ((3, 20, 20, 72), (3, 3, 8, 72), SAME | {"groups": 9}),
        ((2, 2, 2, 600), (3, 3, 600, 40), SAME),
    ],
)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_layers_of_many_blocks(x_shape, kernel_shape, options, dtype):
    check(x_shape, kernel_shape, options, dtype, "relu", precision=HIGHEST)


WINOGRAD = [
    ((8, 16, 16, 32), 32, ((1, 1), (1, 1))),
    ((9, 13, 18, 45), 67, ((0, 2), (-1, 1))),
    ((40, 4, 4, 64), 48, ((1, 1), (1, 1))),
    ((70, 6, 2, 40), 72, ((1, 1), (1, 1))),
]


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("shape", "outputs", "padding"), WINOGRAD)
@pytest.mark.parametrize("activation", [None, "relu"])
def test_winograd_keeps_its_bound(shape, outputs, padding, activation):
    check(shape, (3, 3, shape[-1], outputs), {"padding": padding}, activation=activation, tolerance=3e-5)


def test_winograd_keeps_its_bound_on_a_large_mean():
    x, kernel = normal(0, 8, 16, 16, 32) + 1000, normal(1, 3, 3, 32, 32)
    ones = (1, 1)
    exact, largest = (
        by_taps(*wide(pair), 0, lambda z: z, ones, SAME["padding"], ones, ones, 1)[0]
        for pair in ((x, kernel), (abs(x), abs(kernel)))
    )
    assert np.abs(run_native(jx.conv, x, kernel) - exact).max() <= 3e-5 * largest.max()


def one_channel(seed):
    rng = np.random.default_rng(seed)
    axes = 1 + seed % 2
    window = (*rng.integers(1, 6, axes - 1), rng.choice([2, 7, 29, 70, 1100, 2500][: 3 * (3 - axes)]))
    strides, input_dilation = (tuple(rng.choice([1, 1, 2, 3], axes).tolist()) for _ in range(2))
    padding = tuple((int(rng.integers(-1, taps + 40)), int(rng.integers(taps))) for taps in window)
    space = (*[9] * (axes - 1), window[-1] + int(rng.integers(100, 1500)))
    options = {"strides": strides, "padding": padding, "input_dilation": input_dilation}
    return (2, *space, 1), (*window, 1, 1), options


@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 100))])
def test_filters_of_one_channel(seed, backend):
    check(*one_channel(seed), jnp.bfloat16 if seed % 5 == 2 else jnp.float32, (None, "relu")[seed % 3 == 1], 4e-6)


def test_the_bias_of_one_channel_keeps_small_terms_among_those_that_cancel(backend):
    dy = np.repeat(np.float32([1e8, 1, -1e8, 1]), 1024).reshape(1, -1, 1)
    dbias = run_native(jax.grad(lambda bias: (jx.conv(dy, jnp.ones((3, 1, 1)), bias) * dy).sum()), jnp.zeros(1))
    assert dbias == 2048


def test_a_stride_that_skips_pixels():
    dx, dkernel = run_native(
        jax.grad(lambda x, kernel: jx.conv(x, kernel, strides=2).sum(), (0, 1)),
        jnp.ones((32, 32, 32, 4)),
        jnp.ones((1, 1, 4, 8)),
    )
    assert (dkernel == 8192).all() and (dx[:, ::2, ::2] == 8).all() and dx.sum() == 8 * 8192 * 4


@pytest.mark.parametrize("padding", ["SAME", "SAME_LOWER", "VALID", 2, (1, 0), ((0, 1), 2)])
def test_padding_means_what_it_does_in_lax(padding):
    x, kernel = normal(0, 2, 3, 8, 7, 3), normal(1, 2, 4, 3, 5)
    pairs = (
        padding
        if isinstance(padding, str)
        else [np.broadcast_to(one, 2) for one in (padding if isinstance(padding, tuple) else [padding] * 2)]
    )
    expected = jax.lax.conv_general_dilated(
        x.reshape(6, 8, 7, 3), kernel, (1, 2), pairs, None, (2, 1), ("NHWC", "HWIO", "NHWC")
    )
    y = jx.conv(x, kernel, strides=(1, 2), dilation=(2, 1), padding=padding)
    assert_close(y, expected.reshape(2, 3, *expected.shape[1:]), 2e-6)
    assert_close(jx.conv(x[0, 0], kernel, strides=(1, 2), dilation=(2, 1), padding=padding), expected[0], 2e-6)


@pytest.mark.no_kernel
@pytest.mark.parametrize(
    ("x_shape", "kernel_shape", "padding"),
    [
        ((0, 5, 3), (3, 3, 4), 1),
        ((2, 0, 3), (3, 3, 4), 2),
        ((2, 5, 0), (3, 0, 4), 1),
        ((2, 5, 3), (3, 3, 0), 1),
        ((2, 2, 3), (3, 3, 4), 0),
    ],
)
def test_empty_axes(x_shape, kernel_shape, padding):
    operands = normal(0, *x_shape), normal(1, *kernel_shape), normal(2, kernel_shape[-1])
    outputs = max(0, x_shape[1] + 2 * padding - 2)
    y, pull = jax.vjp(functools.partial(jx.conv, padding=padding, activation="relu"), *operands)
    np.testing.assert_array_equal(
        y, np.broadcast_to(np.maximum(operands[2], 0), (x_shape[0], outputs, kernel_shape[-1]))
    )
    dx, dkernel, dbias = pull(jnp.ones_like(y))
    assert not dx.any() and not dkernel.any()
    np.testing.assert_array_equal(dbias, x_shape[0] * outputs * (operands[2] > 0))


def test_an_empty_bfloat16_batch_with_an_axis_of_size_one():
    x, kernel = jnp.ones((0, 8, 8, 1), jnp.bfloat16), jnp.ones((3, 3, 1, 16), jnp.bfloat16)
    dx, dkernel = jax.jit(lambda x, kernel, dy: jax.vjp(jx.conv, x, kernel)[1](dy))(x, kernel, jx.conv(x, kernel))
    assert dx.shape == x.shape and not dkernel.any()


def test_a_long_window_is_summed_in_blocks(backend):
    y = jx.conv(jnp.full((4, 2048, 64), 0.1), jnp.ones((2048, 64, 1)), padding="VALID")
    np.testing.assert_allclose(y, 2048 * 64 * 0.1, rtol=3e-5)


def test_one_call_each_way_and_no_needless_gradient():
    def loss(kernel, x):
        return jx.conv(x, kernel, activation="relu").sum()

    compiled = jax.jit(jax.grad(loss)).lower(normal(0, 3, 3, 4), normal(1, 2, 9, 3)).compile()
    assert targets(compiled) == ["conv_forward", "conv_backward"] and "dx" not in buffers(compiled.as_text())
    jax.block_until_ready(compiled(normal(0, 3, 3, 4), normal(1, 2, 9, 3)))


@pytest.mark.no_kernel
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"kernel": np.ones((3, 4))}, ValueError, "3 to 5 axes"),
        ({"x": np.ones((5, 4))}, ValueError, "2 spatial axes"),
        ({"x": np.ones((5, 5, 3))}, ValueError, "must have 4 channels"),
        ({"bias": np.ones(5)}, ValueError, "bias must have shape"),
        ({"groups": 4}, ValueError, "groups must divide"),
        ({"groups": 0}, ValueError, "groups must be at least 1"),
        ({"strides": 0}, ValueError, "strides must be at least 1"),
        ({"strides": 1.5}, TypeError, "strides must be integers"),
        ({"dilation": (1, 2, 3)}, ValueError, "dilation must be an integer or 2"),
        ({"padding": "CIRCULAR"}, ValueError, "padding must be one of"),
        ({"padding": [(1, 1)]}, ValueError, "for each of 2 axes"),
        ({"padding": -3}, ValueError, "crops more"),
        ({"input_dilation": 2}, ValueError, "padding must be numbers"),
        ({"kernel": np.ones((0, 3, 4, 6))}, ValueError, "none of them empty"),
        ({"precision": "BF16_BF16_F32"}, ValueError, "algorithm"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        jx.conv(**{"x": np.ones((5, 5, 4)), "kernel": np.ones((3, 3, 4, 6))} | changes)
