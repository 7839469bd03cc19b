"""The --compare and --plot flags, and the plot of training against time that they give."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path

import training


def parse_arguments(parser: argparse.ArgumentParser, comparison: str, quantity: str) -> argparse.Namespace:
    parser.add_argument("--compare", action="store_true", help=comparison)
    parser.add_argument(
        "--plot",
        type=training.output_path,
        metavar="PATH",
        help=f"save a plot of {quantity} against seconds, as .png, .svg or .pdf (with --compare: {quantity}.png)",
    )
    args = parser.parse_args()
    if args.plot and args.plot.suffix.lower() not in {".png", ".svg", ".pdf"}:
        parser.error(f"--plot must end in .png, .svg or .pdf, got {args.plot}")
    if args.compare and not args.plot:
        args.plot = Path(f"{quantity}.png")
    return args


def plot(curves: Mapping[str, tuple[Sequence[float], Sequence[float]]], path: Path, ylabel: str, yscale: str) -> None:
    """Each curve is its steps' times of completion and their values. The last is the one to look at."""
    from matplotlib.figure import Figure  # Only plotting needs Matplotlib.

    figure = Figure(figsize=(7, 3.5), dpi=150, layout="constrained")
    axes = figure.subplots()
    for name, (seconds, values) in curves.items():
        # Single batches are noisy, so each point is the mean of a stretch of steps.
        stretch = max(len(values) // 40, 1)
        ends = range(stretch, len(values) + 1, stretch)
        axes.plot(
            [seconds[end - 1] for end in ends],
            [sum(values[end - stretch : end]) / stretch for end in ends],
            color="tab:blue" if name == list(curves)[-1] else "tab:gray",
            label=f"{name}, {seconds[-1] / len(seconds) * 1000:.1f} ms per step",
        )
    axes.set(xlabel="seconds of training, without compilation", ylabel=ylabel, yscale=yscale, xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path)
    print(f"saved {path}")
