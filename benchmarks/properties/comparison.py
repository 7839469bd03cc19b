"""Two measurements of one quantity, and the bound that a claim puts on their ratio."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.program import Program

Round = Callable[[], float]  # Times one round, in seconds.


@dataclass(frozen=True)
class Comparison:
    what: str
    value: float
    baseline: float
    at_most: float | None  # The claim's bound on `value / baseline`; None only reports it.
    unit: str = "ms"

    @property
    def ratio(self) -> float:
        return self.value / self.baseline if self.baseline else float("inf")


def best_milliseconds(rounds: int, *contenders: Round) -> list[float]:
    """The best of each one's rounds, taken in turns."""
    turns = [[contender() for contender in contenders] for _ in range(rounds)]
    return [1e3 * min(times) for times in zip(*turns, strict=True)]


def compare_times(what: str, program: Program, baseline: Program, at_most: float | None, rounds: int) -> Comparison:
    program.run()
    baseline.run()
    time, baseline_time = best_milliseconds(rounds, program.median_seconds, baseline.median_seconds)
    return Comparison(what, time, baseline_time, at_most)
