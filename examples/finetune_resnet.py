"""Fine-tune a trained ResNet-18 on your own images, or on the digits. Its batch norms keep their statistics.

The model is plain JAX. It meets jax_xsmm in one line round the loss, and one round the forward pass.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import digits
import jax_xsmm as jx
import pictures
import plotting
import resnet18
import training
from pictures import Pictures
from resnet18 import Weights


def divided(weights: Weights, stages: int, classes: int) -> tuple[Weights, Weights]:
    """Those that learn, which are a new classifier and the last stages, and those that stay as they are."""
    learning = tuple(f"layer{resnet18.STAGES - stage}." for stage in range(stages))
    trained = {name: one.copy() for name, one in weights.items() if name.startswith(learning) and "running" not in name}
    trained["fc.weight"], trained["fc.bias"] = jax.numpy.zeros((resnet18.FEATURES, classes)), jax.numpy.zeros(classes)
    return trained, {name: one for name, one in weights.items() if name not in trained}


def fine_tune(
    args: argparse.Namespace, name: str, wrap: Callable[[Any], Any], weights: Weights, own: Pictures, held_out: Pictures
) -> tuple[training.Run, float]:
    trained, frozen = divided(weights, args.stages, own.labels.max() + 1)

    def loss(trained: Weights, state: None, images: jax.Array, labels: jax.Array) -> tuple[jax.Array, None]:
        return training.cross_entropy(resnet18.logits(frozen | trained, images), labels), state

    batches = pictures.batches(own, args.batch_size, args.seed)
    run = training.fit(wrap(loss), trained, None, batches, training.adamw(args), args.steps, name=name)
    classify = jax.jit(wrap(functools.partial(resnet18.logits, frozen | run.params)))
    parts = np.split(held_out.images, range(args.batch_size, len(held_out.images), args.batch_size))
    return run, digits.accuracy(jax.numpy.concatenate([classify(part) for part in parts]), held_out.labels)


def main() -> None:
    parser = training.make_parser(__doc__, steps=100, batch_size=32, learning_rate=0.002)
    parser.add_argument(
        "--images", type=Path, metavar="FOLDER", help="with a subfolder for each class (default: the digits)"
    )
    parser.add_argument(
        "--weights",
        type=Path,
        metavar="FOLDER",
        help=f"that holds {resnet18.FILE} (default: fetch {resnet18.REPOSITORY})",
    )
    parser.add_argument(
        "--side", type=training.positive_int, help="of the images (default: 224, and 64 for the digits)"
    )
    parser.add_argument(
        "--stages", type=int, choices=range(resnet18.STAGES + 1), default=2, help="the last that learn (default: 2)"
    )
    args = plotting.parse_arguments(parser, "also fine-tune without jax_xsmm, from the same seed", "loss")
    try:
        data = (
            pictures.from_folder(args.images, args.side or 224)
            if args.images
            else pictures.from_digits(args.side or 64)
        )
        weights = resnet18.load(args.weights)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"{len(data[0].labels):,} images to learn from, and {len(data[1].labels):,} held out")

    wrappers: dict[str, Any] = {"stock JAX": lambda function: function} if args.compare else {}
    results = {
        name: fine_tune(args, name, wrap, weights, *data)
        for name, wrap in (wrappers | {"jax_xsmm": jx.accelerate}).items()
    }
    if args.plot:
        curves = {name: (run.seconds, run.losses) for name, (run, _) in results.items()}
        plotting.plot(curves, args.plot, ylabel="training loss", yscale="log")
    for name, (run, accuracy) in results.items():
        print(f"{name}: held-out accuracy {accuracy:.1%}, {run.seconds_per_step * 1000:.0f} ms per step")


if __name__ == "__main__":
    main()
