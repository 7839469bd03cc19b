"""Whole training steps with `accelerate` round the loss, against the same programs without it and in PyTorch."""

import functools
from collections.abc import Iterator

from benchmarks.programs.catalogue import KINDS, WITHOUT_TWINS
from benchmarks.race import JAX, OURS, TORCH, Bench, Job, Row, answer, check

# In a whole model, rounding flips the ReLUs that sit at their kink, and each flip moves the gradient.
TOLERANCES = {"float32": 1e-2, "bfloat16": 0.15}
# A twin has the same weights and data, and must find the same loss. Only its dropout draws other bits.
TWIN_TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2, "dropout": 5e-2}


def jobs(sweep: int | None) -> dict[str, Job]:
    groups = [(kind, "float32") for kind in KINDS] + [("mlp", "bfloat16")]
    return {
        f"{name}/{dtype}": functools.partial(_race, kind, name, dtype) for kind, dtype in groups for name in KINDS[kind]
    }


def _race(kind: str, program: str, dtype: str, bench: Bench) -> Iterator[Row]:
    workers = {name: bench.worker(name, "programs") for name in (OURS, JAX)}
    twin, expected = bench.worker(TORCH, "twins"), answer(workers[JAX], program, "original")
    check(OURS, answer(workers[OURS], program, dtype), expected, TOLERANCES[dtype])
    if program not in WITHOUT_TWINS and twin.ask("supports", dtype):
        actual = answer(twin, program, dtype, *workers[JAX].ask("operands", program))
        tolerance = TWIN_TOLERANCES["dropout" if actual.pop("drops") else dtype]
        check(TORCH, actual, {"loss": expected["loss"]}, tolerance)
        workers[TORCH] = twin
    yield Row(f"{kind}, {dtype}", bench.race(workers))
    if bench.profiles:
        print(f"\n{workers[OURS].ask('profile')}\n", flush=True)
