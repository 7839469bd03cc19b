"""Whole scripts under the command: against themselves alone, and with `accelerate` placed by hand."""

import functools
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.edits import EDITS, FOLDER, write_edited
from benchmarks.race import JAX, OURS, Bench, Job, Row, check
from benchmarks.worker import ContenderError

STEPS = 25


class Run(NamedTuple):
    losses: np.ndarray
    first_step: float  # In seconds, with tracing and compiling.
    later_step: float


def jobs(sweep: int | None) -> dict[str, Job]:
    return {f"script/{name}": functools.partial(_race, name) for name in EDITS}


def _run(*arguments: str | Path) -> Run:
    command = [sys.executable, "-u", *map(str, arguments), str(STEPS)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        lines = [(time.perf_counter(), line.split()) for line in process.stdout or ()]
    if process.returncode:
        raise ContenderError(f"{' '.join(command)} ended with status {process.returncode}")
    times = [when for when, words in lines if words[:1] in (["training"], ["loss"])]
    first, *later = (end - start for start, end in itertools.pairwise(times))
    return Run(
        np.array([float(words[1]) for _, words in lines if words[:1] == ["loss"]]), first, statistics.median(later)
    )


def _race(name: str, bench: Bench) -> Iterator[Row]:
    script = FOLDER / f"{name}.py"
    with tempfile.TemporaryDirectory() as folder:
        edited = write_edited(name, Path(folder))
        turns = [(_run("-m", "jax_xsmm", script), _run(script), _run(edited)) for _ in range(bench.rounds)]
    ours, stock, by_hand = zip(*turns)
    for runs in ours, by_hand:
        check(OURS, {"losses": runs[0].losses[:5]}, {"losses": stock[0].losses[:5]}, 1e-3)

    def row(work: str, field: str, peer: tuple[Run, ...]) -> Row:
        return Row(
            work, {who: 1e3 * min(getattr(run, field) for run in runs) for who, runs in ((OURS, ours), (JAX, peer))}
        )

    yield row("scripts under the command", "later_step", stock)
    yield row("scripts, against accelerate by hand", "later_step", by_hand)
    yield row("scripts' first steps", "first_step", stock)
