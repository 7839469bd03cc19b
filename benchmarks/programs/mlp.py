"""Models made of dense layers, in Flax."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from benchmarks.programs.recurrent import KEY, clipped_objective, normal


class Critic(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(2):
            x = nn.relu(nn.LayerNorm()(nn.Dropout(0.01, deterministic=False)(nn.Dense(256)(x))))
        return nn.Dense(1)(x)[..., 0]


def sac_critics() -> Any:
    splits: Any = {"params": True, "dropout": True}
    critics = nn.vmap(Critic, variable_axes={"params": 0}, split_rngs=splits, in_axes=None, axis_size=2)()

    def loss(params: Any, x: jax.Array, target: jax.Array, key: jax.Array) -> jax.Array:
        values: Any = critics.apply(params, x, rngs={"dropout": key})
        return ((values - target) ** 2).mean()

    x = normal(256, 23)
    return loss, critics.init({"params": KEY(), "dropout": KEY()}, x), (x, normal(256), KEY())


class Policy(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> Any:
        logits, value = (nn.Dense(size)(nn.tanh(nn.Dense(64)(nn.tanh(nn.Dense(64)(x))))) for size in (4, 1))
        return logits, value[..., 0]


def ppo_policy() -> Any:
    policy: Any = Policy()
    x = normal(512, 16)

    def loss(params: Any, x: jax.Array, actions: jax.Array, advantages: jax.Array) -> jax.Array:
        logits, value = policy.apply(params, x)
        return clipped_objective(logits, value, actions, advantages)

    return loss, policy.init(KEY(), x), (x, jax.random.randint(KEY(), (512,), 0, 4), normal(512))


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(2):
            x = nn.relu(nn.BatchNorm(use_running_average=False)(nn.Dense(1024)(x)))
        return nn.Dense(10)(x)


def batch_norm_mlp() -> Any:
    model, x = Classifier(), normal(256, 784)
    variables = model.init(KEY(), x)

    def loss(params: Any, statistics: Any, x: jax.Array, labels: jax.Array) -> Any:
        logits, updated = model.apply({"params": params, "batch_stats": statistics}, x, mutable=["batch_stats"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), updated

    return loss, variables["params"], (variables["batch_stats"], x, jax.random.randint(KEY(), (256,), 0, 10))


def neural_ode() -> Any:
    field, start = nn.Sequential([nn.Dense(64), nn.tanh, nn.Dense(64), nn.tanh, nn.Dense(8)]), normal(1, 8)

    def loss(params: Any, start: jax.Array, path: jax.Array) -> jax.Array:
        def midpoint(x: jax.Array, _: None) -> Any:
            def slope(x: jax.Array) -> Any:
                return field.apply(params, x)

            x += 0.02 * slope(x + 0.01 * slope(x))
            return x, x

        return jnp.mean((jax.lax.scan(midpoint, start, length=len(path))[1] - path) ** 2)

    return loss, field.init(KEY(), start), (start, normal(100, 1, 8))


PROGRAMS = {one.__name__: one for one in (sac_critics, ppo_policy, batch_norm_mlp, neural_ode)}
