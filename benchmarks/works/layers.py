"""Single layers, against stock Flax, a scan with its input projection hoisted out, and PyTorch."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.cases import GATES, Case, listed_cases, swept_cases
from benchmarks.inputs import Arrays, make_inputs
from benchmarks.race import JAX, OURS, TORCH, Bench, Job, Row, answer, check

TOLERANCES = {"float32": 2e-4, "bfloat16": 5e-2, "int8": 0.0}

# A forward call follows its step, and takes the same inputs.
_latest_inputs = functools.lru_cache(maxsize=1)(make_inputs)


def jobs(sweep: int | None) -> dict[str, Job]:
    return {case.name: functools.partial(_race, case) for case in (swept_cases(sweep) if sweep else listed_cases())}


def _race(case: Case, bench: Bench) -> Iterator[Row]:
    contenders = {OURS: "ours", JAX: "stock_flax", TORCH: "pytorch"}
    contenders |= {"scan": "hoisted_scan"} if case.kind in GATES else {}
    workers = {name: bench.worker(name, contender) for name, contender in contenders.items()}
    workers = {name: worker for name, worker in workers.items() if worker.ask("supports", case)}
    inputs = _latest_inputs(replace(case, mode="step"))
    expected = answer(workers[JAX], replace(case, dtype="float32") if case.dtype == "bfloat16" else case, inputs)
    for name, worker in workers.items():
        if name != JAX or case.dtype == "bfloat16":
            check(name, answer(worker, case, inputs), _expected_of(name, case, expected), TOLERANCES[case.dtype])
    yield Row(f"{case.kind}, {case.mode}", bench.race(workers), layer=case)


def _expected_of(contender: str, case: Case, expected: Arrays) -> Arrays:
    """Peers may sum a bias's or a scale's gradient in bfloat16, which over many rows leaves no digit right."""
    if contender == OURS or case.dtype != "bfloat16":
        return expected
    return {name: array for name, array in expected.items() if not name.endswith(("bias", "offset", "scale"))}
