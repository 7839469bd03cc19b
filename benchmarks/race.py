"""The harness: contenders' processes, the check of their answers, and their timing in turns."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import Case
from benchmarks.ceiling import Ceiling
from benchmarks.inputs import Arrays
from benchmarks.program import Program
from benchmarks.worker import ContenderError, Worker

OURS, JAX, TORCH, ONNX = "ours", "jax", "torch", "onnx"


@dataclass(frozen=True)
class Row:
    """Our cost and our peers', by their names. A property's baseline stands as "jax"."""

    work: str
    costs: Mapping[str, float]
    unit: str = "ms"
    layer: Case | None = None  # If it has a ceiling.

    @property
    def ratio(self) -> float:
        best = min(cost for name, cost in self.costs.items() if name != OURS)
        return best / self.costs[OURS] if self.costs[OURS] else math.inf


class Bench(contextlib.ExitStack):
    """One run. It keeps a process for each contender until it ends."""

    def __init__(self, rounds: int, torch_python: str, profiles: bool, folder: Path) -> None:
        super().__init__()
        self.rounds, self._torch_python, self.profiles, self.folder = rounds, torch_python, profiles, folder
        self._workers: dict[tuple[str, str], Worker] = {}
        self.versions: dict[str, str] = {}

    def worker(self, name: str, contender: str) -> Worker:
        """A contender that does not start, as PyTorch where it is missing, is an error."""
        if (name, contender) not in self._workers:
            worker = self.enter_context(
                Worker(contender, self._torch_python if name in (TORCH, ONNX) else sys.executable)
            )
            self.versions |= worker.ask("describe")
            self._workers[name, contender] = worker
        return self._workers[name, contender]

    @functools.cached_property
    def ceiling(self) -> Ceiling:
        self.worker(OURS, "ours")
        return Ceiling(self.versions["backend"], self.folder)

    def milliseconds(self, timers: Mapping[str, Callable[[], float]]) -> dict[str, float]:
        """The best of each one's rounds, taken in turns."""
        turns = [{name: timer() for name, timer in timers.items()} for _ in range(self.rounds)]
        return {name: 1e3 * min(turn[name] for turn in turns) for name in timers}

    def race(self, workers: Mapping[str, Worker], *request: Any) -> dict[str, float]:
        """The times of the programs that the workers have prepared."""
        asked = request or ("median_seconds",)
        return self.milliseconds({name: functools.partial(worker.ask, *asked) for name, worker in workers.items()})

    def compare(self, what: str, program: Program, baseline: Program) -> Row:
        """Two programs of this process."""
        program.run()
        baseline.run()
        return Row(what, self.milliseconds({OURS: program.median_seconds, JAX: baseline.median_seconds}))


Job = Callable[[Bench], Iterable[Row]]


def answer(worker: Worker, *arguments: Any) -> Arrays:
    worker.ask("prepare", *arguments)
    return worker.ask("answer")


def check(contender: str, actual: Arrays, expected: Arrays, tolerance: float) -> None:
    """The tolerance is for the norm-wise relative error of each array."""
    for name, wanted in expected.items():
        if name not in actual or actual[name].shape != wanted.shape:
            raise ContenderError(f"{contender} answered wrongly: {name} is missing or its shape is not {wanted.shape}")
        error = _norm(actual[name] - wanted) / max(_norm(wanted), 1e-30)
        if not error <= tolerance:  # NaN fails too.
            raise ContenderError(f"{contender} answered wrongly: {name} is off by {error:.1e}, not {tolerance:g}")


def _norm(array: np.ndarray) -> float:
    """Without BLAS, whose threads would still be spinning when the timing starts."""
    return math.sqrt(np.square(array, dtype=np.float64).sum())
