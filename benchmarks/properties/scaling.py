"""How time and memory follow the size of the work and the number of threads. Each side has a fresh process."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks.cases import Case
from benchmarks.contenders import ours
from benchmarks.inputs import make_inputs
from benchmarks.program import Memory
from benchmarks.properties.comparison import Comparison, best_milliseconds
from benchmarks.worker import Worker, prepared
from jax_xsmm import _extension


def growth(case: Case, rounds: int) -> Iterator[Comparison]:
    """Ten times the first axis, be it rows or steps. Recurrent layers are also set beside stock Flax."""
    larger = replace(case, shape=(10 * case.shape[0], *case.shape[1:]))
    entrants = [(Worker("ours"), case), (Worker("ours"), larger)]
    if case.kind != "dense":
        entrants += [(Worker("stock_flax"), case), (Worker("stock_flax"), larger)]
    costs = _measure(entrants, rounds)
    yield from _compare(f"{larger.shape[0]} / {case.shape[0]}", costs[1], costs[0], at_most=11)
    for (_, flax_case), own, flax in zip(entrants[2:], costs[:2], costs[2:], strict=False):
        yield from _compare(f"ours / Flax at {flax_case.shape[0]}", own, flax, at_most=1)


def two_threads(case: Case, rounds: int) -> Iterator[Comparison]:
    entrants = [(Worker("ours", JAX_XSMM_NUM_THREADS=threads), case) for threads in ("2", "1")]
    (two, _), (one, _) = _measure(entrants, rounds)
    yield Comparison("two threads / one", two, one, at_most=1 / 1.7)


def many_threads(case: Case, rounds: int) -> Iterator[Comparison]:
    """The work that a plan for many threads adds, with one thread doing all of it."""
    program = ours.prepare(case, make_inputs(case))

    def seconds(threads: int) -> float:
        _extension.plan_for(threads)
        try:
            return program.median_seconds()
        finally:
            _extension.plan_for(0)

    many, one = best_milliseconds(rounds, partial(seconds, 64), partial(seconds, 1))
    yield Comparison("a plan for 64 threads / for one", many, one, at_most=1.15)


def _measure(entrants: list[tuple[Worker, Case]], rounds: int) -> list[tuple[float, Memory]]:
    with prepared(*entrants) as workers:
        memory = [worker.ask("peak_memory") for worker in workers]
        times = best_milliseconds(rounds, *(partial(worker.ask, "median_seconds") for worker in workers))
    return list(zip(times, memory, strict=True))


def _compare(
    what: str, cost: tuple[float, Memory], baseline: tuple[float, Memory], at_most: float
) -> Iterator[Comparison]:
    yield Comparison(f"time, {what}", cost[0], baseline[0], at_most)
    for label, size, baseline_size in zip(("resident growth", "XLA's plan"), cost[1], baseline[1], strict=True):
        if size is not None and baseline_size is not None:
            yield Comparison(f"{label}, {what}", size / 2**20, baseline_size / 2**20, at_most, "MiB")
