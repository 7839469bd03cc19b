"""Races two forms of the same JAX calls, each in a process of its own, and reports the ratios."""

import argparse
import contextlib
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from benchmarks import report
from benchmarks.chart import draw_chart
from benchmarks.race import relative_error
from benchmarks.results import save
from benchmarks.worker import ContenderError, Worker


class Duel(NamedTuple):
    """A contender prepares `(name, form)`. The ratio is the baseline's time over the challenger's."""

    name: str
    group: str
    challenger: str
    baseline: str
    tolerance: float
    twin: str | None = None  # A contender with the same program in another framework. The faster peer counts.


def _seconds(duel: Duel, workers: Sequence[Worker], rounds: int) -> list[float]:
    for worker, form in zip(workers, (duel.challenger, duel.baseline, duel.baseline)):
        worker.ask("prepare", duel.name, form)
    answer, *others = (worker.ask("answer") for worker in workers)
    error = max(relative_error(answer[name], expected[name]) for expected in others for name in expected)
    if not error <= duel.tolerance:
        raise ContenderError(f"answered wrongly: off by {error:.1e}, where {duel.tolerance:g} is allowed")
    turns = [[worker.ask("median_seconds") for worker in workers] for _ in range(rounds)]
    return [min(times) for times in zip(*turns)]


def run_duels(
    contender: str, duels: Iterable[Duel], targets: Mapping[str, float], options: argparse.Namespace, title: str = ""
) -> int:
    """With a title, it also draws a chart of the float32 groups."""
    chosen = [duel for duel in duels if options.only.search(f"{duel.name}/{duel.challenger}")]
    if options.list or not chosen:
        print("\n".join(f"{duel.name}/{duel.challenger}" for duel in chosen) or "no name matches; --list prints them")
        return int(not chosen)
    head = ["work", "case", "ours ms", "flax ms", "torch ms", "ratio"]
    rows: list[list[str]] = []
    ratios: dict[str, dict[str, float]] = {}
    with Worker(contender) as challenger, Worker(contender) as baseline:
        setup = report.setup_list(report.describe_machine() | challenger.ask("describe"))
        print(setup, report.table(head, []), sep="\n\n", flush=True)
        for duel in chosen:
            try:
                with contextlib.ExitStack() as stack:
                    twins = [stack.enter_context(Worker(duel.twin))] if duel.twin else []
                    ours, *peers = _seconds(duel, (challenger, baseline, *twins), options.rounds)
                ratios.setdefault(duel.group, {})[duel.name] = ratio = min(peers) / ours
                cells = [*map(report.milliseconds, [ours, *peers, None][:3]), f"{ratio:.2f}"]
            except ContenderError as error:
                cells = [str(error), "-", "-", "FAILED"]
            rows.append([duel.group, f"{duel.name}/{duel.challenger}", *cells])
            print(report.table_row(rows[-1]), flush=True)

    means = report.table(
        ["work", "cases", "mean ratio", "target", "lowest ratio"],
        (
            [
                group,
                str(len(own)),
                f"{statistics.geometric_mean(own.values()):.2f}",
                str(targets.get(group, "-")),
                f"{min(own.values()):.2f}",
            ]
            for group, own in ratios.items()
        ),
    )
    options.output.mkdir(parents=True, exist_ok=True)
    page = options.output / f"{contender}.md"
    page.write_text("\n\n".join([setup, means]) + "\n")
    table = save(options.output, (dict(zip(head, row)) for row in rows))
    if title:
        draw_chart({group: own for group, own in ratios.items() if "float32" in group}, title, page.with_suffix(".png"))
    print(f"\n{means}\n\nWrote {page} and {table}")
    return int(any(row[-1] == "FAILED" for row in rows))
