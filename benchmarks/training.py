"""A whole training step with Adam, over float32 parameters."""

from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.cases import Case
from benchmarks.inputs import Arrays
from benchmarks.jax_program import Tree, planned_bytes, to_host
from benchmarks.models import MODELS, Batch, Model
from benchmarks.program import Program

State = tuple[Tree, Tree, Any]  # Parameters, the other variables, and Adam's state.


def training_program(case: Case, inputs: Arrays, layers: ModuleType) -> Program:
    """Each run takes one more step, donating its state as a training loop would. Only the first is comparable."""
    model = MODELS[case.work](layers, case.shape, jnp.dtype(case.dtype))
    adam = optax.adam(1e-4)

    def loss_of(params: Tree, others: Tree, batch: Batch) -> Any:
        return model.apply({"params": params, **others}, batch, mutable=list(others))

    def step(state: State, batch: Batch) -> tuple[State, jax.Array]:
        params, others, moments = state
        (loss, others), gradients = jax.value_and_grad(loss_of, has_aux=True)(params, others, batch)
        updates, moments = adam.update(gradients, moments)
        return (optax.apply_updates(params, updates), others, moments), loss

    batch = jax.device_put(inputs)
    others = _seeded_variables(model, batch)
    params = others.pop("params")
    state = jax.block_until_ready((params, others, jax.jit(adam.init)(params)))
    compiled = jax.jit(step, donate_argnums=0).lower(state, batch).compile()

    def run() -> jax.Array:
        nonlocal state
        state, loss = jax.block_until_ready(compiled(state, batch))
        return loss

    def to_arrays(loss: jax.Array) -> Arrays:
        # After one step, Adam's first moment is a multiple of the gradient.
        gradients = jax.tree.leaves_with_path(optax.tree_utils.tree_get(state[2], "mu"))
        named = {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in gradients}
        return jax.tree.map(to_host, {"loss": loss} | named)

    return Program(run, to_arrays, planned_bytes(compiled))


def _seeded_variables(model: Model, batch: Batch) -> Tree:
    """From NumPy, because compiling Flax's initialisers takes longer than the measurement."""
    rng = np.random.default_rng(0)

    def fill(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> jax.Array:
        if path[-1].key in ("kernel", "embedding"):
            return jax.device_put(rng.standard_normal(leaf.shape, np.float32) * leaf.shape[-2] ** -0.5)
        return jax.device_put(np.full(leaf.shape, path[-1].key in ("scale", "var"), np.float32))

    return jax.tree.map_with_path(fill, jax.eval_shape(model.init, jax.random.key(0), batch))
