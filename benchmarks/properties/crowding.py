"""Speed when threads must share cores. Times are means, since a median would hide the calls that stall."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.cases import Case
from benchmarks.quota import may_set_quota, quota_of_one_core
from benchmarks.race import JAX, OURS, Bench, Row
from benchmarks.worker import Worker, prepared


def many_callers(case: Case, bench: Bench) -> Iterator[Row]:
    callers = 8 * len(os.sched_getaffinity(0))
    with prepared((Worker("ours"), case)) as (worker,):
        timers = {name: partial(worker.ask, "mean_seconds", count) for name, count in ((OURS, callers), (JAX, 1))}
        yield Row("many Python threads / one", bench.milliseconds(timers))


def one_core(case: Case, bench: Bench) -> Iterator[Row]:
    pinned = Worker("ours", launcher=["taskset", "-c", str(min(os.sched_getaffinity(0)))])
    yield _against_one_thread("taskset to one core", pinned, case, bench)
    if may_set_quota():
        with quota_of_one_core() as launcher:
            yield _against_one_thread("a quota of one core", Worker("ours", launcher=launcher), case, bench)


def busy_cores(case: Case, bench: Bench) -> Iterator[Row]:
    """Another process spins on each core, so that a thread which others wait for is often not running."""
    with contextlib.ExitStack() as stack:
        for core in os.sched_getaffinity(0):
            command = ["taskset", "-c", str(core), sys.executable, "-c", "while True: pass"]
            stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
        row = _against_one_thread("beside busy cores", Worker("ours"), case, bench)
    yield row


def _against_one_thread(what: str, worker: Worker, case: Case, bench: Bench) -> Row:
    with prepared((worker, case), (Worker("ours", JAX_XSMM_NUM_THREADS="1"), case)) as workers:
        return Row(f"{what} / one thread", bench.race(dict(zip((OURS, JAX), workers)), "mean_seconds"))
