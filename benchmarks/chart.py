"""Whole programs' ratios as a picture."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

COLOURS = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999999", "#f0e442"


def draw_chart(ratios: Mapping[str, Mapping[str, float]], path: Path) -> None:
    """One bar for each case, and one colour for each group."""
    names = [name.split("/")[0].replace("_", " ") for group in ratios.values() for name in group]
    figure = Figure(figsize=(7.5, 1.5 + 0.24 * len(names)), layout="constrained")
    panel, first = figure.subplots(), 0
    for (group, own), colour in zip(ratios.items(), COLOURS):
        bars = panel.barh(range(first, first := first + len(own)), list(own.values()), color=colour, label=group)
        panel.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    panel.axvline(1, color="black", linewidth=1)
    panel.set_yticks(range(len(names)), names, fontsize=9)
    panel.set(
        title="Unedited programs, with jax_xsmm",
        ylim=(len(names) - 0.5, -0.5),
        xlabel="The fastest peer's time over ours (right is faster)",
    )
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(frameon=False)
    figure.savefig(path, dpi=110)
