"""Seeded generators of dense layers and batch norms in many spellings, and of near misses of them."""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from rewrite.checks import Program, noise
from rewrite.loop_programs import ACTIVATIONS, clip_gradient, through_bfloat16, with_slope

SPELLED_OUT = {
    "x * sigmoid(x)": lambda x: x * jax.nn.sigmoid(x),
    "gelu by hand": lambda x: 0.5 * x * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
}

# None of these may become one of the kernels' activations.
OTHER_ACTIVATIONS = {
    "maximum": lambda x: jnp.maximum(x, 0),
    "surrogate relu": with_slope(jax.nn.relu.fun, jax.nn.sigmoid),
    "relu with slope 1 at 0": with_slope(jax.nn.relu.fun, lambda x: (x >= 0).astype(x.dtype)),
    "clipped gradient": lambda x: jnp.tanh(clip_gradient(x)),
    "exact gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "gelu with 0.045": lambda x: 0.5 * x * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (x + 0.045 * x**3))),
    "quick gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "half-stopped silu": lambda x: jax.lax.stop_gradient(x) * jax.nn.sigmoid(x),
    "straight through": lambda x: x + jax.lax.stop_gradient(jnp.tanh(x) - x),
    "round trip": lambda x: jnp.tanh(through_bfloat16(x)),
    "leaky relu": jax.nn.leaky_relu,
    "relu6": lambda x: jax.nn.relu6(4 * x),
    "scaled": lambda x: jnp.tanh(2 * x),
    "skip": lambda x: x + jax.nn.relu(x),
}

# The subscripts of x, the kernel, the bias and the result.
PRODUCTS = [
    ("bi", "io", "o", "bo"),
    ("bi", "oi", "o", "bo"),
    ("ib", "io", "o", "ob"),
    ("i", "io", "o", "o"),
    ("i", "oi", "o", "o"),
    ("bi", "i", "", "b"),
    ("tbi", "io", "o", "tbo"),
    ("tib", "oi", "o", "tob"),
    ("bi", "iho", "ho", "bho"),
    ("bi", "iho", "o", "boh"),
    ("bhi", "hio", "o", "bo"),
    ("bhi", "iho", "o", "bo"),
    ("ebi", "eio", "eo", "ebo"),
    ("bei", "ioe", "o", "beo"),
    ("bi", "eio", "eo", "ebo"),
    ("bi", "io", "b", "bo"),
    ("bi", "io", "bo", "bo"),
    ("b", "o", "o", "bo"),
]


def dense(seed, miss=None, flavour=lambda array: array):
    pick = random.Random(f"{seed} {miss}").choice
    subscripts = x_axes, kernel_axes, bias_axes, axes = pick(PRODUCTS)
    sizes = pick([[3], [2, 3, 4, 5], [2, 3, 4, 5], [1, 3]])
    sizes = {axis: pick(sizes) for axis in "beihot"}
    spelling, has_bias = pick(["einsum", "kernel first", "@"]), pick([False, True, True])
    name = miss or pick([*ACTIVATIONS, *SPELLED_OUT])
    shown = pick([None, None, "product", "sum"])
    dtype = jnp.dtype("float32" if miss or name == "relu" else pick(["float32"] * 5 + ["bfloat16"]))

    def function(x, kernel, bias):
        if spelling == "@" and kernel_axes in ("io", "oi") and x_axes[-1] == "i":
            product = x @ (kernel if kernel_axes == "io" else kernel.T)
        elif spelling == "kernel first":
            product = jnp.einsum(f"{kernel_axes},{x_axes}->{axes}", kernel, x)
        else:
            product = jnp.einsum(f"{x_axes},{kernel_axes}->{axes}", x, kernel)
        sums = product + bias if has_bias else product
        return (ACTIVATIONS | SPELLED_OUT | OTHER_ACTIVATIONS)[name](sums), {"product": product, "sum": sums}.get(shown)

    x, kernel = (noise(seed, *map(sizes.get, own), dtype=dtype) for seed, own in enumerate((x_axes, kernel_axes)))
    bias = noise(2, *(sizes[axis] if axis in bias_axes else 1 for axis in axes), dtype=dtype)
    if x.size > 1:  # Sums of exactly 0, where the kinds of relu differ.
        x[:1], bias.flat[0] = 0, 0
    choices = subscripts, sizes, spelling, has_bias, name, shown, dtype
    options = {"tolerance": 2e-5 if dtype == "float32" else 0.1, "forward": miss != "clipped gradient"}
    return Program(choices, function, (flavour(x), kernel, bias), {"dense": 1}, **options)


NORM_MISSES = [
    "unbiased",
    "epsilon outside",
    "stopped mean",
    "stopped variance",
    "uncentred",
    "mean over fewer axes",
    "variance of another",
    "variance with a floor",
    "round trip",
    "learned epsilon",
    "accuracy",
    "transposed",
]


def batch_norm(seed, miss=None, flavour=lambda array: array):
    pick = random.Random(f"{seed} {miss}").choice
    shape = (4, 4, 4) if miss else pick([(6, 3), (5, 5), (4, 4, 4), (3, 2, 3, 4), (7, 1), (1, 6, 3), (4, 1, 2, 3)])
    channel = pick(range(1, len(shape)))
    reduced = tuple(axis for axis in range(len(shape)) if axis != channel)
    count = math.prod(shape) // shape[channel]
    if count < 3:  # The result would hardly depend on x.
        return batch_norm(seed + 1000, miss, flavour)
    moments, form = pick(["squares", "clamped", "offsets", "var", "reciprocal"]), pick(["flax", "haiku", "keras", "/"])
    has_scale, has_bias, has_residual = (pick([False, True]) for _ in range(3))
    epsilon, name = pick([1e-5, 1e-3, 0.1]), pick([None, None, *ACTIVATIONS, "maximum"])
    shown = pick([(), ("mean", "variance"), ("mean", "variance"), ("root",), ("normalised",), ("centred",)])
    dtype = jnp.dtype("float32" if miss or name in ("relu", "maximum") else pick(["float32"] * 5 + ["bfloat16"]))
    keeps = pick([False, True])

    def spread(array):
        return array if array.ndim == len(shape) else jnp.expand_dims(array, reduced)

    def average(array, axes=reduced):
        if moments == "reciprocal" and axes == reduced:
            return array.sum(axes, keepdims=keeps) * (1 / count)
        return array.mean(axes, keepdims=keeps or axes != reduced)

    def function(x, scale, bias, residual):
        x = x.astype(jnp.float32)
        source = {"variance of another": residual, "round trip": through_bfloat16(x)}.get(miss, x)
        mean = average(x, reduced[:1] if miss == "mean over fewer axes" else reduced)
        mean = jax.lax.stop_gradient(mean) if miss == "stopped mean" else mean
        if moments == "var" or miss == "unbiased":
            variance = jnp.var(source, reduced, keepdims=keeps, ddof=int(miss == "unbiased"))
        elif moments in ("offsets", "reciprocal"):
            variance = average(jnp.square(source - spread(average(source))))
        else:
            variance = average(source * source) - average(source) ** 2
            variance = jnp.maximum(0.0, variance) if moments == "clamped" else variance
        variance = jax.lax.stop_gradient(variance) if miss == "stopped variance" else variance
        variance = jnp.maximum(variance, 0.9) if miss == "variance with a floor" else variance
        total = spread(variance) + (spread(bias) ** 2 if miss == "learned epsilon" else epsilon)
        if miss == "epsilon outside":
            root = jnp.sqrt(spread(variance)) + epsilon
        elif miss == "accuracy":
            root = (jax.lax.sqrt if form == "/" else jax.lax.rsqrt)(total, accuracy=jax.lax.AccuracyMode.HIGHEST)
        else:
            root = jnp.sqrt(total) if form == "/" else jax.lax.rsqrt(total)
        x = jnp.swapaxes(x, 0, channel) if miss == "transposed" else x
        mean_of_x = spread(mean) * (miss != "uncentred")
        centred, gain = x - mean_of_x if miss == "uncentred" else x - spread(mean), spread(scale) if has_scale else 1
        if form == "/" or miss == "epsilon outside":
            y = centred / root * gain
        elif form == "keras" and miss != "uncentred":
            y = x * (root * gain) - spread(mean) * (root * gain)
        else:
            y = centred * (root * gain) if form == "flax" else gain * centred * root
        normalised = (y + spread(bias) if has_bias else y).astype(dtype)
        y = (ACTIVATIONS | OTHER_ACTIVATIONS)[name](normalised + residual if has_residual else normalised)
        parts = {"mean": mean, "variance": variance, "root": root, "normalised": normalised, "centred": centred}
        return y, [0.9 * parts[part] for part in shown]

    args = flavour(noise(0, *shape, dtype=dtype)), noise(1, shape[channel]), noise(2, shape[channel])
    choices = shape, channel, moments, form, has_scale, has_bias, has_residual, epsilon, name, shown, dtype, keeps
    return Program(
        choices,
        function,
        (*args, noise(3, *shape, dtype=dtype)),
        {"batch_norm": int(not miss)},
        tolerance=5e-5 if dtype == "float32" else 0.1,
    )


BETWEEN_CONVOLUTIONS = {
    "relu": lambda y, axis: jax.nn.relu(y),
    "softplus": lambda y, axis: jax.nn.softplus(y),
    "root": lambda y, axis: jnp.sqrt(jax.nn.relu(y) + 1),
    "rule for each channel": lambda y, axis: with_slope(
        jax.nn.relu.fun, lambda y: jax.lax.broadcasted_iota(y.dtype, y.shape, axis)
    )(y),
    "mutable array": lambda y, axis: jax.new_ref(y)[...],
    "wrapped constant": lambda y, axis: y * (jnp.uint8(3) - jnp.uint8(5)) / 254,
}


def convolutions(seed, flavour=lambda array: array):
    """Two layers that are large enough for Winograd's algorithm, and a pool."""
    pick = random.Random(seed).choice
    order, name = pick(["NHWC", "NCHW"]), list(BETWEEN_CONVOLUTIONS)[seed % len(BETWEEN_CONVOLUTIONS)]
    kernels, padding = pick(["plain", "plain", "masked", "whole"]), pick(["SAME", "VALID", ((2, 0), (1, 1))])
    pool, window = pick([jax.lax.max, jax.lax.add]), [1 + (axis in "HW") for axis in order]
    mask = np.arange(9).reshape(3, 3, 1, 1) < (5 if kernels == "masked" else 9)

    def function(x, *weights):
        for kernel in weights:
            y = jax.lax.conv_general_dilated(
                x, kernel * mask, (1, 1), padding, dimension_numbers=(order, "HWIO", order)
            )
            x = BETWEEN_CONVOLUTIONS[name](y, order.index("C"))
        return jax.lax.reduce_window(y, -jnp.inf if pool is jax.lax.max else 0.0, pool, window, window, "VALID")

    x = flavour(noise(seed, 3, 14, 17, 32)).transpose(*map("NHWC".index, order))
    weights = [noise(index, 3, 3, 32, 32, scale=0.1) for index in (1, 2)]
    weights = [np.round(10 * kernel) for kernel in weights] if kernels == "whole" else weights
    return Program((order, name, kernels, padding, pool), function, (x, *weights), {"conv": 2}, tolerance=1e-4)
