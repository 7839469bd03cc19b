"""The parts of the report. Each runs in a process of its own: `python -m jax_xsmm._check.parts verify|time`."""

import functools
import statistics
import sys
import time
from typing import Any

import jax
import numpy as np

import jax_xsmm as jx
from jax_xsmm import _extension
from jax_xsmm._check.layers import CHECKED, TIMED, Layer

TOLERANCES = {"float32": 1e-4, "bfloat16": 4e-2, "int8": 0.0}  # Of an array's largest element.
_WARMING_TURNS, _TURNS = 3, 7  # The heap still grows during the first few.


@functools.cache
def _expected(layer: Layer) -> list[np.ndarray]:
    with jax.enable_x64():
        return jax.device_get(layer.step(jx.reference)(*layer.operands("float64")))


@functools.cache
def _native(layer: Layer) -> Any:
    return layer.step(jx)


def _error(layer: Layer, dtype: str) -> float:
    pairs = zip(_native(layer)(*layer.operands(dtype)), _expected(layer), strict=True)
    return float(np.max([np.abs(np.asarray(ours, "d") - right).max() / np.abs(right).max() for ours, right in pairs]))


def verify() -> bool:
    """The narrowest backend comes first, so that a crash in a wider one loses nothing."""
    passed = True
    for isa in jx.cpu_info().available:
        print(f"  {isa:12}", end="", flush=True)
        _extension.use_isa(isa)
        largest, faults = dict.fromkeys(TOLERANCES, 0.0), []
        for name, layer in CHECKED.items():
            for dtype in layer.dtypes:
                _extension.forget_calls()
                error = _error(layer, dtype)
                largest[dtype] = max(largest[dtype], error)
                if _extension.last_call()[0] != isa:
                    faults.append(f"{name} in {dtype} did not run on the kernels")
                elif not error <= TOLERANCES[dtype]:  # NaN fails too.
                    faults.append(f"{name} in {dtype} is off by {error:.1e}")
        errors = ", ".join(f"{dtype} {error:.0e}" if error else f"{dtype} exact" for dtype, error in largest.items())
        print(f"FAILED: {'; '.join(faults)}" if faults else f"ok  ({errors})", flush=True)
        passed &= not faults
    return passed


def _milliseconds(step: Any, operands: list[jax.Array]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(step(*operands))
    return 1e3 * (time.perf_counter() - start)


def time_layers() -> None:
    for name, layer in TIMED.items():
        steps, cells = [layer.step(jx), layer.step(jx.reference)], []
        for dtype in layer.dtypes:
            operands = jax.device_put(layer.operands(dtype))
            turns = [[_milliseconds(step, operands) for step in steps] for _ in range(_WARMING_TURNS + _TURNS)]
            ours, plain = map(statistics.median, zip(*turns[_WARMING_TURNS:]))
            cells.append(f"{ours:8.1f} {plain:8.1f} {plain / ours:5.1f}x")
        print(f"  {jx.cpu_info().threads:7}  {name:28}{'  '.join(cells)}", flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "verify":
        sys.exit(not verify())
    jx.keep_memory()
    time_layers()
