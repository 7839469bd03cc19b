"""Linear recurrent models in Flax. The LRU reads MNIST digits pixel by pixel, and the others read words."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from benchmarks.programs.images import digits
from benchmarks.programs.recurrent import KEY
from benchmarks.programs.transformers import language_model, words

VOCABULARY = 256


def combine(earlier: Any, later: Any) -> Any:
    return later[0] * earlier[0], later[0] * earlier[1] + later[1]


class Lru(nn.Module):
    """For one sequence, after Orvieto et al. (2023)."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        states, width = 128, x.shape[-1]
        rate = self.param("rate", lambda key: jnp.log(jax.random.uniform(key, (states,), minval=1e-3, maxval=0.1)))
        phase = self.param("phase", lambda key: jnp.log(jax.random.uniform(key, (states,), minval=1e-2, maxval=6.28)))
        into, out = (
            self.param(name, nn.initializers.normal(shape[-1] ** -0.5), (2, *shape))
            for name, shape in (("into", (states, width)), ("out", (width, states)))
        )
        decay = jnp.exp(-jnp.exp(rate) + 1j * jnp.exp(phase))
        into = (into[0] + 1j * into[1]) * jnp.sqrt(1 - jnp.exp(-2 * jnp.exp(rate)))[:, None]
        elements = jnp.repeat(decay[None], len(x), 0), jax.vmap(lambda u: into @ u)(x)
        _, hidden = jax.lax.associative_scan(combine, elements)
        skip = self.param("skip", nn.initializers.ones, (width,))
        return jax.vmap(lambda h, u: ((out[0] + 1j * out[1]) @ h).real + skip * u)(hidden, x)


class PixelClassifier(nn.Module):
    @nn.compact
    def __call__(self, pixels: jax.Array) -> jax.Array:
        x = nn.Dense(64)(pixels)
        for _ in range(2):
            y = nn.gelu(Lru()(nn.LayerNorm()(x)))
            x += nn.Dense(64)(y) * nn.sigmoid(nn.Dense(64)(y))
        return nn.Dense(10)(x.mean(0))


def lru() -> Any:
    model: Any = nn.vmap(PixelClassifier, variable_axes={"params": None}, split_rngs={"params": False})()
    pixels = jnp.asarray(digits((16, 28, 28, 1)).reshape(16, 784, 1))

    def loss(params: Any, pixels: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, pixels), labels).mean()

    return loss, jax.jit(model.init)(KEY(), pixels), (pixels, jax.random.randint(KEY(), (16,), 0, 10))


class MinGru(nn.Module):
    """After Feng et al. (2024)."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        gate, candidate = nn.sigmoid(nn.Dense(256)(x)), nn.Dense(256)(x)
        return nn.Dense(x.shape[-1])(jax.lax.associative_scan(combine, (1 - gate, gate * candidate), axis=1)[1])


class Mamba(nn.Module):
    """After Gu and Dao (2023)."""

    is_associative: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        channels, states, rank = 256, 16, 8
        u, gate = jnp.split(nn.Dense(2 * channels, use_bias=False)(x), 2, -1)
        u = nn.silu(nn.Conv(channels, (4,), padding="CAUSAL", feature_group_count=channels)(u))
        delta, b, c = jnp.split(nn.Dense(rank + 2 * states, use_bias=False)(u), [rank, rank + states], -1)
        delta = nn.softplus(nn.Dense(channels, bias_init=nn.initializers.constant(-3))(delta))
        a = -jnp.exp(self.param("a", lambda _: jnp.log(jnp.tile(jnp.arange(1.0, states + 1), (channels, 1)))))
        decay = jnp.exp(jnp.einsum("btd,dn->btdn", delta, a))
        drive = jnp.einsum("btd,btn,btd->btdn", delta, b, u)
        if self.is_associative:
            y = jnp.einsum("btdn,btn->btd", jax.lax.associative_scan(combine, (decay, drive), axis=1)[1], c)
        else:

            def step(h: jax.Array, own: Any) -> Any:
                h = own[0] * h + own[1]
                return h, jnp.einsum("bdn,bn->bd", h, own[2])

            steps = [one.swapaxes(0, 1) for one in (decay, drive, c)]
            y = jax.lax.scan(step, jnp.zeros((len(x), channels, states)), steps)[1].swapaxes(0, 1)
        y += u * self.param("skip", nn.initializers.ones, (channels,))
        return nn.Dense(x.shape[-1], use_bias=False)(y * nn.silu(gate))


class Stack(nn.Module):
    block: Any

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(VOCABULARY, 128)(tokens)
        for _ in range(2):
            x += self.block()(nn.RMSNorm()(x))
        return nn.Dense(VOCABULARY)(nn.RMSNorm()(x))


def stack_of(block: Any, rows: int, length: int) -> Any:
    return language_model(Stack(block), jnp.minimum(words(rows, length + 1), VOCABULARY - 1))


PROGRAMS: dict[str, Any] = {
    "lru": lru,
    "min_gru": functools.partial(stack_of, MinGru, 16, 512),
    "mamba_scan": functools.partial(stack_of, functools.partial(Mamba, False), 8, 256),
    "mamba_associative": functools.partial(stack_of, functools.partial(Mamba, True), 8, 256),
}
