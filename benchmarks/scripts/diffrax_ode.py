"""Diffrax: a neural ODE classifies scikit-learn's digits."""

import sys
from typing import Any

import diffrax
import equinox as eqx
import jax
import optax
from sklearn.datasets import load_digits


def vector_field(t: Any, y: jax.Array, mlp: Any) -> jax.Array:
    return jax.vmap(mlp)(y)


def loss_fn(mlp: Any, images: jax.Array, labels: jax.Array) -> jax.Array:
    term = diffrax.ODETerm(vector_field)
    (y,) = diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, 0.25, images, mlp, max_steps=8).ys
    return optax.softmax_cross_entropy_with_integer_labels(y[:, :10], labels).mean()


@eqx.filter_jit
def make_step(mlp: Any, state: Any, images: jax.Array, labels: jax.Array) -> Any:
    loss, grads = eqx.filter_value_and_grad(loss_fn)(mlp, images, labels)
    updates, state = optimizer.update(grads, state)
    return eqx.apply_updates(mlp, updates), state, loss


images, labels = load_digits(return_X_y=True)
images, labels = images[:256].astype("float32") / 16, labels[:256]
mlp, optimizer = eqx.nn.MLP(64, 64, 256, 2, jax.nn.tanh, key=jax.random.key(0)), optax.sgd(0.1)
state = optimizer.init(eqx.filter(mlp, eqx.is_array))
print("training")
for _ in range(int(sys.argv[1])):
    mlp, state, loss = make_step(mlp, state, images, labels)
    print("loss", loss)
print("evaluation", eqx.filter_jit(loss_fn)(mlp, images, labels))
