"""What a `jax_xsmm.linen` module costs beyond the bare operation."""

import importlib
from collections.abc import Iterator

import jax

from benchmarks.cases import GATES, Case
from benchmarks.contenders import ours, stock_flax
from benchmarks.inputs import EPSILON, make_inputs
from benchmarks.jax_program import jit_program, to_device
from benchmarks.race import Bench, Row


def module_overhead(case: Case, bench: Bench) -> Iterator[Row]:
    linen = importlib.import_module("jax_xsmm.linen")
    arrays = to_device(case, make_inputs(case))

    def dense(x: jax.Array, **params: jax.Array) -> jax.Array:
        return linen.Dense(case.shape[-1], activation="relu").apply({"params": params}, x)

    def batch_norm(x: jax.Array, residual: jax.Array, scale: jax.Array, offset: jax.Array) -> jax.Array:
        layer = linen.BatchNorm(use_running_average=False, epsilon=EPSILON, dtype=x.dtype, activation="relu")
        variables = {"params": {"scale": scale, "bias": offset}}
        return layer.apply(variables, x, residual=residual, mutable=["batch_stats"])[0]

    if case.kind in GATES:
        module = stock_flax.recurrent_program(case, arrays, linen.RNN)
    else:
        module = jit_program(dense if case.kind == "dense" else batch_norm, arrays, case.mode)
    bare = jit_program(ours.operation(case), arrays, case.mode)
    yield bench.compare("module / bare operation", module, bare)
