"""One row through a matrix too large for the caches, where the bytes read are the whole cost."""

import math
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

import jax_xsmm as jx
from benchmarks.cases import Case
from benchmarks.inputs import make_inputs
from benchmarks.jax_program import jit_program, to_device
from benchmarks.race import JAX, OURS, Bench, Row

ZEROS = 0.9


def uncached_case() -> Case:
    """A square bfloat16 matrix of at least twice the last-level cache's size."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    cache_bytes = max((1024 * int(size.read_text().strip().removesuffix("K")) for size in sizes), default=2**26)
    side = 1024 * math.ceil(math.sqrt(cache_bytes) / 1024)
    return Case("dense", (1, side, side), "bfloat16", "forward")


def kernel_layouts(case: Case, bench: Bench) -> Iterator[Row]:
    inputs = make_inputs(case)
    inputs["kernel"][np.random.default_rng(1).random(inputs["kernel"].shape, np.float32) < ZEROS] = 0
    arrays = to_device(case, inputs)
    kernels = {"packed": jx.pack(arrays["kernel"]), "compressed": jx.compress(arrays["kernel"])}

    plain = jit_program(jx.dense, arrays, case.mode)
    packed, compressed = (jit_program(jx.dense, arrays | {"kernel": kernel}, case.mode) for kernel in kernels.values())
    yield bench.compare("packed / plain", packed, plain)
    yield bench.compare("compressed / plain", compressed, plain)
    yield bench.compare("compressed / packed", compressed, packed)
    compressed_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(kernels["compressed"]))
    yield Row("size, compressed / plain", {OURS: compressed_bytes / 2**20, JAX: arrays["kernel"].nbytes / 2**20}, "MiB")
