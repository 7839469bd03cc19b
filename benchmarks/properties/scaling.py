"""How time and memory follow the size of the work and the number of threads. Each side has a fresh process."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from benchmarks.cases import Case
from benchmarks.contenders import ours
from benchmarks.inputs import make_inputs
from benchmarks.race import JAX, OURS, Bench, Row
from benchmarks.worker import Worker, prepared
from jax_xsmm import _extension


def growth(case: Case, bench: Bench) -> Iterator[Row]:
    """Ten times the first axis, be it rows or steps. Recurrent layers are also set beside stock Flax."""
    larger = replace(case, shape=(10 * case.shape[0], *case.shape[1:]))
    with prepared((Worker("ours"), larger), (Worker("ours"), case)) as workers:
        yield from _memory(", ten times the work", workers)
        yield Row("time, ten times the work", bench.race(dict(zip((OURS, JAX), workers))))
    if case.kind != "dense":
        with prepared((Worker("ours"), larger), (Worker("stock_flax"), larger)) as workers:
            yield from _memory(" / stock", workers)


def program_memory(name: str, bench: Bench) -> Iterator[Row]:
    with Worker("programs") as accelerated, Worker("programs") as original:
        accelerated.ask("prepare", name, "float32")
        original.ask("prepare", name, "original")
        yield from _memory(" / stock", [accelerated, original])


def two_threads(case: Case, bench: Bench) -> Iterator[Row]:
    with prepared(*((Worker("ours", JAX_XSMM_NUM_THREADS=threads), case) for threads in ("2", "1"))) as workers:
        yield Row("two threads / one", bench.race(dict(zip((OURS, JAX), workers))))


def many_threads(case: Case, bench: Bench) -> Iterator[Row]:
    """The work that a plan for many threads adds, with one thread doing all of it."""
    program = ours.prepare(case, make_inputs(case))

    def seconds(threads: int) -> float:
        _extension.plan_for(threads)
        try:
            return program.median_seconds()
        finally:
            _extension.plan_for(0)

    yield Row(
        "a plan for 64 threads / for one", bench.milliseconds({OURS: partial(seconds, 64), JAX: partial(seconds, 1)})
    )


def _memory(what: str, workers: Sequence[Worker]) -> Iterator[Row]:
    for label, *sizes in zip(("resident growth", "XLA's plan"), *(worker.ask("peak_memory") for worker in workers)):
        if None not in sizes:
            yield Row(label + what, {name: size / 2**20 for name, size in zip((OURS, JAX), sizes)}, "MiB")
