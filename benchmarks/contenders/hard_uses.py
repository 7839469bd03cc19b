"""A hard use, on our operations or on plain JAX."""

import jax

import jax_xsmm as jx
from benchmarks.contenders.ours import describe as describe
from benchmarks.hard_uses import plain
from benchmarks.hard_uses.uses import LISTED, swept
from benchmarks.jax_program import call_program
from benchmarks.program import Program

jax.config.update("jax_num_cpu_devices", 4)


def prepare(name: str, form: str) -> Program:
    use = LISTED[name] if name in LISTED else swept(int(name.split("/")[0]))[1]
    return call_program(use(jx if form == "ours" else plain))
