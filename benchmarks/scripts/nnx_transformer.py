"""Flax nnx: a transformer with dropout learns the Python language reference, byte by byte."""

import sys
from pydoc_data.topics import topics

import jax
import numpy as np
import optax
from flax import nnx


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norm1, self.norm2 = nnx.LayerNorm(128, rngs=rngs), nnx.LayerNorm(128, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, 128, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(128, 512, rngs=rngs), nnx.Linear(512, 128, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.norm1(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.dropout(self.down(nnx.gelu(self.up(self.norm2(x)))))


def loss_fn(model: nnx.Module, text: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(text[:, :-1]), text[:, 1:]).mean()


@nnx.jit
def train_step(model: nnx.Module, optimizer: nnx.Optimizer, metrics: nnx.Metric, text: np.ndarray) -> None:
    loss, grads = nnx.value_and_grad(loss_fn)(model, text)
    metrics.update(values=loss)
    optimizer.update(model, grads)


rngs = nnx.Rngs(0)
model = nnx.Sequential(nnx.Embed(256, 128, rngs=rngs), Block(rngs), Block(rngs), nnx.Linear(128, 256, rngs=rngs))
optimizer, metrics = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param), nnx.metrics.Average()
text = np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int32)
print("training")
for step in range(int(sys.argv[1])):
    train_step(model, optimizer, metrics, text[step * 1032 :][:1032].reshape(8, 129))
    print("loss", metrics.compute())
