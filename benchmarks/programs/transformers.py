"""Transformers in Flax, Haiku and Equinox. The language models read the Python language reference, word by word."""

import collections
import functools
import re
from pydoc_data.topics import topics
from typing import Any

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.programs.images import photographs
from benchmarks.programs.recurrent import KEY, clipped_objective, normal

WORDS, WIDTH, HEADS, LAYERS = 8192, 384, 6, 4


def words(rows: int, length: int) -> jax.Array:
    """Each word's rank by frequency. 0 is left for padding."""
    text = re.findall(r"\w+|\S", " ".join(topics.values()))
    ranks = {word: min(rank, WORDS - 1) for rank, (word, _) in enumerate(collections.Counter(text).most_common(), 1)}
    starts = np.random.default_rng(0).integers(len(text) - length, size=rows)
    return jnp.array([[ranks[word] for word in text[start : start + length]] for start in starts])


def language_model(model: nn.Module, tokens: jax.Array) -> Any:
    def loss(params: Any, tokens: jax.Array, key: jax.Array) -> jax.Array:
        logits: Any = model.apply(params, tokens[:, :-1], rngs={"dropout": key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    return loss, jax.jit(model.init)(KEY(), tokens[:, :-1]), (tokens, KEY())


def of_words(model: nn.Module, rows: int, length: int) -> Any:
    return language_model(model, words(rows, length + 1))


class CausalAttention(nn.Module):
    """By hand, as in the many ports of nanoGPT."""

    rate: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        rows, length, width = x.shape
        parts = jnp.split(nn.Dense(3 * width, name="qkv")(x), 3, -1)
        q, k, v = (one.reshape(rows, length, HEADS, -1).swapaxes(1, 2) for one in parts)
        scores = q @ k.swapaxes(-2, -1) / jnp.sqrt(k.shape[-1])
        scores = jnp.where(jnp.tril(jnp.ones((length, length))) == 0, -jnp.inf, scores)
        y = nn.Dropout(self.rate, deterministic=False)(nn.softmax(scores)) @ v
        return nn.Dense(width, name="out")(y.swapaxes(1, 2).reshape(x.shape))


class Gpt(nn.Module):
    rate: float = 0.0

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        embed, drop = nn.Embed(WORDS, WIDTH, name="words"), nn.Dropout(self.rate, deterministic=False)
        x = drop(embed(tokens) + nn.Embed(tokens.shape[1], WIDTH, name="places")(jnp.arange(tokens.shape[1])))
        for index in range(LAYERS):
            x += drop(CausalAttention(self.rate, name=f"attention{index}")(nn.LayerNorm(name=f"first{index}")(x)))
            y = nn.Dense(4 * WIDTH, name=f"up{index}")(nn.LayerNorm(name=f"second{index}")(x))
            x += drop(nn.Dense(WIDTH, name=f"down{index}")(nn.gelu(y)))
        return embed.attend(nn.LayerNorm(name="last")(x))


def rotated(x: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 10_000 ** (-jnp.arange(half) / half)
    first, second, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


class Llama(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x, dense = nn.Embed(WORDS, WIDTH, name="words")(tokens), functools.partial(nn.DenseGeneral, use_bias=False)
        for index in range(LAYERS):
            y = nn.RMSNorm(name=f"first{index}")(x)
            heads = {"query": HEADS, "key": 2, "value": 2}
            q, k, v = (dense((count, WIDTH // HEADS), name=f"{name}{index}")(y) for name, count in heads.items())
            y = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
            x += dense(WIDTH, (-2, -1), name=f"out{index}")(y)
            y = nn.RMSNorm(name=f"second{index}")(x)
            y = nn.silu(dense(1024, name=f"gate{index}")(y)) * dense(1024, name=f"up{index}")(y)
            x += dense(WIDTH, name=f"down{index}")(y)
        return dense(WORDS, name="head")(nn.RMSNorm(name="last")(x))


class EncoderBlock(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        x += nn.MultiHeadDotProductAttention(self.heads, name="attention")(nn.LayerNorm(name="first")(x), mask=mask)
        y = nn.gelu(nn.Dense(4 * x.shape[-1], name="up")(nn.LayerNorm(name="second")(x)), approximate=False)
        return x + nn.Dense(x.shape[-1], name="down")(y)


class TinyVit(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.Conv(192, (16, 16), 16, name="patches")(images).reshape(len(images), -1, 192)
        x = jnp.concatenate([jnp.tile(self.param("token", nn.initializers.zeros, (1, 1, 192)), (len(x), 1, 1)), x], 1)
        x += self.param("places", nn.initializers.normal(0.02), x.shape[1:])
        for index in range(12):
            x = EncoderBlock(3, name=f"block{index}")(x)
        return nn.Dense(1000, name="head")(nn.LayerNorm(name="last")(x[:, 0]))


def classifier(model: nn.Module, x: jax.Array, classes: int) -> Any:
    def loss(params: Any, x: jax.Array, labels: jax.Array) -> jax.Array:
        logits: Any = model.apply(params, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return loss, jax.jit(model.init)(KEY(), x), (x, jax.random.randint(KEY(), (len(x),), 0, classes))


def vit_tiny() -> Any:
    return classifier(TinyVit(), jnp.asarray(photographs((4, 224, 224, 3))), 1000)


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x, mask = nn.Embed(WORDS, 256, name="words")(tokens), nn.make_attention_mask(tokens > 0, tokens > 0)
        for index in range(LAYERS):
            x = EncoderBlock(4, name=f"block{index}")(x, mask)
        return nn.Dense(2, name="head")(nn.LayerNorm(name="last")(x[:, 0]))


def padded_encoder() -> Any:
    lengths = np.random.default_rng(0).integers(32, 257, (8, 1))
    return classifier(Encoder(), words(8, 256) * (np.arange(256) < lengths), 2)


def haiku_policy() -> Any:
    def forward(x: jax.Array) -> Any:
        x, mask = hk.Linear(64, name="first")(x), jnp.tril(jnp.ones((1, 1, x.shape[1], x.shape[1])))
        for index in range(2):
            y = hk.LayerNorm(-1, True, True, 1e-6, name=f"norm{index}")(x)
            attention = hk.MultiHeadAttention(4, 16, w_init=hk.initializers.VarianceScaling(), name=f"attention{index}")
            x += attention(y, y, y, mask)
            x += hk.Linear(64, name=f"down{index}")(jax.nn.relu(hk.Linear(128, name=f"up{index}")(x)))
        return hk.Linear(4, name="logits")(x), hk.Linear(1, name="value")(x)[..., 0]

    def loss(params: Any, x: jax.Array, actions: jax.Array, advantages: jax.Array) -> jax.Array:
        logits, value = policy.apply(params, None, x)
        return clipped_objective(logits, value, actions, advantages)

    policy: Any = hk.transform(forward)
    x = normal(128, 16, 12)
    return loss, policy.init(KEY(), x), (x, jax.random.randint(KEY(), (128, 16), 0, 4), normal(128, 16))


def equinox_policy() -> Any:
    keys = jax.random.split(KEY(), 5)
    layers = {f"attention{index}": eqx.nn.MultiheadAttention(4, 128, key=keys[index]) for index in range(2)}
    sizes = {"first": (12, 128), "logits": (128, 4), "value": (128, 1)}
    linears = {name: eqx.nn.Linear(*size, key=key) for (name, size), key in zip(sizes.items(), keys[2:])}
    params, static = eqx.partition(layers | linears, eqx.is_array)

    def loss(params: Any, x: jax.Array, actions: jax.Array, advantages: jax.Array) -> jax.Array:
        model = eqx.combine(params, static)

        def episode(x: jax.Array) -> Any:
            x = jax.vmap(model["first"])(x)
            for name in layers:
                x = jnp.tanh(x + model[name](x, x, x, jnp.tri(len(x), dtype=bool)))
            return jax.vmap(model["logits"])(x), jax.vmap(model["value"])(x)[:, 0]

        logits, value = jax.vmap(episode)(x)
        return clipped_objective(logits, value, actions, advantages)

    return loss, params, (normal(32, 32, 12), jax.random.randint(KEY(), (32, 32), 0, 4), normal(32, 32))


MODELS = {"gpt": Gpt(), "gpt_dropout": Gpt(0.1), "llama": Llama()}
PROGRAMS = {
    f"{name}_{rows}x{length}": functools.partial(of_words, model, rows, length)
    for name, model in MODELS.items()
    for rows, length in [(4, 256), (1, 1024)]
} | {one.__name__: one for one in (vit_tiny, padded_encoder, haiku_policy, equinox_policy)}
