"""What follows a product is fused with it, as far as that computes the same."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from rewrite.checks import KERNEL, XS, X, assert_alike, assert_same, equations, fused, noise

import jax_xsmm as jx

pytestmark = pytest.mark.usefixtures("kernels")

PRODUCTS = {
    "dense": (lambda x, kernel: x @ kernel, (5, 3), (3, 6), (5, 6), (6,)),
    "one row": (lambda x, kernel: x @ kernel, (1, 3), (3, 6), (1, 6), (6,)),
    "kernel first": (jax.vmap(lambda x, kernel: kernel @ x, (0, None)), (5, 3), (6, 3), (5, 6), (6,)),
    "heads": (lambda x, kernel: (x @ kernel).reshape(2, 2, 2, 3), (4, 3), (3, 6), (2, 2, 2, 3), (3,)),
    "members": (jnp.matmul, (3, 2, 4), (3, 4, 5), (3, 2, 5), (3, 1, 5)),
    "conv": (
        lambda x, kernel: lax.conv(x, kernel, (1, 1), "SAME"),
        (2, 3, 4, 5),
        (6, 3, 2, 3),
        (2, 6, 4, 5),
        (6, 1, 1),
    ),
}


def drawn(seed, kind):
    rng, (product, *shapes, full, column) = random.Random(f"{seed} {kind}"), PRODUCTS[kind]
    activation = rng.choice([None, "relu", "tanh", "silu", "gelu"])
    steps = [step for step in ("scale", "bias", "residual") if rng.random() < 0.6]
    steps = ["shift"] * ("scale" in steps and rng.random() < 0.5) + steps
    steps += [activation, "gate"][: rng.randint(1, 2)] if activation else []
    dtype = rng.choice([np.float32] * 3 + [jnp.bfloat16]) if activation != "relu" else np.float32

    def function(x, kernel, scale, bias, residual, gate):
        y = product(x, kernel)
        actions = {"scale": lambda y: scale * y, "bias": lambda y: y - bias, "residual": lambda y: residual + y}
        for step in steps:
            y = (actions | {"gate": lambda y: y * gate, "shift": lambda y: y + 2 * bias}).get(
                step, getattr(jax.nn, step, None)
            )(y)
        return y

    args = [noise(index, *shape, dtype=dtype) for index, shape in enumerate([*shapes, column, column, full, full])]
    args[2].flat[0] = 0  # No gradient may divide by a scale.
    return function, args, tuple(steps), 2e-5 if dtype == np.float32 else 0.05


@pytest.mark.sampled(3)
@pytest.mark.parametrize("kind", PRODUCTS)
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 25))])
def test_any_steps(seed, kind):
    function, args, steps, tolerance = drawn(seed, kind)
    assert_same(function, *args, tolerance=tolerance)
    assert kind == "one row" or fused(function, *args) == [steps]


def everything(product):
    return lambda x, kernel, scale, bias, residual, gate: (
        jax.nn.silu((product(x, kernel) - bias) * scale + bias + residual) * gate
    )


def operands(kind):
    _, *shapes, full, column = PRODUCTS[kind]
    return [noise(index, *shape) for index, shape in enumerate([*shapes, column, column, full, full])]


@pytest.mark.sampled(4)
@pytest.mark.parametrize("kind", ["dense", "conv"])
@pytest.mark.parametrize("index", range(6))
def test_each_operand_alone_is_mapped_and_differentiated_twice(index, kind):
    function, args = everything(PRODUCTS[kind][0]), operands(kind)

    def outside(function):
        def alone(operand):
            return jnp.sin(function(*args[:index], operand, *args[index + 1 :])).sum()

        return jax.vmap(jax.grad(alone))

    assert_same(function, np.stack([args[index], -args[index]]), outside=outside, tolerance=1e-4)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("shared", [(), (4,), (5,), (2,), (0, 3)], ids=str)
def test_tiny_members(shared, backend):
    axes = [None if index in shared else 0 for index in range(6)]
    args = [one if axis is None else np.stack([one, -one, 2 * one]) for one, axis in zip(operands("dense"), axes)]

    def function(x, kernel, scale, bias, residual, gate):
        return jnp.tanh((x @ kernel * scale if shared == (2,) else x @ kernel) + bias + residual) * gate

    assert assert_same(function, *args, outside=lambda f: jax.vmap(f, axes)) == ["dense"]


@pytest.mark.parametrize("name", ["scale", "residual", "gate"])
def test_it_can_be_transposed_where_it_is_linear(name):
    point = KERNEL[0] if name == "scale" else X
    function = {
        "scale": lambda scale: (jnp.asarray(X) @ KERNEL + 1) * scale,
        "residual": lambda residual: 0 * jnp.asarray(X) @ KERNEL + residual,
        "gate": lambda gate: jnp.tanh(jnp.asarray(X) @ KERNEL) * gate,
    }[name]
    assert name in fused(function, point)[0]
    assert_same(function, point)
    assert_alike(jax.linear_transpose(jx.accelerate(function), point)(X), jax.vjp(function, point)[1](X))


ENDINGS = {
    "frozen norm": (
        lambda y, a, b: jax.nn.relu((y + a - b) * lax.rsqrt(b * b + 1) + 2 * a),
        [("shift", "scale", "bias", "relu")],
    ),
    "rounding": (lambda y, a, b: y + (big := lax.stop_gradient(1e6 * a)) - big, [("bias",)]),
    "numbers": (lambda y, a, b: (y + 3 - 0.5) / 8, [("shift", "scale")]),
    "two scales": (lambda y, a, b: y * a * b, [("scale",)]),
    "scaled residual": (lambda y, a, b: (y + X) * a, [("residual",)]),
    "subtracted": (lambda y, a, b: a - y, [()]),
    "by zero": (lambda y, a, b: y / 0.0, [()]),
    "scale for each row": (lambda y, a, b: y * a[:, None], [()]),
    "read twice": (lambda y, a, b: jnp.tanh(y) + y, [()]),
    "scale after": (lambda y, a, b: jnp.tanh(y) * a, [("tanh",)]),
    "gated": (lambda y, a, b: y * jax.nn.silu(jnp.asarray(X) @ KERNEL.T), [(), ("silu", "gate")]),
    "added": (lambda y, a, b: jax.nn.relu(y + jnp.asarray(X) @ KERNEL.T), [(), ("residual", "relu")]),
    "named": (lambda y, a, b: jnp.tanh(checkpoint_name(y + a, "sums")), [("bias",)]),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", ENDINGS)
def test_where_it_ends(name):
    function, expected = ENDINGS[name]

    def layer(x, kernel, a, b):
        return function(x @ kernel, a, b)

    assert_same(layer, X, KERNEL, X[0], X[1])
    assert fused(layer, X, KERNEL, X[0], X[1]) == expected


@pytest.mark.parametrize("kind", ["dense", "conv"])
@pytest.mark.parametrize("factor", [np.inf, 3e38])
def test_a_huge_scale_after_a_bias_gives_the_limit(kind, factor):
    x, kernel, scale, bias, *_ = operands(kind)

    def function(scale):
        return jax.nn.sigmoid((PRODUCTS[kind][0](jnp.asarray(x), kernel) + bias) * scale)

    scale = np.full_like(scale, factor)
    assert fused(function, scale) == [("shift", "scale", "sigmoid")]
    np.testing.assert_allclose(jax.jit(jx.accelerate(function))(scale), function(scale), atol=1e-30, equal_nan=False)


def test_a_number_that_is_added_and_taken_away_again_rounds():
    def function(x):
        return x @ KERNEL + 1.5 * 2**23 - 1.5 * 2**23

    np.testing.assert_array_equal(jax.jit(jx.accelerate(function))(X), np.round(X @ KERNEL))


def test_two_scales_do_not_overflow_together():
    def function(scale):
        return (1e-15 * jnp.asarray(X)) @ (1e-15 * KERNEL) * scale * scale

    assert_alike(jax.jit(jx.accelerate(function))(X[0] * 1e20), function(X[0] * 1e20))


def test_the_gradient_of_a_scale_after_a_large_mean_keeps_its_digits(backend):
    x, kernel = np.sign(noise(0, 64, 8)), np.sign(noise(1, 8, 16))
    x[:, 0], kernel[0] = 1, 200

    def gradient(function, dtype):
        def loss(scale, x, kernel, mean):
            return (((x @ kernel - mean) * scale).astype(np.float32) * np.sign(noise(2, 64, 16))).sum()

        arrays = np.full(16, 0.25), x, kernel, np.full(16, 200)
        return jax.jit(jax.grad(function(loss)))(*(one.astype(dtype) for one in arrays)).astype(np.float32)

    np.testing.assert_array_equal(gradient(jx.accelerate, jnp.bfloat16), gradient(lambda loss: loss, np.float32))


def names(function, *args):
    given = [one.params["name"] for one in equations(jax.make_jaxpr(function)(*args)) if one.primitive.name == "name"]
    return [name for name in given if not name.startswith("jax_xsmm")]


@pytest.mark.parametrize("centred", [False, True])
def test_a_norm_whose_statistics_have_names(centred):
    def norm(x, scale):
        x = checkpoint_name(x, "input")
        mean = checkpoint_name(x.mean(-1, keepdims=True), "small") if centred else 0
        variance = jnp.maximum(0, checkpoint_name(jnp.square(x).mean(-1, keepdims=True), "small") - mean**2)
        return checkpoint_name((x - mean) * lax.rsqrt(variance + 1e-4), "normalised") * scale

    policy = jax.checkpoint_policies.save_only_these_names("small", "normalised")
    kinds = assert_same(norm, X, X[0], outside=lambda f: jax.checkpoint(f, policy=policy))
    assert kinds == ["layer_norm" if centred else "rms_norm"]
    assert names(jx.accelerate(norm), X, X[0]) == ["input", "normalised"]


def test_a_cell_whose_values_have_names():
    def function(kernel, xs):
        def step(h, x):
            h = checkpoint_name(
                jnp.tanh(checkpoint_name(h @ kernel, "sums") + checkpoint_name(jnp.sin(x), "input")), "h"
            )
            return h, h

        return lax.scan(step, xs[0], xs)

    assert assert_same(function, KERNEL, XS) == ["rnn"]
    assert names(jx.accelerate(function), KERNEL, XS) == ["input", "h"]
