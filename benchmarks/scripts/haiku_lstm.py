"""Haiku: an LSTM with dropout learns the Python language reference, byte by byte."""

import sys
from pydoc_data.topics import topics
from typing import Any

import haiku as hk
import numpy as np
import optax
from jax import Array, jit, random, value_and_grad


@hk.transform
def loss_fn(text: Array) -> Array:
    core = hk.LSTM(256)
    outputs, _ = hk.dynamic_unroll(core, hk.Embed(256, 64)(text[:-1]), core.initial_state(text.shape[1]))
    logits = hk.Linear(256)(hk.dropout(hk.next_rng_key(), 0.1, outputs))
    return optax.softmax_cross_entropy_with_integer_labels(logits, text[1:]).mean()


@jit
def update(params: Any, state: Any, key: Array, text: Array) -> Any:
    loss, grads = value_and_grad(loss_fn.apply)(params, key, text)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), state, loss


text = np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int32)
batches, optimizer = text[: 100 * 32 * 65].reshape(100, 32, 65).swapaxes(1, 2), optax.adam(1e-3)
params = loss_fn.init(random.key(0), batches[0])
state = optimizer.init(params)
print("training")
for step in range(int(sys.argv[1])):
    params, state, loss = update(params, state, random.key(step), batches[step])
    print("loss", loss)
