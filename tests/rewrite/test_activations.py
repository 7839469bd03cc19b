"""Activations with other constants and in other spellings are fused, each with its own slopes at its kinks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from rewrite.checks import assert_alike, assert_same, fused, noise

import jax_xsmm as jx

pytestmark = pytest.mark.usefixtures("kernels")

SPELLINGS = {
    "relu6": (nn.relu6, "relu6"),
    "hard_swish": (nn.hard_swish, "hard_swish"),
    "hard_sigmoid": (nn.hard_sigmoid, "hard_sigmoid"),
    "leaky_relu": (nn.leaky_relu, "leaky_relu"),
    "elu": (nn.elu, "elu"),
    "softplus": (nn.softplus, "softplus"),
    "mish": (nn.mish, "mish"),
    "clip": (lambda z: jnp.clip(z, 0, 6), "clip(0, 6)"),
    "minimum of relu": (lambda z: jnp.minimum(nn.relu(z), 6), "clip(0, 6)"),
    "relu of minimum": (lambda z: nn.relu(jnp.minimum(3, z)), "clip(0, 3)"),
    "clip of relu": (lambda z: jnp.clip(nn.relu(z), 0, 4), "clip(0, 4)"),
    "clip of maximum": (lambda z: jnp.clip(jnp.maximum(z, 0), 0, 4), "clip(0, 4)"),
    "elu by exp": (lambda z: jnp.where(z >= 0, z, jnp.exp(z) - 1), "exponential_linear(1)"),
    "maximum": (lambda z: jnp.maximum(z, 0), "clip(0, inf)"),
    "minimum": (lambda z: jnp.minimum(z, 1), "clip(-inf, 1)"),
    "clamp": (lambda z: lax.clamp(-1.0, z, 3.0), "bounded(-1, 3)"),
    "hard_tanh": (nn.hard_tanh, "clip(-1, 1)"),
    "swish by clip": (lambda z: z * jnp.clip(z + 3, 0, 6) / 6, "gated_clip(0, 6)"),
    "swish as Keras has it": (lambda z: z * (nn.relu6(z + 3.0) * (1 / 6)), "hard_swish"),
    "narrow gate": (lambda z: jnp.clip(z + 1, 0, 2) / 2, "clip(0, 2)"),
    "steeper": (lambda z: nn.leaky_relu(z, 0.2), "leaky(0.2)"),
    "strict choice": (lambda z: jnp.where(z > 0, z, 0.3 * z), "leaky(0.3)"),
    "choice below": (lambda z: jnp.where(z < 0, z / 4, z), "leaky(0.25)"),
    "choice at most": (lambda z: jnp.where(0 >= z, -z, z), "leaky(-1)"),
    "larger of two": (lambda z: jnp.maximum(0.1 * z, z), "leaky(0.1)"),
    "two relus": (lambda z: nn.relu(z) - 0.2 * nn.relu(-z), "leaky(0.2)"),
    "shallower": (lambda z: nn.elu(z, 0.5), "exponential_linear(0.5)"),
}
# They come close, and are something else or are fused only in part.
OTHERS = {
    "steeper than 1": lambda z: jnp.maximum(z, 2 * z),
    "zero below": lambda z: jnp.where(z > 0, z, 0 * z),
    "other threshold": lambda z: jnp.where(z > 1, z, 0.2 * z),
    "crossed bounds": lambda z: jnp.clip(z, 3, 1),
    "two lower bounds": lambda z: jnp.maximum(nn.relu(z), 1),
    "gate below zero": lambda z: z * jnp.clip(z, -1, 1),
    "squared": lambda z: nn.relu6(z) ** 2,
    "straight through": lambda z: z + lax.stop_gradient(jnp.clip(z, 0, 6) - z),
    "elu from 0 on": lambda z: jnp.where(z >= 0, z, 0.5 * jnp.expm1(z)),
    "celu": lambda z: nn.celu(z, 0.5),
    "selu": nn.selu,
}
KINKS = np.float32([[-80, -4, -3, -1, -0.5, 0, 0.5, 1], [2, 2.5, 3, 4, 6, 7, 20, 80]])


def layer_with(activation):
    return lambda x, kernel: activation(x @ kernel)


@pytest.mark.smoke
@pytest.mark.sampled(12)
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_fused_with_its_own_slopes(backend, name):
    activation, expected = SPELLINGS[name]
    assert_same(layer_with(activation), KINKS, np.eye(8, dtype=np.float32))
    assert [tuple(map(str, steps)) for steps in fused(layer_with(activation), KINKS, KINKS.T)] == [(expected,)]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", OTHERS)
def test_a_near_miss_keeps_its_meaning(name):
    assert_same(layer_with(OTHERS[name]), KINKS.clip(-9, 9), np.eye(8, dtype=np.float32))


@pytest.mark.sampled(6)
@pytest.mark.parametrize("name", ["relu6", "clip", "swish by clip", "steeper", "shallower", "mish"])
@pytest.mark.parametrize("axis", [0, 1], ids=["batch norm", "layer norm"])
def test_a_norm_takes_it_too(name, axis):
    def function(x, scale):
        return SPELLINGS[name][0](nn.standardize(x, axis) * scale)

    args = noise(0, 9, 20), noise(1, 20, scale=4)
    assert assert_same(function, *args) == ["layer_norm" if axis else "batch_norm"]
    assert SPELLINGS[name][1] in str(jx.explain(jx.accelerate(function), *args))


@pytest.mark.sampled(6)
@pytest.mark.parametrize("name", ["relu6", "hard_swish", "hard_sigmoid", "leaky_relu", "elu", "softplus", "mish"])
def test_every_other_operation_takes_it_by_name(backend, name):
    def function(activate, x, kernel):
        conv = activate(jx.conv, x, kernel[None])
        state, states = x[:, 0], []
        for step in range(x.shape[1]):
            states.append(state := getattr(nn, name)(x[:, step] + state @ kernel / 4))
        if activate is by_name:
            states = jx.rnn(x, None, kernel / 4, activation=name, initial_state=x[:, 0])[0].swapaxes(0, 1)
            product = jx.brgemm(x, jnp.stack([kernel] * 2), post_ops=["tanh", name])
        else:
            product = getattr(nn, name)(jnp.tanh(x.sum(0) @ kernel))
        return jnp.sin(conv + jnp.stack(states, 1) + product + activate(jx.rms_norm, x, kernel[0] * 4)).sum()

    def by_name(operation, *operands):
        return operation(*operands, activation=name)

    def afterwards(operation, *operands):
        return getattr(nn, name)(operation(*operands))

    step = jax.jit(jax.value_and_grad(function, (1, 2)), static_argnums=0)
    args = noise(0, 2, 3, 5, scale=2), noise(1, 5, 5)
    assert_alike(step(by_name, *args), step(afterwards, *args))


@pytest.mark.parametrize("name", ["swish by clip", "clip", "shallower"])
def test_second_derivatives(name):
    def loss(x):
        return jnp.sin(layer_with(SPELLINGS[name][0])(x, np.eye(8, dtype=np.float32))).sum()

    assert_alike(*(jax.jit(jax.hessian(one))(KINKS.clip(-9, 9)) for one in (jx.accelerate(loss), loss)))
