"""Equinox: a CNN for one image, mapped over a batch of scikit-learn's digits."""

import sys
from typing import Any

import equinox as eqx
import jax
import optax
from sklearn.datasets import load_digits

keys = jax.random.split(jax.random.key(0), 3)
model = eqx.nn.Sequential(
    [
        eqx.nn.Conv2d(1, 64, 3, padding=1, key=keys[0]),
        eqx.nn.Lambda(jax.nn.relu),
        eqx.nn.Conv2d(64, 128, 3, padding=1, key=keys[1]),
        eqx.nn.GroupNorm(8, 128),
        eqx.nn.Lambda(jax.nn.relu),
        eqx.nn.MaxPool2d(2, 2),
        eqx.nn.Lambda(jax.numpy.ravel),
        eqx.nn.Linear(2048, 10, key=keys[2]),
    ]
)


def loss_fn(model: Any, images: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(jax.vmap(model)(images), labels).mean()


@eqx.filter_jit
def make_step(model: Any, state: Any, images: jax.Array, labels: jax.Array) -> Any:
    loss, grads = eqx.filter_value_and_grad(loss_fn)(model, images, labels)
    updates, state = optimizer.update(grads, state)
    return eqx.apply_updates(model, updates), state, loss


images, labels = load_digits(return_X_y=True)
images, labels = images[:128].reshape(-1, 1, 8, 8).astype("float32") / 16, labels[:128]
optimizer = optax.sgd(0.002)
state = optimizer.init(eqx.filter(model, eqx.is_array))
print("training")
for _ in range(int(sys.argv[1])):
    model, state, loss = make_step(model, state, images, labels)
    print("loss", loss)
