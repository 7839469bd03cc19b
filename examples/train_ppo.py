"""Train a recurrent agent with PPO. It is an ordinary Flax program, apart from one call of jx.accelerate.

An episode shows one of four cues, waits for 4 to 12 steps, and then asks which it was. Guessing returns 0.25, and
remembering returns 1. A step of training is one rollout of every environment, and the updates from it.
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import trange

import jax_xsmm as jx
import plotting
import training
from training import PyTree

CUES, SHORTEST_WAIT, LONGEST_WAIT = 4, 4, 12
ROLLOUT_STEPS, EPOCHS, MINIBATCHES = 64, 4, 4
DISCOUNT, TRACE_DECAY, CLIP, ENTROPY_BONUS = 0.95, 0.9, 0.2, 0.01


class Environments(NamedTuple):
    cue: jax.Array
    wait: jax.Array
    time: jax.Array

    @classmethod
    def new(cls, key: jax.Array, count: int) -> "Environments":
        cue_key, wait_key = jax.random.split(key)
        wait = jax.random.randint(wait_key, (count,), SHORTEST_WAIT, LONGEST_WAIT + 1)
        return cls(jax.random.randint(cue_key, (count,), 0, CUES), wait, jnp.zeros(count, int))

    def observe(self) -> tuple[jax.Array, jax.Array]:
        """The cue, a blank or the question; and whether an episode starts here."""
        shown = jnp.select([self.time == 0, self.time > self.wait], [self.cue, CUES], CUES + 1)
        return jax.nn.one_hot(shown, CUES + 2), self.time == 0

    def step(self, key: jax.Array, action: jax.Array) -> tuple["Environments", jax.Array, jax.Array]:
        done = self.time > self.wait
        fresh, going_on = Environments.new(key, len(action)), self._replace(time=self.time + 1)
        return (
            jax.tree.map(functools.partial(jnp.where, done), fresh, going_on),
            1.0 * done * (action == self.cue),
            done,
        )


class Memory(nn.Module):
    @functools.partial(nn.scan, variable_broadcast="params", split_rngs={"params": False})
    @nn.compact
    def __call__(self, state: jax.Array, inputs: tuple[jax.Array, jax.Array]) -> Any:
        x, starts = inputs
        return nn.GRUCell(state.shape[-1])(jnp.where(starts[:, None], 0, state), x)


class Agent(nn.Module):
    @nn.compact
    def __call__(self, state: jax.Array, observations: jax.Array, starts: jax.Array) -> Any:
        """Sequences are [time, environments]."""
        state, memories = Memory()(state, (nn.relu(nn.Dense(state.shape[-1])(observations)), starts))
        logits = nn.Dense(CUES, kernel_init=nn.initializers.orthogonal(0.01))(memories)
        return state, jax.nn.log_softmax(logits), nn.Dense(1)(memories)[..., 0]


class Rollout(NamedTuple):
    observations: jax.Array
    starts: jax.Array
    actions: jax.Array
    log_probabilities: jax.Array
    values: jax.Array
    rewards: jax.Array
    done: jax.Array


def chosen(log_probabilities: jax.Array, actions: jax.Array) -> jax.Array:
    return jnp.take_along_axis(log_probabilities, actions[..., None], -1)[..., 0]


def ppo_loss(params: PyTree, state: jax.Array, rollout: Rollout, advantages: jax.Array) -> jax.Array:
    outputs: Any = Agent().apply(params, state, rollout.observations, rollout.starts)
    _, log_probabilities, values = outputs
    ratio = jnp.exp(chosen(log_probabilities, rollout.actions) - rollout.log_probabilities)
    scaled = jax.nn.standardize(advantages, axis=(0, 1))
    gain = jnp.minimum(ratio * scaled, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * scaled).mean()
    entropy = -(jnp.exp(log_probabilities) * log_probabilities).sum(-1).mean()
    return 0.5 * ((values - rollout.values - advantages) ** 2).mean() - gain - ENTROPY_BONUS * entropy


def act(params: PyTree, carry: tuple[jax.Array, Environments], key: jax.Array) -> tuple[Any, Rollout]:
    (state, environments), (action_key, step_key) = carry, jax.random.split(key)
    observation, starts = environments.observe()
    outputs: Any = Agent().apply(params, state, observation[None], starts[None])
    state, (log_probabilities,), (value,) = outputs
    action = jax.random.categorical(action_key, log_probabilities)
    environments, reward, done = environments.step(step_key, action)
    return (state, environments), Rollout(
        observation, starts, action, chosen(log_probabilities, action), value, reward, done
    )


def estimate_advantages(rollout: Rollout, last_value: jax.Array) -> jax.Array:
    def back(carry: tuple[jax.Array, jax.Array], step: Rollout) -> Any:
        (advantage, next_value), discount = carry, DISCOUNT * ~step.done
        advantage = step.rewards + discount * (next_value + TRACE_DECAY * advantage) - step.values
        return (advantage, step.values), advantage

    return jax.lax.scan(back, (jnp.zeros_like(last_value), last_value), rollout, reverse=True)[1]


def train(args: argparse.Namespace, loss: Callable[..., jax.Array], name: str) -> tuple[list[float], list[float]]:
    """Each step's time of completion, not counting compilation, and the mean return of its episodes."""
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(args.learning_rate))

    def step(learner: PyTree, actor: PyTree, key: jax.Array) -> tuple[PyTree, PyTree, jax.Array]:
        (rollout_key, order_key), first_state, policy = (
            jax.random.split(key),
            actor[0],
            functools.partial(act, learner[0]),
        )
        actor, rollout = jax.lax.scan(policy, actor, jax.random.split(rollout_key, ROLLOUT_STEPS))
        advantages = estimate_advantages(rollout, policy(actor, key)[1].values)

        def update(learner: PyTree, rows: jax.Array) -> tuple[PyTree, None]:
            (params, moments), sequences = learner, jax.tree.map(lambda array: array[:, rows], (rollout, advantages))
            updates, moments = optimizer.update(jax.grad(loss)(params, first_state[rows], *sequences), moments)
            return (optax.apply_updates(params, updates), moments), None

        orders = jax.random.permutation(order_key, jnp.tile(jnp.arange(args.batch_size), (EPOCHS, 1)), 1, True)
        learner, _ = jax.lax.scan(update, learner, orders.reshape(EPOCHS * MINIBATCHES, -1))
        return learner, actor, rollout.rewards.sum() / rollout.done.sum()

    weights_key, start_key, *keys = jax.random.split(jax.random.key(args.seed), 2 + args.steps)
    actor = jnp.zeros((args.batch_size, args.hidden)), Environments.new(start_key, args.batch_size)
    params = jax.jit(Agent().init)(weights_key, actor[0], *(array[None] for array in actor[1].observe()))
    learner = params, optimizer.init(params)
    compiled_step = jax.jit(step).lower(learner, actor, keys[0]).compile()

    seconds, returns, start = [], [], time.perf_counter()
    for index in (progress := trange(args.steps, desc=name, unit="step")):
        learner, actor, mean_return = compiled_step(learner, actor, keys[index])
        returns.append(float(mean_return))
        seconds.append(time.perf_counter() - start)
        progress.set_postfix_str(f"return {returns[-1]:.2f}", refresh=False)
    return seconds, returns


def main() -> None:
    parser = training.make_parser(__doc__, steps=40, batch_size=32, hidden=128, learning_rate=0.002)
    args = plotting.parse_arguments(parser, "also train without jx.accelerate, from the same seed", "return")
    if args.batch_size % MINIBATCHES:
        parser.error(f"--batch-size counts environments, and must be a multiple of {MINIBATCHES}")

    losses = ({"as written": ppo_loss} if args.compare else {}) | {"jx.accelerate": jx.accelerate(ppo_loss)}
    curves = {name: train(args, loss, name) for name, loss in losses.items()}
    if args.plot:
        plotting.plot(curves, args.plot, ylabel="return of an episode", yscale="linear")
    for name, (seconds, returns) in curves.items():
        speed = f"{seconds[-1] / args.steps * 1000:.1f} ms per step"
        print(f"{name}: return {returns[0]:.3f} -> {np.mean(returns[-max(args.steps // 10, 1) :]):.3f}, {speed}")


if __name__ == "__main__":
    main()
