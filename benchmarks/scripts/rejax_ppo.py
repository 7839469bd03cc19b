"""Rejax: PPO balances a pole. The library's losses are closures inside its methods, and it does not return them."""

import sys

import jax
from rejax import PPO

algorithm = PPO.create(
    env="CartPole-v1",
    agent_kwargs={"hidden_layer_sizes": (256, 256), "activation": "tanh"},
    num_envs=32,
    num_steps=64,
    num_epochs=2,
    num_minibatches=4,
)
state, iterate = algorithm.init_state(jax.random.PRNGKey(0)), jax.jit(algorithm.train_iteration)
probe = jax.random.normal(jax.random.PRNGKey(1), (16, 4)) / 20
print("training")
for _ in range(int(sys.argv[1])):
    state = iterate(state)
    print("loss", ((algorithm.critic.apply(state.critic_ts.params, probe) - 20) ** 2).mean())
