"""Blocks of convolutional nets: pads, frozen norms, squeeze-and-excite, and chains round a depthwise layer."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from rewrite.checks import FLAVOURS, assert_alike, assert_same, equations, found, fused, noise
from support import buffers, targets

import jax_xsmm as jx

pytestmark = pytest.mark.usefixtures("kernels")

LAST, FIRST = ("NHWC", "HWIO", "NHWC"), ("NCHW", "HWIO", "NCHW")


def conv(x, kernel, stride=1, padding="SAME", axes=LAST, **options):
    groups = x.shape[axes[0].index("C")] // kernel.shape[2]
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, None, None, axes, groups, **options)


def calls(function, *args):
    return targets(jax.jit(jx.accelerate(function)).lower(*args).compile())


def primitives(function, *args):
    return [one.primitive.name for one in equations(jax.make_jaxpr(jx.accelerate(function))(*args))]


X, KERNEL = noise(0, 2, 6, 7, 4), noise(1, 3, 2, 4, 5)
PADS = {
    "zeros": (lambda x: jnp.pad(x, [(0, 0), (0, 1), (2, 4), (0, 0)]), True),
    "before a transposition": (
        lambda x: jnp.pad(x.swapaxes(1, 3), [(0, 0), (0, 0), (1, 0), (1, 2)]).swapaxes(1, 3),
        True,
    ),
    "ones": (lambda x: jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=1), False),
    "a learnt value": (lambda x: lax.pad(x, x[1, 1, 1, 1], [(0, 0, 0), (1, 1, 0), (0, 0, 0), (0, 0, 0)]), False),
    "interior": (lambda x: lax.pad(x, 0.0, [(0, 0, 0), (1, 1, 1), (0, 0, 0), (0, 0, 0)]), False),
    "cropping": (lambda x: lax.pad(x, 0.0, [(0, 0, 0), (-1, 1, 0), (0, 0, 0), (0, 0, 0)]), False),
    "the batch": (lambda x: jnp.pad(x, [(1, 0), (1, 1), (0, 0), (0, 0)]), False),
    "the channels": (lambda x: jnp.pad(x[..., :3], [(0, 0), (1, 1), (0, 0), (0, 1)]), False),
    "then cut": (lambda x: jnp.pad(x, [(0, 0), (2, 2), (0, 0), (0, 0)])[:, 1:], False),
    "then reshaped": (lambda x: jnp.pad(x, [(0, 0), (1, 1), (0, 0), (0, 0)]).reshape(2, 7, 8, 4), False),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", PADS)
def test_only_a_pad_of_zeros_round_the_image_is_folded(name):
    pad, is_folded = PADS[name]

    def function(x, kernel):
        return conv(pad(x), kernel, 2, [(1, 0), (-1, 1)])

    assert assert_same(function, X, KERNEL) == ["conv"]
    assert ("pad" not in primitives(function, X, KERNEL)) == is_folded


def test_a_pad_before_a_transposed_convolution_is_spread_with_the_image():
    def function(x, kernel):
        return lax.conv_transpose(PADS["zeros"][0](x), kernel, (2, 2), "SAME")

    assert assert_same(function, X, KERNEL) == ["conv"]


def frozen_block(x, kernel, scale, bias, mean, residual):
    y = conv(jnp.pad(x, [(0, 0), (1, 1), (0, 1), (0, 0)]), kernel, padding="VALID")
    return nn.relu6((y - mean) * (scale * lax.rsqrt(1 + mean**2)) + bias + residual)


FROZEN = X, KERNEL, np.float32([0, -2, 1, 0.5, 0]), noise(2, 5), noise(3, 5), noise(4, 2, 6, 7, 5)


def test_a_frozen_block_is_one_call_whose_norm_still_learns(backend):
    assert_same(frozen_block, *FROZEN)
    assert calls(frozen_block, *FROZEN) == ["conv_forward"]


NORMS = {
    "divided": lambda y, mean, var, scale, bias: (y - mean) / jnp.sqrt(var + 1e-5) * scale + bias,
    "scaled first": lambda y, mean, var, scale, bias: scale * (y - mean) / jnp.sqrt(var + 1e-5) + bias,
    "two factors": lambda y, mean, var, scale, bias: (y - mean) * lax.rsqrt(var + 1e-5) * scale + bias,
    "as Haiku has it": lambda y, mean, var, scale, bias: (y - mean) * (scale * lax.rsqrt(var + 1e-5)) + bias,
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("is_fresh", [False, True])
@pytest.mark.parametrize("name", NORMS)
def test_a_frozen_norm_in_any_spelling(name, is_fresh):
    """A fresh one's weights are closed over, and are known to be zeros and ones."""

    def function(x, kernel, *own):
        fresh = np.float32([[0], [1], [1], [0]]).repeat(5, 1)
        return nn.relu(NORMS[name](conv(x, kernel), *(fresh if is_fresh else own)))

    args = X, KERNEL, noise(2, 5), noise(3, 5) ** 2, FROZEN[2], noise(4, 5)
    assert_same(function, *args)
    assert [steps[-1] for steps in fused(function, *args)] == ["relu"]


@pytest.mark.no_kernel
def test_a_frozen_kernel_costs_no_gradient():
    step = jax.jit(jax.grad(lambda *args: jx.accelerate(frozen_block)(*args).sum(), (2, 3)))
    names = buffers(step.lower(*FROZEN).compile().as_text())
    assert {"dscale", "dbias"} <= names and not {"dkernel", "dx"} & names


def excited(axes, x, depthwise, squeeze, narrow):
    space = (1, 2) if axes is LAST else (2, 3)
    y = nn.silu(conv(x, depthwise, axes=axes))
    return conv(y * nn.hard_sigmoid(conv(y.mean(space, keepdims=True), squeeze, axes=axes)), narrow, axes=axes)


@pytest.mark.sampled(2)
@pytest.mark.smoke
@pytest.mark.parametrize("axes", [LAST, FIRST], ids=["channels last", "channels first"])
@pytest.mark.parametrize("batch", [1, 3])
def test_squeeze_and_excite(backend, axes, batch):
    x = noise(0, batch, 5, 6, 19) if axes is LAST else noise(0, batch, 19, 5, 6)
    args = x, noise(1, 3, 3, 1, 19), noise(2, 1, 1, 19, 19), noise(3, 1, 1, 19, 7)
    function = functools.partial(excited, axes)
    assert assert_same(function, *args) == ["conv", "avg_pool", "conv", "conv"]
    assert "x_scale" in buffers(jax.jit(jx.accelerate(function)).lower(*args).as_text())


@pytest.mark.sampled(2)
@pytest.mark.parametrize("shape", [(4,), (2, 1, 1, 4), (2, 1, 1, 1), (1, 6, 1, 4), (2, 6, 7, 4)])
@pytest.mark.parametrize("window", [1, 2])
def test_any_factor_before_a_layer(shape, window):
    def function(x, factor, kernel):
        return conv(factor * x, kernel)

    assert_same(function, X, noise(5, *shape), KERNEL[:window, :window])


def test_a_scaled_input_under_vmap_and_twice_differentiated():
    def outside(function):
        gradient = jax.grad(lambda *args: jnp.sin(function(*args)).sum(), (0, 1))
        return jax.vmap(gradient, (0, None, None))

    args = noise(5, 3, 2, 1, 1, 4), X, KERNEL[:1, :1]
    assert_same(lambda factor, x, kernel: conv(factor * x, kernel), *args, outside=outside)


@pytest.mark.parametrize("shape", [(1, 40, 30, 17), (3, 2, 1, 35)])
def test_a_global_pool(backend, shape):
    def function(x, kernel):
        y = nn.relu(conv(x, kernel))
        return y.mean((1, 2)), y.sum(2)

    assert "avg_pool" in assert_same(function, noise(0, *shape[:3], 2), noise(1, 1, 1, 2, shape[3]))


def drawn_chain(seed):
    rng = random.Random(seed)
    axes, inputs, hidden = rng.choice([LAST, LAST, FIRST]), rng.choice([3, 8]), rng.choice([5, 24, 70])
    shapes = [
        (*rng.choice([(1, 1), (1, 1), (2, 3)]), inputs, hidden),
        (rng.randint(1, 5), rng.randint(1, 7), 1, hidden),
    ]
    shapes = [*shapes, (1, 1, hidden, rng.choice([inputs, 17]))][slice(*rng.choice([(0, 3), (0, 3), (0, 2), (1, 3)]))]
    strides = [1 if shape[:2] == (1, 1) and shape[2] > 1 else rng.choice([1, 1, 2, 3]) for shape in shapes]
    paddings = [
        rng.choice(["SAME", [(rng.randint(-1, 6), rng.randint(1, 6))] * 2]) if shape[2] == 1 else "SAME"
        for shape in shapes
    ]
    activations = [
        rng.choice([nn.relu6, nn.hard_swish, nn.silu, lambda z: z, lambda z: jnp.clip(z, -1, 2)]) for _ in shapes
    ]
    channels, space = shapes[0][2] if shapes[0][2] > 1 else hidden, (rng.choice([7, 45]), rng.choice([9, 100]))
    x = noise(seed, rng.choice([1, 2, 5]), *((*space, channels) if axes is LAST else (channels, *space)))
    column = (lambda one: one) if axes is LAST else (lambda one: one[:, None, None])

    def function(x, layers):
        y = x
        for (kernel, mean, scale, bias), stride, padding, activation in zip(layers, strides, paddings, activations):
            z = (conv(y, kernel, stride, padding, axes) - column(mean)) * column(scale) + column(bias)
            y = activation(z + x if kernel is layers[-1][0] and z.shape == x.shape else z)
        return y

    layers = [(noise(i, *shape, scale=0.4), *noise(i + 9, 3, shape[3])) for i, shape in enumerate(shapes)]
    return function, FLAVOURS[rng.choice(["sparse", "flat", "outliers"])](x), layers


@pytest.mark.sampled(10)
@pytest.mark.parametrize("seed", range(30))
def test_a_chain_is_one_call(backend, seed):
    function, *args = drawn_chain(seed)
    assert_alike(jax.jit(jx.accelerate(function))(*args), jax.jit(function)(*args))
    assert calls(function, *args) == ["conv_chain"]


def inverted_residual(axes, x, widen, depthwise, narrow):
    return x + conv(nn.relu6(conv(jnp.tanh(conv(x, widen, axes=axes)), depthwise, axes=axes)), narrow, axes=axes)


BLOCK = noise(0, 2, 4, 5, 4), noise(1, 1, 1, 4, 6), noise(2, 3, 3, 1, 6), noise(3, 1, 1, 6, 4)
OUTSIDE = {
    "nothing": lambda f: f,
    "checkpoint": jax.checkpoint,
    "mapped images": lambda f: lambda x, *others: jax.vmap(lambda x: f(x, *others))(jnp.stack([x, -x])),
    "mapped kernels": lambda f: lambda *args: jax.vmap(lambda last: f(*args[:-1], last))(jnp.stack([args[-1]] * 2)),
    "gradient": lambda f: jax.grad(lambda *args: jnp.sin(f(*args)).sum(), (0, 2)),
}


@pytest.mark.smoke
@pytest.mark.sampled(5)
@pytest.mark.parametrize("outside", OUTSIDE)
@pytest.mark.parametrize("axes", [LAST, FIRST], ids=["channels last", "channels first"])
def test_a_chain_under_transformations(axes, outside):
    assert_same(functools.partial(inverted_residual, axes), *BLOCK, outside=OUTSIDE[outside])


def test_a_linear_chain_is_transposed():
    def function(x):
        return conv(conv(conv(x, BLOCK[1]), BLOCK[2]), BLOCK[3])

    results = [jax.jit(jax.linear_transpose(one, BLOCK[0]))(BLOCK[0]) for one in (jx.accelerate(function), function)]
    assert_alike(*results)
    assert calls(function, BLOCK[0]) == ["conv_chain"]


def test_a_chain_ends_at_an_image_that_something_else_reads():
    def function(x, widen, depthwise, narrow):
        y = nn.relu(conv(x, widen))
        return conv(conv(y, depthwise), narrow), y

    assert_same(function, *BLOCK)
    assert calls(function, *BLOCK) == ["conv_forward", "conv_chain"]


def test_a_chain_does_not_mistake_swapped_axes():
    def function(x, widen, depthwise):
        return conv(conv(x[:, :, :4], widen).swapaxes(1, 2), depthwise)

    assert assert_same(function, *BLOCK[:3]) == ["conv", "conv"]


def test_a_lone_depthwise_layer_moves_its_own_channels(backend):
    function, args = functools.partial(conv, stride=2, axes=FIRST), (noise(0, 2, 35, 9, 21), noise(1, 3, 3, 1, 35))
    assert_same(function, *args)
    assert calls(function, *args) == ["conv_chain"]
    assert "transposition" in found(jax.grad(lambda *args: jx.accelerate(function)(*args).sum()), *args)


@pytest.mark.no_kernel
@pytest.mark.usefixtures("by_size")
@pytest.mark.parametrize(("side", "count"), [(8, 3), (56, 1)])
def test_small_images_are_not_chained(side, count):
    args = noise(0, 1, side, side, 24), noise(1, 1, 1, 24, 144), noise(2, 3, 3, 1, 144), noise(3, 1, 1, 144, 24)
    assert found(jx.accelerate(functools.partial(inverted_residual, LAST)), *args) == ["conv"] * count
