"""Train one Flax model on jax_xsmm's layers and, with --compare, on Flax's own as well."""

import argparse
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import digits
import training

STOCK, OURS = "stock Flax", "jax_xsmm"

# (args, layers, name, training digits, held-out digits) -> (run, held-out accuracy)
Trainer = Callable[[argparse.Namespace, ModuleType, str, digits.Digits, digits.Digits], tuple[training.Run, float]]


def main(parser: argparse.ArgumentParser, train: Trainer, *, stock: ModuleType, ours: ModuleType) -> None:
    parser.add_argument("--compare", action="store_true", help="also train on stock Flax, from the same seed")
    parser.add_argument(
        "--plot",
        type=training.output_path,
        metavar="PATH",
        help="save a plot of loss against seconds, as .png, .svg or .pdf (default with --compare: loss.png)",
    )
    args = parser.parse_args()
    if args.plot and args.plot.suffix.lower() not in {".png", ".svg", ".pdf"}:
        parser.error(f"--plot must end in .png, .svg or .pdf, got {args.plot}")

    contenders = {STOCK: stock, OURS: ours} if args.compare else {OURS: ours}
    data = digits.load()
    runs, scores = {}, {}
    for name, layers in contenders.items():
        runs[name], scores[name] = train(args, layers, name, *data)

    if args.plot or args.compare:
        plot_losses(runs, args.plot or Path("loss.png"))
    for name, run in runs.items():
        speed = f"{run.seconds_per_step * 1000:.2f} ms per step, {args.batch_size / run.seconds_per_step:,.0f} digits/s"
        if args.compare and name == OURS:
            speed += f", {runs[STOCK].seconds_per_step / run.seconds_per_step:.2f} times the speed of {STOCK}"
        print(f"{name}: held-out accuracy {scores[name]:.1%}, {speed}")


def plot_losses(runs: dict[str, training.Run], path: Path) -> None:
    from matplotlib.figure import Figure  # Only plotting needs Matplotlib.

    figure = Figure(figsize=(7, 3.5), dpi=150, layout="constrained")
    axes = figure.subplots()
    for name, run in runs.items():
        # Single batches are noisy, so each point is the mean of a stretch of steps.
        stretch = max(len(run.losses) // 40, 1)
        ends = range(stretch, len(run.losses) + 1, stretch)
        axes.plot(
            [run.seconds[end - 1] for end in ends],
            [sum(run.losses[end - stretch : end]) / stretch for end in ends],
            color="tab:blue" if name == OURS else "tab:gray",
            label=f"{name}, {run.seconds_per_step * 1000:.1f} ms per step",
        )
    axes.set(xlabel="seconds of training, without compilation", ylabel="training loss", yscale="log", xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path)
    print(f"saved {path}")
