"""A whole program's step with Adam: as it was written, or with one line added."""

from typing import Any

import jax
import optax

import jax_xsmm as jx
from benchmarks.contenders.ours import describe as describe
from benchmarks.jax_program import call_program
from benchmarks.program import Program
from benchmarks.programs import cnn, mlp, recurrent
from jax_xsmm import linen


def prepare(name: str, form: str) -> Program:
    """`form` is "original", "linen" for that package's `accelerate`, or the type to compute products in."""
    programs: dict[str, Any] = {**recurrent.PROGRAMS, **mlp.PROGRAMS, **cnn.PROGRAMS}
    loss, params, batch = programs[name]()
    has_aux = isinstance(jax.eval_shape(loss, params, *batch), tuple)
    if form == "linen":
        loss = linen.accelerate(loss)
    elif form != "original":
        loss = jx.accelerate(loss, dtype=form)
    optimizer = optax.adam(1e-3)

    @jax.jit(donate_argnums=(0, 1))
    def step(params: Any, state: Any, batch: Any) -> Any:
        results, gradients = jax.value_and_grad(loss, has_aux=has_aux)(params, *batch)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, results

    carried = [params, optimizer.init(params)]

    def train() -> Any:
        *carried[:], _ = step(*carried, batch)
        return carried[1][0].mu  # After the first step this is a tenth of the gradients.

    return call_program(train)
