"""Train one Flax model on jax_xsmm's layers and, with --compare, on Flax's own as well."""

import argparse
from collections.abc import Callable
from types import ModuleType

import digits
import plotting
import training

STOCK, OURS = "stock Flax", "jax_xsmm"

# (args, layers, name, training digits, held-out digits) -> (run, held-out accuracy)
Trainer = Callable[[argparse.Namespace, ModuleType, str, digits.Digits, digits.Digits], tuple[training.Run, float]]


def main(parser: argparse.ArgumentParser, train: Trainer, *, stock: ModuleType, ours: ModuleType) -> None:
    args = plotting.parse_arguments(parser, "also train on stock Flax, from the same seed", "loss")
    contenders = {STOCK: stock, OURS: ours} if args.compare else {OURS: ours}
    data = digits.load()
    runs, scores = {}, {}
    for name, layers in contenders.items():
        runs[name], scores[name] = train(args, layers, name, *data)

    if args.plot:
        curves = {name: (run.seconds, run.losses) for name, run in runs.items()}
        plotting.plot(curves, args.plot, ylabel="training loss", yscale="log")
    for name, run in runs.items():
        speed = f"{run.seconds_per_step * 1000:.2f} ms per step, {args.batch_size / run.seconds_per_step:,.0f} digits/s"
        if args.compare and name == OURS:
            speed += f", {runs[STOCK].seconds_per_step / run.seconds_per_step:.2f} times the speed of {STOCK}"
        print(f"{name}: held-out accuracy {scores[name]:.1%}, {speed}")
