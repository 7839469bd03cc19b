"""The flags and the training loop that all examples share."""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from tqdm import trange

import jax_xsmm as jx

jx.keep_memory()  # Before any array is made. Both sides of a comparison get it.

PyTree = Any
Batch = tuple[Any, Any]  # inputs and labels
# (params, state, inputs, labels) -> (loss, next state). The state is whatever a step hands to the next one without
# a gradient: running statistics, or a recurrent layer's carry.
LossFunction = Callable[[PyTree, PyTree, jax.Array, jax.Array], tuple[jax.Array, PyTree]]


@dataclass(frozen=True)
class Run:
    """A trained model, and each step's loss and time of completion, not counting compilation."""

    params: PyTree
    state: PyTree
    losses: list[float]
    seconds: list[float]

    @property
    def seconds_per_step(self) -> float:
        return self.seconds[-1] / len(self.seconds)


def fit(
    loss_function: LossFunction,
    params: PyTree,
    state: PyTree,
    batches: Iterator[Batch],
    optimizer: optax.GradientTransformation,
    steps: int,
    *,
    name: str = "training",
    quiet: bool = False,
) -> Run:
    """Train for `steps` steps behind a progress bar. The buffers of `params` and `state` are reused."""

    def step(params: PyTree, state: PyTree, optimizer_state: PyTree, batch: Batch) -> tuple[PyTree, ...]:
        (loss, state), gradients = jax.value_and_grad(loss_function, has_aux=True)(params, state, *batch)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
        return optax.apply_updates(params, updates), state, optimizer_state, loss

    optimizer_state = optimizer.init(params)
    first_batch = next(batches)
    batches = itertools.chain([first_batch], batches)
    # Compiling ahead of time keeps compilation out of the timings.
    compiled_step = jax.jit(step, donate_argnums=(0, 1, 2)).lower(params, state, optimizer_state, first_batch).compile()

    losses, seconds = [], []
    progress = trange(steps, desc=name, unit="step", disable=quiet)
    start = time.perf_counter()
    for _ in progress:
        params, state, optimizer_state, loss = compiled_step(params, state, optimizer_state, next(batches))
        losses.append(float(loss))
        seconds.append(time.perf_counter() - start)
        progress.set_postfix_str(f"loss {losses[-1]:.3f}", refresh=False)

    if not quiet:
        print(f"{name}: loss {losses[0]:.3f} -> {np.mean(losses[-max(steps // 20, 1) :]):.3f}")
    return Run(params, state, losses, seconds)


def learning_rate_schedule(args: argparse.Namespace) -> optax.Schedule:
    """A short warm-up, then a cosine decay to zero."""
    return optax.warmup_cosine_decay_schedule(0.0, args.learning_rate, args.steps // 20, args.steps)


def adamw(args: argparse.Namespace, weight_decay: float = 0.01) -> optax.GradientTransformation:
    return optax.adamw(learning_rate_schedule(args), b2=0.99, weight_decay=weight_decay)


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def make_parser(
    description: str | None, *, steps: int, batch_size: int, learning_rate: float, hidden: int | None = None
) -> argparse.ArgumentParser:
    """A parser with the flags of every example, and these defaults."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag, parse, default, meaning in [
        ("--steps", positive_int, steps, "optimiser steps"),
        ("--batch-size", positive_int, batch_size, "examples per step"),
        ("--hidden", positive_int, hidden, "units in a hidden layer"),
        ("--learning-rate", positive_float, learning_rate, "peak learning rate"),
        ("--seed", seed, 0, "seed of the initial weights and all other randomness"),
    ]:
        if default is not None:
            parser.add_argument(flag, type=parse, default=default, help=f"{meaning} (default: {default})")
    return parser


def add_dtype_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16"],
        default="float32",
        help="compute type; the weights stay float32 (default: float32)",
    )


def positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def positive_float(text: str) -> float:
    if not 0 < float(text) < np.inf:
        raise argparse.ArgumentTypeError(f"must be positive and finite, got {text}")
    return float(text)


def seed(text: str) -> int:
    if not 0 <= int(text) < 2**32:
        raise argparse.ArgumentTypeError(f"must be from 0 to {2**32 - 1}, got {text}")
    return int(text)


def output_path(text: str) -> Path:
    """Checked while parsing, so that a typing error does not cost a whole training run."""
    path = Path(text)
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no directory {path.parent}")
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{path} is a directory; name a file")
    return path
