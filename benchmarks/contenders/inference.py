"""A classifier's forward pass: as it was written, or with one line added."""

import functools

import jax
import numpy as np

import jax_xsmm as jx
from benchmarks.contenders.ours import describe as describe
from benchmarks.inputs import Arrays
from benchmarks.jax_program import by_path, planned_bytes, to_host
from benchmarks.program import Program
from benchmarks.programs import images
from benchmarks.programs.classifiers import MODELS, calibrated


def operands(name: str, batch: int) -> tuple[Arrays, np.ndarray]:
    return by_path(calibrated(name)), images.photographs((batch, 224, 224, 3))


def prepare(name: str, x: np.ndarray, closes_over: bool, accelerates: bool) -> Program:
    apply = jx.accelerate(MODELS[name].apply) if accelerates else MODELS[name].apply
    arguments = [calibrated(name), jax.device_put(x)]
    compiled = jax.jit(functools.partial(apply, arguments.pop(0)) if closes_over else apply).lower(*arguments).compile()
    return Program(
        lambda: compiled(*arguments).block_until_ready(),
        lambda logits: {"logits": to_host(logits)},
        planned_bytes(compiled),
        lambda: str(jx.profile(compiled, *arguments)),
    )
