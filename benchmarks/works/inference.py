"""Forward passes of classifiers with `accelerate`, against the same without it, PyTorch and ONNX Runtime."""

import functools
from collections.abc import Iterator

from benchmarks.networks import MOBILE
from benchmarks.race import JAX, ONNX, OURS, TORCH, Bench, Job, Row, answer, check

TOLERANCE = 1e-3
_WEIGHTS = {"weights_closed_over": True, "weights_passed": False}


def jobs(sweep: int | None) -> dict[str, Job]:
    return {
        f"{name}/batch_{batch}/{weights}": functools.partial(_race, name, batch, closes_over)
        for name in (*MOBILE, "resnet50")
        for batch in (1, 32)
        for weights, closes_over in _WEIGHTS.items()
    }


def _race(name: str, batch: int, closes_over: bool, bench: Bench) -> Iterator[Row]:
    workers = {one: bench.worker(one, "inference") for one in (OURS, JAX)}
    weights, x = workers[JAX].ask("operands", name, batch)
    expected = answer(workers[JAX], name, x, closes_over, False)
    check(OURS, answer(workers[OURS], name, x, closes_over, True), expected, TOLERANCE)
    for peer in TORCH, ONNX:
        workers[peer] = bench.worker(peer, "inference_twins")
        check(peer, answer(workers[peer], name, weights, x, peer == ONNX), expected, TOLERANCE)
    yield Row("forward passes, float32", bench.race(workers))
    if bench.profiles:
        print(f"\n{workers[OURS].ask('profile')}\n", flush=True)
