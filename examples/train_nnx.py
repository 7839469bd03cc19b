"""Classify MNIST digits with an ensemble of Flax NNX perceptrons, trained together under vmap.

The model takes its layers from a module: flax.nnx, or its drop-in jax_xsmm.nnx. With the drop-in, each layer is one
native call for the whole ensemble, and every member keeps its own batch statistics.
"""

import argparse
from types import ModuleType

import jax
from flax import nnx

import comparison
import digits
import jax_xsmm.nnx
import training
from training import PyTree


def make_perceptron(layers: ModuleType, hidden: int, key: jax.Array) -> nnx.Module:
    rngs = nnx.Rngs(key)
    return nnx.Sequential(
        layers.Linear(digits.PIXELS, hidden, use_bias=False, rngs=rngs),
        layers.BatchNorm(hidden, momentum=0.9, rngs=rngs),
        nnx.relu,
        layers.Linear(hidden, hidden, use_bias=False, rngs=rngs),
        layers.BatchNorm(hidden, momentum=0.9, rngs=rngs),
        nnx.relu,
        layers.Linear(hidden, digits.CLASSES, rngs=rngs),
    )


@nnx.vmap(in_axes=(0, None))
def predict_each(member: nnx.Sequential, images: jax.Array) -> jax.Array:
    return member(images)


def train(
    args: argparse.Namespace, layers: ModuleType, name: str, training_digits: digits.Digits, held_out: digits.Digits
) -> tuple[training.Run, float]:
    keys = jax.random.split(jax.random.key(args.seed), args.members)
    ensemble = nnx.vmap(lambda key: make_perceptron(layers, args.hidden, key))(keys)
    graph, params, state = nnx.graphdef(ensemble), nnx.state(ensemble, nnx.Param), nnx.state(ensemble, nnx.BatchStat)

    def loss(params: PyTree, state: PyTree, images: jax.Array, labels: jax.Array) -> tuple[jax.Array, PyTree]:
        # Batch norm updates its statistics in place, which NNX allows only on Variables made inside this trace.
        ensemble = nnx.merge(graph, params, state, copy=True)
        losses = jax.vmap(training.cross_entropy, in_axes=(0, None))(predict_each(ensemble, images), labels)
        return losses.mean(), nnx.state(ensemble, nnx.BatchStat)

    batches = digits.batches(training_digits, args.batch_size, args.seed)
    run = training.fit(loss, params, state, batches, training.adamw(args), args.steps, name=name)

    ensemble = nnx.merge(graph, run.params, run.state)
    ensemble.eval()
    votes = jax.nn.softmax(nnx.jit(predict_each)(ensemble, jax.device_put(held_out.images))).mean(axis=0)
    return run, digits.accuracy(votes, held_out.labels)


if __name__ == "__main__":
    parser = training.make_parser(__doc__, steps=500, batch_size=256, hidden=128, learning_rate=0.01)
    parser.add_argument("--members", type=training.positive_int, default=8, help="size of the ensemble (default: 8)")
    comparison.main(parser, train, stock=nnx, ours=jax_xsmm.nnx)
