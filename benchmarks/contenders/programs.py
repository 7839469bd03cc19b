"""A whole program's step with Adam: as it was written, or with one line added."""

from typing import Any

import jax
import numpy as np
import optax

import jax_xsmm as jx
from benchmarks.contenders.ours import describe as describe
from benchmarks.inputs import Arrays
from benchmarks.jax_program import as_one_vector, by_path, planned_bytes, to_host
from benchmarks.program import Program
from benchmarks.programs import classifiers
from benchmarks.programs.catalogue import PROGRAMS


def operands(name: str) -> tuple[Arrays, Arrays, list[np.ndarray]]:
    """For its twin: the initial weights and the fixed ones by their paths, and the other arrays bar random keys."""
    _, params, batch = PROGRAMS[name]()
    fixed, *batch = batch if name in classifiers.PROGRAMS else ({}, *batch)
    arrays = [
        to_host(one) for one in jax.tree.leaves(batch) if not jax.dtypes.issubdtype(one.dtype, jax.dtypes.prng_key)
    ]
    return by_path(params), by_path(fixed), arrays


def prepare(name: str, form: str) -> Program:
    """`form` is "original", or the type to compute products in."""
    loss, params, batch = PROGRAMS[name]()
    has_aux = isinstance(jax.eval_shape(loss, params, *batch), tuple)
    loss, optimizer = loss if form == "original" else jx.accelerate(loss, dtype=form), optax.adam(1e-3)

    def step(params: Any, state: Any, batch: Any) -> Any:
        results, gradients = jax.value_and_grad(loss, has_aux=has_aux)(params, *batch)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, results

    carried = [jax.tree.map(jax.numpy.copy, params), optimizer.init(params)]  # Programs may share their weights.
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*carried, batch).compile()

    def train() -> Any:
        *carried[:], results = compiled(*carried, batch)
        return jax.block_until_ready((carried, results[0] if has_aux else results))[1]

    def to_arrays(loss: jax.Array) -> Arrays:
        # After the first step, Adam's mean is a tenth of the gradients.
        return {"loss": to_host(loss), "gradients": as_one_vector(carried[1][0].mu)}

    return Program(train, to_arrays, planned_bytes(compiled), lambda: str(jx.profile(compiled, *carried, batch)))
