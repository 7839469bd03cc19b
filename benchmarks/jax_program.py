"""Turns a JAX function into a `Program`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.cases import Case, Window
from benchmarks.inputs import NOT_DIFFERENTIATED, Arrays, stored_type
from benchmarks.program import Program

Tree = dict[str, Any]


def to_device(case: Case, inputs: Arrays) -> Tree:
    return {name: jax.device_put(array.astype(jnp.dtype(stored_type(case, name)))) for name, array in inputs.items()}


def to_host(array: Any) -> np.ndarray:
    """Without bfloat16, which plain NumPy lacks."""
    return np.asarray(array, np.float32 if array.dtype == jnp.bfloat16 else None)


def planned_bytes(compiled: jax.stages.Compiled) -> int | None:
    plan = compiled.memory_analysis()
    if plan is None:
        return None
    return plan.argument_size_in_bytes + plan.output_size_in_bytes + plan.temp_size_in_bytes - plan.alias_size_in_bytes


def as_one_vector(tree: Any) -> np.ndarray:
    return np.concatenate([to_host(leaf).ravel() for leaf in jax.tree.leaves(tree)])


def by_path(weights: Any) -> Arrays:
    """Without the name of Flax's collection."""
    paths = {
        jax.tree_util.keystr(path, simple=True, separator="/"): one for path, one in jax.tree.leaves_with_path(weights)
    }
    return {path.removeprefix("params/").removeprefix("batch_stats/"): to_host(one) for path, one in paths.items()}


def attention(function: Callable[..., jax.Array], case: Case) -> Callable[..., jax.Array]:
    return lambda open=None, **arrays: function(**arrays, mask=open, is_causal=case.variant == "causal")


def conv_with_channels_first(window: Window) -> Callable[..., jax.Array]:
    def layer(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
        steps, padding, axes = [window.stride] * 2, [(window.padding,) * 2] * 2, ("NCHW", "HWIO", "NCHW")
        y = jax.lax.conv_general_dilated(x, kernel, steps, padding, None, None, axes, window.groups)
        return jax.nn.relu(y + bias[:, None, None])

    return layer


def call_program(call: Callable[[], Any]) -> Program:
    return Program(lambda: jax.block_until_ready(call()), lambda result: {"results": as_one_vector(result)})


def jit_program(
    function: Callable[..., jax.Array], arrays: Tree, mode: str, shared_layout: Callable[[Tree], Tree] = dict
) -> Program:
    """One jitted call of `function(**arrays)`. A step also pulls `arrays["cotangent"]` back to every argument.

    `shared_layout` rearranges the gradients of a contender that holds its weights in a layout of its own.
    """
    fixed = {name: array for name, array in arrays.items() if name in NOT_DIFFERENTIATED}
    varied = {name: array for name, array in arrays.items() if name not in fixed}
    cotangent = fixed.pop("cotangent", None)

    def forward(varied: Tree, fixed: Tree) -> tuple[jax.Array, Tree]:
        return function(**varied, **fixed), {}

    def step(varied: Tree, fixed: Tree, cotangent: jax.Array) -> tuple[jax.Array, Tree]:
        output, pull_back = jax.vjp(lambda varied: function(**varied, **fixed), varied)
        return output, pull_back(cotangent)[0]

    def to_arrays(result: tuple[jax.Array, Tree]) -> Arrays:
        output, gradients = jax.tree.map(to_host, result)
        return {"output": output} | (shared_layout(gradients) if gradients else {})

    jitted, arguments = (
        (jax.jit(step), (varied, fixed, cotangent)) if mode == "step" else (jax.jit(forward), (varied, fixed))
    )
    compiled = jitted.lower(*arguments).compile()
    return Program(lambda: jax.block_until_ready(compiled(*arguments)), to_arrays, planned_bytes(compiled))
