"""Convolutions and pools under `accelerate`: in any order of axes, with their gradients, and what is left."""

import functools
import math
import re

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from rewrite.checks import assert_alike, assert_same, derivatives, found, noise, only

import jax_xsmm as jx

KEY, NHWC = jax.random.key(0), ("NHWC", "HWIO", "NHWC")
X, KERNEL, BIAS = noise(0, 2, 7, 6, 4), noise(1, 3, 2, 4, 8, scale=0.3), noise(2, 8)
slow = pytest.mark.slow


def cases(quick, **named):
    marked = [pytest.param(one, id=name, marks=() if name in quick else slow) for name, one in named.items()]
    return pytest.mark.parametrize("case", marked)


def convolve(x, kernel, strides=(1, 1), padding="SAME", numbers=NHWC, **options):
    return lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=numbers, **options)


def in_order(numbers, x, kernel):
    return (array.transpose([*map(own.index, new)]) for array, own, new in zip((x, kernel), NHWC, numbers))


def left(function, *args):
    return [entry for entry in jx.explain(function, *args) if not entry.native]


def filled(shapes):
    leaves, tree = jax.tree.flatten(shapes)
    return tree.unflatten([noise(seed, *leaf.shape, scale=0.3) for seed, leaf in enumerate(leaves)])


@pytest.mark.parametrize(
    "numbers",
    [
        pytest.param(("NCHW", "OIHW", "NCHW"), marks=pytest.mark.smoke),
        ("CHWN", "IHWO", "HWNC"),
        pytest.param(NHWC, marks=slow),
        pytest.param(("WNCH", "HOWI", "CWHN"), marks=slow),
    ],
    ids="-".join,
)
def test_a_layer_in_any_order(numbers, kernels):
    def function(x, kernel, bias):
        y = convolve(x, kernel, (2, 1), ((1, 2), (0, 1)), numbers)
        return jax.nn.relu(y + bias.reshape([-1 if axis == "C" else 1 for axis in numbers[2]]))

    args = *in_order(numbers, X, KERNEL), BIAS
    assert assert_same(function, *args) == ["conv"]
    assert "'relu')" in str(jax.make_jaxpr(jx.accelerate(function))(*args))


@cases(
    ["strides", "groups"],
    plain={},
    strides={"strides": (2, 3), "padding": "VALID"},
    dilation={"rhs_dilation": (2, 3), "strides": (2, 1)},
    transposed={"lhs_dilation": (2, 3), "padding": ((2, 1), (0, 3)), "strides": (1, 2)},
    cropped={"padding": ((-1, 4), (3, -2)), "strides": (3, 2)},
    groups={"feature_group_count": 2, "strides": (2, 2), "rhs_dilation": (1, 2)},
    depthwise={"feature_group_count": 4},
    channels_first={"numbers": ("NCHW", "OIHW", "NCHW"), "strides": (2, 1), "feature_group_count": 2},
)
def test_round_a_whole_step(case, kernels):
    step = jax.value_and_grad(lambda *args: jnp.sin(convolve(*args, **case)).sum(), (0, 1))
    kernel = KERNEL[:, :, : 4 // case.get("feature_group_count", 1)]
    args = tuple(in_order(case.get("numbers", NHWC), X, kernel))
    assert_alike(jx.accelerate(step)(*args), jax.jit(step)(*args))
    assert sorted(found(jx.accelerate(step), *args)) == ["conv", "conv", "convolution"]


@slow
@pytest.mark.parametrize("groups", [1, 2])
def test_a_whole_step_has_derivatives(groups, kernels):
    step = jax.grad(lambda *args: jnp.sin(convolve(*args, (2, 1), feature_group_count=groups)).sum(), (0, 1))
    assert len(assert_same(step, X, KERNEL[:, :, : 4 // groups])) == 3


@cases(["weights"], weights=(None, 0, 0), data=(0, None, None), both=(0, 0, 0), bias=(None, None, 0))
@pytest.mark.parametrize("place", ["inside", pytest.param("outside", marks=slow), pytest.param("step", marks=slow)])
def test_mapped(case, place, kernels):
    def function(x, kernel, bias):
        return jnp.tanh(convolve(x, kernel) + bias)

    args = [one if axis is None else np.stack([one, one[::-1], -one]) for one, axis in zip((X, KERNEL, BIAS), case)]
    mapped = functools.partial(jax.vmap, in_axes=case)
    if place == "step":
        step = mapped(jax.grad(lambda *args: function(*args).sum(), (0, 1, 2)))
        assert_alike(jx.accelerate(step)(*args), jax.jit(step)(*args))
        assert [entry.name for entry in left(jx.accelerate(step), *args)] == ["backward pass"]  # Only the advice.
    elif place == "inside":
        assert assert_same(mapped(function), *args) == ["conv"]
    else:
        # Members that differ only in their biases share one bare product.
        assert assert_same(function, *args, outside=mapped) == ["conv" if case[:2] != (None, None) else "convolution"]


def maxima(x, window, strides, padding="SAME", **options):
    return lax.reduce_window(x, -jnp.inf, lax.max, window, strides, padding, **options)


def sums(x, window, strides, padding="SAME", **options):
    return lax.reduce_window(x, 0.0, lax.add, window, strides, padding, **options)


@cases(
    ["channels_first"],
    channels_last=((1, 3, 2, 1), (1, 2, 2, 1)),
    channels_first=((1, 1, 3, 2), (1, 1, 2, 1)),
    no_batch=((2, 2, 1, 1), (1, 2, 1, 1)),
    over_channels=((1, 1, 1, 3), (1, 1, 1, 1)),
    only_strides=((1, 1, 1, 1), (1, 2, 2, 1)),
)
def test_pools(case, kernels):
    def function(x):
        return maxima(x, *case), sums(x, *case) / 6

    step = jax.grad(lambda x: sum(jnp.sin(y).sum() for y in function(x)))
    tied = np.round(X)
    assert only(assert_same(function, X), "max_pool", "avg_pool") == ["max_pool", "avg_pool"]
    assert_alike(jx.accelerate(step)(tied), jax.jit(step)(tied))
    assert "select_and_scatter_add" not in [entry.name for entry in left(jx.accelerate(step), X)]


@slow
def test_negative_padding_crops_a_pool(kernels):
    """JAX cannot differentiate such a maximum, so the reference crops first."""
    window = (1, 2, 2, 1), (1, 1, 2, 1)

    def pools(x, *padding):
        return [pool(x, *window, ((0, 0), *padding, (0, 0))) for pool in (maxima, sums)]

    ours, theirs = jx.accelerate(lambda x: pools(x, (-1, 1), (1, -2))), lambda x: pools(x[:, 1:, :-2], (0, 1), (1, 0))
    assert_alike(derivatives(ours, X), derivatives(theirs, X))


WINDOW = (1, 2, 2, 1), (1, 2, 2, 1)


@cases(
    ["bias_of_pixels", "sums_are_read", "divisor_varies"],
    bias_of_pixels=lambda x, kernel: jax.nn.relu(convolve(x, kernel) + x[0, :, :, :1]),
    bias_of_columns=lambda x, kernel: convolve(x, kernel[..., :6]) + kernel[0, 0, 0, :6, None],
    scalar_bias=lambda x, kernel: jnp.tanh(convolve(x, kernel) + 2),
    sums_are_read=lambda x, kernel: (y := convolve(x, kernel), jnp.tanh(y + BIAS)),
    two_layers=lambda x, kernel: jnp.tanh(convolve(x, kernel) + convolve(x[::-1], kernel) + BIAS),
    layer_as_bias=lambda x, kernel: jnp.tanh(convolve(x, kernel) + convolve(x[:1, :3, :2], kernel, padding="VALID")),
    leaky=lambda x, kernel: jax.nn.leaky_relu(convolve(x, kernel) + BIAS),
    batch_groups=lambda x, kernel: convolve(x, kernel, batch_group_count=2, strides=(2, 1)) + BIAS,
    divisor_varies=lambda x, kernel: sums(x, *WINDOW) / (2 + kernel[0, 0, 0, :4] ** 2),
    sums_divide=lambda x, kernel: 4 / sums(x * x, *WINDOW),
    negative_divisor=lambda x, kernel: sums(x, *WINDOW) / -3,
)
def test_near_misses(case, kernels):
    assert_same(case, X, KERNEL)


@cases(
    ["dilated_pool", "integers"],
    dilated_pool=lambda x, kernel: maxima(x, *WINDOW, "VALID", window_dilation=(1, 2, 1, 1)),
    spread_pool=lambda x, kernel: sums(x, *WINDOW, "VALID", base_dilation=(1, 2, 1, 1)),
    four_axes=lambda x, kernel: maxima(x, (2, 2, 2, 2), (1, 1, 1, 1)),
    few_channels=lambda x, kernel: sums(x[..., :2], *WINDOW),
    minima=lambda x, kernel: jax.grad(lambda x: lax.reduce_window(x, jnp.inf, lax.min, *WINDOW, "SAME").sum())(x),
    integers=lambda x, kernel: convolve(x.astype(np.int32), (9 * kernel).astype(np.int32)),
    halves=lambda x, kernel: convolve(x.astype(np.float16), kernel.astype(np.float16)),
    no_space=lambda x, kernel: lax.conv(x[0, 0], kernel[0, 0].T, (), "VALID"),
    empty=lambda x, kernel: convolve(x[:, :2], kernel, padding="VALID"),
)
def test_what_is_left(case):
    assert_alike(jx.accelerate(case)(X, KERNEL), jax.jit(case)(X, KERNEL))
    assert not found(jx.accelerate(case), X, KERNEL) and left(jx.accelerate(case), X, KERNEL)


@slow
@pytest.mark.parametrize("shape", [(0, 7, 6, 4), (2, 1, 6, 4), (2, 7, 6, 0)])
def test_empty_pools(shape):
    assert_same(lambda x: (maxima(x, *WINDOW, "VALID"), sums(x, *WINDOW, "VALID")), noise(0, *shape), forward=False)


@jax.custom_jvp
def mixing(x):
    """Element-wise, but its rule is not."""
    return x * 2


mixing.defjvp(lambda primals, tangents: (mixing(*primals), tangents[0].cumsum(1)))

BETWEEN = {
    "sums": lambda y: (y.sum((0, 3)), y.max(1), y.sum(2) * y.min((0, 2))[None]),
    "activations": lambda y: jax.nn.softplus(y) + jax.nn.elu(y) * jax.nn.relu6(y) + jax.nn.softmax(y, 1),
    "own rule": lambda y: mixing(y) + y,
    "flattened": lambda y: (y.reshape(2, -1), y.reshape(2, 8, -1), y.reshape(16, 7, 6), y.reshape(2, 1, 8, 7, 1, 6)),
    "groups": lambda y: (z := y.reshape(2, 2, 4, 7, 6), z.sum(1), z.sum((0, 3)), z.mT, (z * z).reshape(2, 4, 2, 7, 6)),
    "transposed": lambda y: (y.transpose(1, 3, 0, 2) * 2, jnp.sin(y.transpose(0, 2, 3, 1)), y.T + y.T[:1]),
    "constants": lambda y: jnp.where(y > noise(5, 1, 8, 1, 6), y * noise(6, 7, 1), 1).astype(jnp.float16) > 0.3,
    "broadcast": lambda y: (jnp.broadcast_to(y, (3, *y.shape)), y[None] * BIAS.reshape(8, 1, 1, 1, 1)),
    "other channels": lambda y: y.reshape(2, 8, 42)[..., :8] + maxima(y, (1, 1, 1, 2), (1,) * 4).sum((2, 3))[:, None],
    "two pools": lambda y: maxima(y, (1, 1, 1, 2), (1,) * 4) + sums(y, (1, 2, 1, 1), (1,) * 4) + y,
    "norm": lambda y: jax.nn.relu(y + (y - y.mean((0, 2, 3), keepdims=True)) / y.std((0, 2, 3), keepdims=True)) * y,
}


@slow
@pytest.mark.parametrize("name", BETWEEN)
def test_what_follows_a_channels_first_layer(name, kernels):
    def function(x, kernel):
        return (y := lax.conv(x, kernel, (1, 1), "SAME")), BETWEEN[name](y)

    assert_same(function, *in_order(("NCHW", "OIHW"), X, KERNEL))


class Residual(eqx.Module):
    """Channels first, one image at a time, as Equinox has it."""

    first: eqx.nn.Conv2d
    blocks: list

    def __init__(self, depth, use_bias):
        self.first = eqx.nn.Conv2d(3, 8, 3, padding=1, key=KEY)
        layer = functools.partial(eqx.nn.Conv2d, 8, 8, 3, padding=1, use_bias=use_bias, key=KEY)
        self.blocks = [[layer(), layer()] for _ in range(depth)]

    def __call__(self, x, norm):
        x = eqx.nn.MaxPool2d(3, 1, 1)(jax.nn.relu(self.first(x)))
        for one, other in self.blocks:
            x = jax.nn.relu(x + norm(other(jax.nn.relu(norm(one(x))))))
        return eqx.nn.AvgPool2d(2, 2)(x).mean((1, 2))


def batch_norm(x):
    """As `eqx.nn.BatchNorm` computes it."""
    mean = lax.pmean(x.mean((1, 2), keepdims=True), "batch")
    variance = lax.pmean(((x - mean) ** 2).mean((1, 2), keepdims=True), "batch")
    return (x - mean) / jnp.sqrt(jnp.maximum(0, variance) + 1e-5)


NORMS = {"no_norm": lambda x: x, "batch_norm": batch_norm, "group_norm": lambda x: eqx.nn.GroupNorm(2, 8)(x)}
IMAGES = noise(0, 3, 3, 10, 6)


def residual(norm, depth):
    def loss(model, x):
        return jnp.sin(jax.vmap(lambda x: model(x, norm), axis_name="batch")(x)).sum()

    # Before a batch norm, a bias's gradient would be nothing but rounding errors.
    return loss, filled(jax.eval_shape(lambda: Residual(depth, use_bias=norm is not batch_norm)))


@cases(["group_norm"], **NORMS)
def test_equinox(case, kernels):
    loss, model = residual(case, 1)
    names = assert_same(loss, model, IMAGES, forward=False)
    assert only(names, "conv", "max_pool", "avg_pool") == ["conv", "max_pool", "conv", "conv", "avg_pool"]


@cases(["batch_norm", "group_norm"], **NORMS)
def test_channels_first_is_not_transposed_at_every_layer(case):
    loss, model = residual(case, 2)
    text = jax.jit(jax.grad(jx.accelerate(loss))).lower(model, IMAGES).compile().as_text()
    shapes = re.findall(r"= f32\[([\d,]+)\]\S* transpose\(", text)
    sizes = [math.prod(map(int, shape.split(","))) for shape in shapes]
    assert IMAGES.size in sizes and IMAGES[:, 0].size * 8 not in sizes


@slow
@pytest.mark.parametrize("order", ["NHWC", "NCHW"])
def test_haiku(order, kernels):
    def network(x):
        window = [2 if axis in "HW" else 1 for axis in order]
        x = jax.nn.relu(hk.Conv2D(8, 3, data_format=order)(x))
        x = hk.DepthwiseConv2D(2, 3, data_format=order)(hk.max_pool(x, window, window, "SAME"))
        x = jax.nn.silu(hk.Conv2DTranspose(4, 3, 2, data_format=order)(x))
        return hk.avg_pool(x, window, window, "VALID")

    model = hk.without_apply_rng(hk.transform(network))
    names = assert_same(model.apply, filled(jax.eval_shape(model.init, KEY, X)), X)
    assert names == ["conv", "max_pool", "conv", "conv", "avg_pool"]
