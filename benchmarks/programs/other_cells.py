"""Recurrent models whose cells are not the usual ones."""

import functools
import os
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from benchmarks.programs.recurrent import KEY, normal
from benchmarks.programs.transformers import words


class Dynamics(nn.Module):
    """One step of a world model like Dreamer's: a layer-norm GRU, and a stochastic state of 16 one-hot vectors."""

    units: int

    @functools.partial(nn.scan, variable_broadcast="params", split_rngs={"params": False, "latent": True})
    @nn.compact
    def __call__(self, state: Any, step: Any) -> Any:
        def layer(*inputs: jax.Array) -> jax.Array:
            return nn.silu(nn.LayerNorm()(nn.Dense(512, use_bias=False)(jnp.concatenate(inputs, -1))))

        observation, action, is_first = step
        h, z = (one * (1 - is_first[:, None]) for one in state)
        sums = nn.Dense(3 * self.units, use_bias=False)(jnp.concatenate([h, layer(z, action)], -1))
        reset, candidate, update = jnp.split(nn.LayerNorm()(sums), 3, -1)
        update = nn.sigmoid(update - 1)
        h = update * jnp.tanh(nn.sigmoid(reset) * candidate) + (1 - update) * h
        prior, posterior = (nn.Dense(256)(layer(*inputs)).reshape(-1, 16, 16) for inputs in ((h,), (h, observation)))
        # A relaxed sample: rounding would flip a hard one, and the peers' answers could not be compared.
        z = nn.softmax(posterior + jax.random.gumbel(self.make_rng("latent"), posterior.shape)).reshape(-1, 256)
        return (h, z), (z, prior, posterior)


class WorldModel(nn.Module):
    units: int

    @nn.compact
    def __call__(self, observations: jax.Array, actions: jax.Array, is_first: jax.Array) -> jax.Array:
        start = jnp.zeros((actions.shape[1], self.units)), jnp.zeros((actions.shape[1], 256))
        _, (z, prior, posterior) = Dynamics(self.units)(
            start, (nn.silu(nn.Dense(256)(observations)), actions, is_first)
        )
        divergence = optax.losses.kl_divergence_with_log_targets(nn.log_softmax(prior), nn.log_softmax(posterior))
        return ((nn.Dense(observations.shape[-1])(z) - observations) ** 2).mean() + divergence.mean()


def world_model(units: int) -> Any:
    model: Any = WorldModel(units)
    inputs = normal(64, 16, 64), normal(64, 16, 8), (normal(64, 16) > 2).astype(jnp.float32)

    def loss(params: Any, inputs: Any, key: jax.Array) -> jax.Array:
        return model.apply(params, *inputs, rngs={"latent": key})

    return loss, jax.jit(model.init)(KEY(), *inputs), (inputs, KEY())


class AttendingCell(nn.Module):
    """An LSTM that reads its last context, and then attends over the source, after Luong et al. (2015)."""

    @functools.partial(
        nn.scan, variable_broadcast="params", split_rngs={"params": False}, in_axes=(1, nn.broadcast), out_axes=1
    )
    @nn.compact
    def __call__(self, carry: Any, x: jax.Array, memory: jax.Array) -> Any:
        state, h = nn.OptimizedLSTMCell(256)(carry[0], jnp.concatenate([x, carry[1]], -1))
        weights = nn.softmax(jnp.einsum("bd,bsd->bs", nn.Dense(256, use_bias=False)(h), memory))
        context = jnp.tanh(nn.Dense(256)(jnp.concatenate([jnp.einsum("bs,bsd->bd", weights, memory), h], -1)))
        return (state, context), context


class Translator(nn.Module):
    @nn.compact
    def __call__(self, source: jax.Array, target: jax.Array) -> jax.Array:
        embed, zeros = nn.Embed(512, 128), jnp.zeros((len(source), 256))
        memory: Any = nn.RNN(nn.OptimizedLSTMCell(256))(embed(source))
        return nn.Dense(512)(AttendingCell()(((zeros, zeros), zeros), embed(target), memory)[1])


def attending_decoder() -> Any:
    model: Any = Translator()
    tokens = jnp.minimum(words(32, 81), 511)

    def loss(params: Any, tokens: jax.Array) -> jax.Array:
        logits = model.apply(params, tokens[:, :40], tokens[:, 40:-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 41:]).mean()

    return loss, jax.jit(model.init)(KEY(), tokens[:, :40], tokens[:, 40:-1]), (tokens,)


def keras_recurrent_dropout() -> Any:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.layers.LSTM(128, dropout=0.2, recurrent_dropout=0.2), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((100, 128)), *layers])

    def loss(weights: Any, others: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        return ((model.stateless_call(weights, others, x, training=True)[0] - y) ** 2).mean()

    weights, others = ([one.value for one in own] for own in (model.trainable_variables, model.non_trainable_variables))
    return loss, weights, (others, normal(32, 100, 128), normal(32, 1))


PROGRAMS: dict[str, Any] = {
    **{f"world_model_{units}": functools.partial(world_model, units) for units in (512, 2048)},
    **{one.__name__: one for one in (attending_decoder, keras_recurrent_dropout)},
}
