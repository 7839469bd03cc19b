"""The ratios as a picture: one row per shape, one panel per mode."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.race import Result

COLOURS = {"float32": "#0072b2", "bfloat16": "#e69f00", "int8": "#009e73"}
OFFSETS = {"float32": -0.2, "bfloat16": 0.2, "int8": 0.0}
TITLES = {"step": "Forward pass and all gradients", "forward": "Forward pass only"}


def draw_chart(results: Sequence[Result], title: str, path: Path) -> None:
    ratios = {result.case: result.ratio for result in results if result.ratio}
    if not ratios:
        path.unlink(missing_ok=True)  # An earlier run's chart would pass for this one's.
        return
    rows = list(dict.fromkeys((case.work, case.shape) for case in ratios))
    modes = [mode for mode in TITLES if any(case.mode == mode for case in ratios)]
    # A logarithmic axis gives twice as fast and half as fast the same length.
    low, high = math.log2(min(1, *ratios.values())) - 0.5, math.log2(max(2, *ratios.values())) + 0.5
    ticks = range(math.ceil(low), math.floor(high) + 1)

    figure = Figure(figsize=(4 + 4 * len(modes), 1.8 + 0.3 * len(rows)), layout="constrained")
    panels = figure.subplots(1, len(modes), sharey=True, squeeze=False)[0]
    legend = {}
    for mode, panel in zip(modes, panels, strict=True):
        for case, ratio in ratios.items():
            if case.mode == mode:
                position = rows.index((case.work, case.shape)) + OFFSETS[case.dtype]
                legend[case.dtype] = panel.barh(position, math.log2(ratio), 0.38, color=COLOURS[case.dtype])
                panel.bar_label(legend[case.dtype], [f"{ratio:.2f}"], padding=2, fontsize=7)
        for index in range(1, len(rows)):
            if rows[index][0] != rows[index - 1][0]:
                panel.axhline(index - 0.5, color="0.85", linewidth=0.8)
        panel.axvline(0, color="black", linewidth=1)
        panel.set_xticks(ticks, [f"{2.0**tick:g}x" for tick in ticks])
        panel.set(title=TITLES[mode], xlim=(low, high), xlabel="Fastest peer's time over ours (right is faster)")
        panel.spines[["top", "right"]].set_visible(False)

    labels = [f"{work.replace('_', ' ')}  {'x'.join(map(str, shape))}" for work, shape in rows]
    panels[0].set_yticks(range(len(rows)), labels, fontsize=8)
    panels[0].set_ylim(len(rows) - 0.5, -0.5)
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=len(legend), frameon=False)
    figure.suptitle(title)
    figure.savefig(path, dpi=130)
