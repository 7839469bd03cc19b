"""Flax linen: a small ResNet with batch norm, on scikit-learn's digits."""

import sys
from typing import Any

import flax.linen as nn
import jax
import optax
from flax.training import train_state
from sklearn.datasets import load_digits


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Conv(64, (3, 3))(x)
        for _ in range(2):
            y = nn.relu(nn.BatchNorm(use_running_average=False)(nn.Conv(64, (3, 3), use_bias=False)(x)))
            x = nn.relu(x + nn.BatchNorm(use_running_average=False)(nn.Conv(64, (3, 3), use_bias=False)(y)))
        return nn.Dense(10)(nn.max_pool(x, (2, 2), (2, 2)).mean((1, 2)))


class State(train_state.TrainState):
    batch_stats: Any


@jax.jit
def train_step(state: State, images: jax.Array, labels: jax.Array) -> tuple[State, jax.Array]:
    def loss_fn(params: Any) -> Any:
        variables = {"params": params, "batch_stats": state.batch_stats}
        logits, updates = state.apply_fn(variables, images, mutable=["batch_stats"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), updates

    (loss, updates), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads, batch_stats=updates["batch_stats"]), loss


images, labels = load_digits(return_X_y=True)
images, labels = images[:128].reshape(-1, 8, 8, 1).astype("float32") / 16, labels[:128]
model = ResNet()
state = State.create(apply_fn=model.apply, tx=optax.sgd(0.01, 0.9), **model.init(jax.random.key(0), images))
print("training")
for _ in range(int(sys.argv[1])):
    state, loss = train_step(state, images, labels)
    print("loss", loss)
