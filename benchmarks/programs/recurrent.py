"""Recurrent models in Flax, Haiku, Equinox and Keras."""

import functools
import os
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

KEY = functools.partial(jax.random.key, 0)


def normal(*shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(len(shape)), shape)


class EpisodicGRU(nn.Module):
    @functools.partial(nn.scan, variable_broadcast="params", split_rngs={"params": False})
    @nn.compact
    def __call__(self, state: jax.Array, step: tuple[jax.Array, jax.Array]) -> Any:
        x, ended = step
        state = jnp.where(ended[:, None], jnp.zeros_like(state), state)
        return nn.GRUCell(state.shape[-1])(state, x)


class RecurrentAgent(nn.Module):
    @nn.compact
    def __call__(self, state: jax.Array, observations: jax.Array, ended: jax.Array) -> Any:
        _, memory = EpisodicGRU()(state, (nn.relu(nn.Dense(128)(observations)), ended))
        logits, value = (nn.Dense(outputs)(nn.relu(nn.Dense(128)(memory))) for outputs in (4, 1))
        return logits, value[..., 0]


def clipped_objective(logits: jax.Array, value: jax.Array, actions: jax.Array, advantages: jax.Array) -> jax.Array:
    ratio = jnp.exp(-optax.softmax_cross_entropy_with_integer_labels(logits, actions)) * logits.shape[-1]
    gain = jnp.minimum(ratio * advantages, jnp.clip(ratio, 0.8, 1.2) * advantages)
    return 0.5 * ((value - advantages) ** 2).mean() - gain.mean()


def ppo_gru(rows: int) -> Any:
    agent: Any = RecurrentAgent()
    inputs = (normal(rows, 128), normal(128, rows, 16), normal(128, rows) > 2)

    def loss(params: Any, inputs: Any, actions: jax.Array, advantages: jax.Array) -> jax.Array:
        logits, value = agent.apply(params, *inputs)
        return clipped_objective(logits, value, actions, advantages)

    return loss, agent.init(KEY(), *inputs), (inputs, jax.random.randint(KEY(), (128, rows), 0, 4), normal(128, rows))


def haiku_lstms() -> Any:
    import haiku as hk

    def unrolled(x: jax.Array) -> jax.Array:
        core = hk.DeepRNN([hk.LSTM(128), jax.nn.relu, hk.LSTM(128), hk.Linear(32)])
        return hk.dynamic_unroll(core, x, core.initial_state(x.shape[1]))[0]

    network: Any = hk.without_apply_rng(hk.transform(unrolled))

    def loss(params: Any, x: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(network.apply(params, x), labels).mean()

    x = normal(100, 32, 32)
    return loss, network.init(KEY(), x), (x, jax.random.randint(KEY(), (100, 32), 0, 32))


def equinox_gru() -> Any:
    import equinox as eqx

    class Classifier(eqx.Module):
        cell: eqx.nn.GRUCell
        head: eqx.nn.Linear

        def __call__(self, sequence: jax.Array) -> jax.Array:
            state, _ = jax.lax.scan(lambda h, x: (self.cell(x, h), None), jnp.zeros(self.cell.hidden_size), sequence)
            return self.head(state)

    def loss(model: Classifier, x: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(jax.vmap(model)(x), labels).mean()

    model = Classifier(eqx.nn.GRUCell(16, 128, key=KEY()), eqx.nn.Linear(128, 10, key=KEY()))
    return loss, model, (normal(32, 100, 16), jax.random.randint(KEY(), (32,), 0, 10))


def keras_lstms() -> Any:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.layers.LSTM(128, return_sequences=True), keras.layers.LSTM(64), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((100, 16)), *layers])

    def loss(weights: Any, others: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        return ((model.stateless_call(weights, others, x, training=True)[0] - y) ** 2).mean()

    weights, others = ([one.value for one in own] for own in (model.trainable_variables, model.non_trainable_variables))
    return loss, weights, (others, normal(32, 100, 16), normal(32, 1))


class Tagger(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
        both = nn.Bidirectional(nn.RNN(nn.OptimizedLSTMCell(128)), nn.RNN(nn.OptimizedLSTMCell(128)))
        features: Any = both(nn.Embed(1000, 128)(tokens), seq_lengths=lengths)
        return nn.Dense(8)(features)


def bidirectional() -> Any:
    model, tokens = Tagger(), jax.random.randint(KEY(), (32, 64), 0, 1000)
    lengths = jax.random.randint(KEY(), (32,), 8, 65)

    def loss(params: Any, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
        logits: Any = model.apply(params, tokens, lengths)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens % 8)
        return losses.mean(where=jnp.arange(tokens.shape[1]) < lengths[:, None])

    return loss, model.init(KEY(), tokens, lengths), (tokens, lengths)


PROGRAMS: dict[str, Any] = {
    **{f"ppo_gru_{rows}": functools.partial(ppo_gru, rows) for rows in (1, 4, 16, 64)},
    **{one.__name__: one for one in (haiku_lstms, equinox_gru, keras_lstms, bidirectional)},
}
