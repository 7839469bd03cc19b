"""How near a case comes to the machine's limit: multiply-adds in registers or, for norms and pools, a copy."""

import math
import os
import shlex
import subprocess
from pathlib import Path

from benchmarks.cases import GATES, POOLS, Case

SOURCE = Path(__file__).with_suffix(".cc")
ISA_FLAGS = {
    **dict.fromkeys(["portable", "neon", "neon_dot", "neon_bf16"], list[str]()),
    "avx2": ["-mavx2", "-mfma"],
    "avx512": ["-mavx512f"],
    "avx512_vnni": ["-mavx512f"],
    "avx512_bf16": ["-mavx512f", "-mavx512bf16"],
    "amx": ["-mavx512f"],
}

Loop = tuple[str, ...]  # The arguments that pick one of the program's loops.


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Ceiling:
    """Keeps each loop's best rate over the run, so that one noisy moment cannot flatter a case."""

    def __init__(self, isa: str, folder: Path) -> None:
        self._isa = isa
        self._rates: dict[Loop, float] = {}
        self._program = folder.resolve() / f"ceiling-{isa}"
        if not self._program.exists() or self._program.stat().st_mtime < SOURCE.stat().st_mtime:
            compiler = shlex.split(os.environ.get("CXX", "c++"))
            flags = ["-std=c++17", "-O2", "-ffp-contract=fast", "-pthread", *ISA_FLAGS[isa]]
            subprocess.run([*compiler, *flags, str(SOURCE), "-o", str(self._program)], check=True)

    def sample(self, case: Case) -> None:
        if demand := self._demand(case):
            loop, _ = demand
            self._rates[loop] = max(self._rate("best", loop), self._rates.get(loop, 0))

    def seconds_now(self, case: Case) -> float:
        """What the case would take at the rate that the cores have at this moment."""
        demand = self._demand(case)
        assert demand, f"{case.name} has no ceiling"
        loop, amount = demand
        return amount / self._rate("now", loop)

    def share(self, case: Case, seconds: float) -> float | None:
        if demand := self._demand(case):
            loop, amount = demand
            return amount / seconds / self._rates[loop]
        return None

    def describe(self) -> dict[str, str]:
        return {
            f"{loop[0]} ceiling": f"{rate / 1e9:.0f} GFLOP/s" for loop, rate in self._rates.items() if loop[0] != "copy"
        }

    def _rate(self, when: str, loop: Loop) -> float:
        return float(subprocess.check_output([self._program, when, str(core_count()), *loop], timeout=60))

    def _demand(self, case: Case) -> tuple[Loop, int] | None:
        """The loop that bounds the case, and how many of its FLOPs or bytes the case needs."""
        if case.kind.endswith("_norm") or case.kind in POOLS:
            # Batch norm reads x and the residual, and writes y. A step moves the gradient of each array too.
            arrays = 3 if case.kind == "batch_norm" else 2
            shapes = [case.window.image, case.window.result] if case.kind in POOLS else [case.shape] * arrays
            elements = sum(map(math.prod, shapes)) * (2 if case.mode == "step" else 1)
            copied = elements * (4 if case.dtype == "float32" else 2) // 2
            return ("copy", str(copied)), copied
        if self._isa == "amx" and case.dtype == "bfloat16":
            return None  # No vector loop bounds the tile unit.
        if case.kind == "dense":
            products = math.prod(case.shape)
        elif case.kind == "attention":  # Of all pairs, so a mask can pass the ceiling.
            *pairs, _, size = case.shape
            products = math.prod(pairs) * 2 * size
        elif case.kind == "conv":  # As if summed directly, so Winograd's algorithm can pass the ceiling.
            window = case.window
            products = math.prod(window.result[:-1] + window.kernel) // window.input_dilation**window.axes
        elif case.kind in GATES:
            steps, rows, features, hidden = case.shape
            products = steps * rows * ((features + case.h_size) * GATES[case.kind] + case.h_size % hidden) * hidden
        else:
            return None
        return (case.dtype,), 2 * products * (1 if case.mode == "forward" else 2 if case.variant == "first" else 3)
