"""One case: check every contender's answer, then time them in turns."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from benchmarks.cases import Case
from benchmarks.inputs import Arrays, make_inputs
from benchmarks.program import Memory
from benchmarks.worker import ContenderError, Worker, memory_in_fresh_process

OURS, FLAX = "ours", "flax"

# The largest norm-wise relative error of any output or gradient.
TOLERANCES = {"float32": 2e-4, "bfloat16": 5e-2, "int8": 0.0}
# In a whole model, rounding flips the ReLUs that sit at their kink, and each flip moves the gradient.
TRAINING_TOLERANCES = {"float32": 1e-2, "bfloat16": 0.15}

# A forward call follows its step, and takes the same inputs.
_latest_inputs = functools.lru_cache(maxsize=1)(make_inputs)


@dataclass
class Result:
    case: Case
    seconds: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    memory: dict[str, Memory] = field(default_factory=dict)

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over ours."""
        peers = [seconds for name, seconds in self.seconds.items() if name != OURS]
        return min(peers) / self.seconds[OURS] if peers and OURS in self.seconds else None

    @contextlib.contextmanager
    def recording_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except ContenderError as error:
            self.failures[name] = str(error)
            self.seconds.pop(name, None)


def race(case: Case, workers: dict[str, Worker], rounds: int) -> Result:
    result = Result(case)
    inputs = _latest_inputs(replace(case, mode="step"))
    reference_case = replace(case, dtype="float32") if case.dtype == "bfloat16" else case
    with result.recording_failure(FLAX):
        expected = _answer(workers[FLAX], reference_case, inputs)
    if result.failures:
        return result

    for name, worker in workers.items():
        with result.recording_failure(name):
            if worker.ask("supports", case):
                if name != FLAX or case != reference_case:
                    _check(case, _answer(worker, case, inputs), _expected_of(name, case, expected))
                result.seconds[name] = math.inf

    for _ in range(rounds):
        for name, best in list(result.seconds.items()):
            with result.recording_failure(name):
                result.seconds[name] = min(best, workers[name].ask("median_seconds"))

    if case.is_training:
        for name in list(result.seconds):
            with result.recording_failure(name):
                result.memory[name] = memory_in_fresh_process(workers[name].contender, case, inputs)
    return result


def _answer(worker: Worker, case: Case, inputs: Arrays) -> Arrays:
    worker.ask("prepare", case, inputs)
    return worker.ask("answer")


def _expected_of(contender: str, case: Case, expected: Arrays) -> Arrays:
    """Peers may sum a bias's or a scale's gradient in bfloat16, which over many rows leaves no digit right."""
    if contender == OURS or case.dtype != "bfloat16":
        return expected
    return {name: array for name, array in expected.items() if not name.endswith(("bias", "offset", "scale"))}


def _check(case: Case, answer: Arrays, expected: Arrays) -> None:
    tolerance = (TRAINING_TOLERANCES if case.is_training else TOLERANCES)[case.dtype]
    for name, wanted in expected.items():
        if name not in answer or answer[name].shape != wanted.shape:
            raise ContenderError(f"answered wrongly: {name} is missing or its shape is not {wanted.shape}")
        error = relative_error(answer[name], wanted)
        if not error <= tolerance:  # NaN fails too.
            raise ContenderError(f"answered wrongly: {name} is off by {error:.1e}, where {tolerance:g} is allowed")


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return _norm(actual - expected) / max(_norm(expected), 1e-30)


def _norm(array: np.ndarray) -> float:
    """Without BLAS, whose threads would still be spinning when the timing starts."""
    return math.sqrt(np.square(array, dtype=np.float64).sum())
