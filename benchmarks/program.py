"""A call that is ready to run, and how its time and memory are taken."""

import ctypes
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.inputs import Arrays

ROUND_SECONDS = 0.04
FEWEST_CALLS = 3
SLOW_ROUND_SECONDS = 0.3  # A round this long ends with however few calls: each has averaged out its own noise.
MEAN_SECONDS = 0.5  # Several periods of a CPU quota, and many time slices.


class Memory(NamedTuple):
    """Bytes, or None where they cannot be measured."""

    resident: int | None  # Growth of the process's peak resident set, which sees the kernels' own scratch too.
    planned: int | None  # XLA's plan: arguments, results and temporaries.


@dataclass(frozen=True)
class Program:
    run: Callable[[], Any]  # Returns only when the work is done.
    to_arrays: Callable[[Any], Arrays]  # Puts `run`'s result in the layout that all contenders share; never timed.
    planned_bytes: int | None = None
    profile: Callable[[], str] | None = None

    def answer(self) -> Arrays:
        return self.to_arrays(self.run())

    def median_seconds(self) -> float:
        """One round."""
        times: list[float] = []
        total = 0.0
        while total < (ROUND_SECONDS if len(times) >= FEWEST_CALLS else SLOW_ROUND_SECONDS):
            start = time.perf_counter()
            self.run()
            times.append(time.perf_counter() - start)
            total += times[-1]
        return statistics.median(times)

    def mean_seconds(self, callers: int = 1) -> float:
        """One round's time over its calls, which this many threads make at once."""
        start = time.perf_counter()

        def count_calls(_: int) -> int:
            calls = 0
            while calls == 0 or time.perf_counter() - start < MEAN_SECONDS:
                self.run()
                calls += 1
            return calls

        with ThreadPoolExecutor(callers) as threads:
            calls = sum(threads.map(count_calls, range(callers)))
        return (time.perf_counter() - start) / calls

    def peak_memory(self) -> Memory:
        """Only meaningful in a fresh process, before the first run: later, allocators reuse what they hold."""
        try:
            # Hand back what the compiler freed, and forget its peak.
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
        except (AttributeError, OSError):
            return Memory(None, self.planned_bytes)
        before = _peak_resident_bytes()
        for _ in range(2):
            self.run()
        return Memory(_peak_resident_bytes() - before, self.planned_bytes)


def _peak_resident_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
