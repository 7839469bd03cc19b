"""Classify MNIST digits with a Flax linen LSTM that reads each image as a sequence of 28 rows.

The model takes its layers from a module: flax.linen, or its drop-in jax_xsmm.linen. Nothing else differs.
"""

import argparse
from types import ModuleType

import flax.linen as nn
import jax
import optax

import comparison
import digits
import jax_xsmm.linen
import training
from training import PyTree


class RowReader(nn.Module):
    layers: ModuleType
    hidden: int

    @nn.compact
    def __call__(self, images: jax.Array, *, train: bool = False) -> jax.Array:
        rows = images.reshape(-1, digits.SIDE, digits.SIDE)
        outputs = self.layers.RNN(nn.OptimizedLSTMCell(self.hidden))(rows)
        summary = self.layers.BatchNorm(use_running_average=not train, momentum=0.9)(outputs[:, -1])
        return self.layers.Dense(digits.CLASSES)(summary)


def train(
    args: argparse.Namespace, layers: ModuleType, name: str, training_digits: digits.Digits, held_out: digits.Digits
) -> tuple[training.Run, float]:
    model = RowReader(layers, args.hidden)
    state = jax.jit(model.init)(jax.random.key(args.seed), training_digits.images[:1])
    params = state.pop("params")

    def loss(params: PyTree, state: PyTree, images: jax.Array, labels: jax.Array) -> tuple[jax.Array, PyTree]:
        logits, state = model.apply({"params": params, **state}, images, train=True, mutable="batch_stats")
        return training.cross_entropy(logits, labels), state

    batches = digits.batches(training_digits, args.batch_size, args.seed)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), training.adamw(args))
    run = training.fit(loss, params, state, batches, optimizer, args.steps, name=name)
    logits = jax.jit(model.apply)({"params": run.params, **run.state}, held_out.images)
    return run, digits.accuracy(logits, held_out.labels)


if __name__ == "__main__":
    parser = training.make_parser(__doc__, steps=600, batch_size=64, hidden=128, learning_rate=0.005)
    comparison.main(parser, train, stock=nn, ours=jax_xsmm.linen)
