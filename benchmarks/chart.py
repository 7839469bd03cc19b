"""Whole programs' speed, against each peer, as a picture."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.race import JAX, OURS, TORCH, Row

PEERS = {JAX: ("over JAX", "#56b4e9", -0.2), TORCH: ("over PyTorch", "#e69f00", 0.2)}
KINDS = {
    "transformer": "Transformers",
    "mlp": "MLPs",
    "cnn": "CNNs",
    "fine-tuning": "Fine-tuning CNNs",
    "recurrent": "LSTMs and GRUs",
    "other cells": "Other recurrent cells",
    "linear recurrent": "LRU, minGRU, Mamba",
}


def draw_chart(rows: Sequence[Row], path: Path) -> None:
    """A bar for each kind's geometric mean, and a dot for each program. Nothing, unless all the kinds have run."""
    kinds = [[row.costs for row in rows if row.work == f"{kind}, float32"] for kind in KINDS]
    if not all(kinds):
        return
    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    panel = figure.subplots()
    for peer, (label, colour, shift) in PEERS.items():
        for place, programs in enumerate(kinds):
            if gains := [costs[peer] / costs[OURS] for costs in programs if peer in costs]:
                mean, height = statistics.geometric_mean(gains), place + shift
                panel.barh(height, mean - 1, 0.38, left=1, color=colour, label=None if place else label)
                panel.scatter(gains, [height] * len(gains), s=7, color="#444444", zorder=2)
                panel.text(1.01, height, f"{mean:.2f}×", va="center", fontsize=8, transform=panel.get_yaxis_transform())
    panel.axvline(1, color="black", linewidth=1)
    panel.set_xscale("log", base=2)
    panel.xaxis.set_major_formatter("{x:g}×")
    panel.set_yticks(range(len(KINDS)), list(KINDS.values()))
    panel.set(ylim=(len(KINDS) - 0.5, -0.5), xlabel="Speed of a training step (bars: geometric means; dots: programs)")
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(frameon=False, loc="upper right")
    figure.savefig(path, dpi=110)
