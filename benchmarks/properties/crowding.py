"""Speed when threads must share cores. Times are means, since a median would hide the calls that stall."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.cases import Case
from benchmarks.properties.comparison import Comparison, best_milliseconds
from benchmarks.quota import may_set_quota, quota_of_one_core
from benchmarks.worker import Worker, prepared

AT_MOST = 1.5


def many_callers(case: Case, rounds: int) -> Iterator[Comparison]:
    callers = 8 * len(os.sched_getaffinity(0))
    with prepared((Worker("ours"), case)) as (worker,):
        many, one = best_milliseconds(rounds, *(partial(worker.ask, "mean_seconds", n) for n in (callers, 1)))
    yield Comparison(f"each call of {callers} Python threads / of one", many, one, AT_MOST)


def one_core(case: Case, rounds: int) -> Iterator[Comparison]:
    pinned = Worker("ours", launcher=["taskset", "-c", str(min(os.sched_getaffinity(0)))])
    yield _against_one_thread("taskset to one core", pinned, case, rounds)
    if may_set_quota():
        with quota_of_one_core() as launcher:
            yield _against_one_thread("a quota of one core", Worker("ours", launcher=launcher), case, rounds)


def busy_cores(case: Case, rounds: int) -> Iterator[Comparison]:
    """Another process spins on each core, so that a thread which others wait for is often not running."""
    with contextlib.ExitStack() as stack:
        for core in os.sched_getaffinity(0):
            command = ["taskset", "-c", str(core), sys.executable, "-c", "while True: pass"]
            stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
        comparison = _against_one_thread("all threads", Worker("ours"), case, rounds)
    yield comparison


def _against_one_thread(what: str, worker: Worker, case: Case, rounds: int) -> Comparison:
    with prepared((worker, case), (Worker("ours", JAX_XSMM_NUM_THREADS="1"), case)) as workers:
        time, baseline = best_milliseconds(rounds, *(partial(one.ask, "mean_seconds") for one in workers))
    return Comparison(f"{what} / one thread", time, baseline, AT_MOST)
