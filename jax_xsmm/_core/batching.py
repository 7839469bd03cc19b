"""`vmap`. It acts before anything is differentiated, so `grad(vmap(f))` builds no weight gradient per example."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from jax_xsmm._core.native_call import Spec
from jax_xsmm._core.passes import PRIMITIVES, Pass, Tangent
from jax_xsmm._core.sharding import vary_together

Axes = Sequence[int | None]


def _batch(_: Any, inputs: Sequence[jax.Array], axes: Axes, *, step: Pass) -> tuple[list[jax.Array], Axes]:
    """The mapped axis joins the rows if only they are mapped and nothing sums over them, and else the groups."""
    mapped = {name for name, axis in zip(step.inputs, axes) if axis is not None}
    if not mapped:
        outputs = list(step.bind(inputs).values())
        return outputs, [None] * len(outputs)
    inputs = vary_together(inputs)  # With `spmd_axis_name`, those that are mapped vary over one more axis.
    if isinstance(step, Tangent):
        outputs = jax.vmap(step.by_rules, tuple(axes))(*inputs)
        return outputs, [0] * len(outputs)

    stacks = [array[None] if axis is None else jnp.moveaxis(array, axis, 0) for array, axis in zip(inputs, axes)]
    specs = step.specs([Spec(stack.shape[1:], stack.dtype) for stack in stacks])
    rows = {name: axis + step.groups for name, (axis, *_) in step.operation.buffers.items() if axis is not None}
    changing = {*mapped, *specs}
    if not (step.operation.joins_rows(step.groups) and changing <= rows.keys()):
        if step.operation.maps_by_rules(changing):
            return jax.vmap(step.by_rules, tuple(axes))(*inputs), [0] * len(specs)
        return list(dataclasses.replace(step, groups=step.groups + 1).bind(stacks).values()), [0] * len(specs)

    size = next(array.shape[axis] for array, axis in zip(inputs, axes) if axis is not None)

    def fold(name: str, stack: jax.Array) -> jax.Array:
        if name not in rows:
            return stack[0]
        full = jnp.moveaxis(jnp.broadcast_to(stack, (size, *stack.shape[1:])), 0, rows[name])
        return jax.lax.collapse(full, rows[name], rows[name] + 2)

    def unfold(name: str, array: jax.Array) -> jax.Array:
        return array.reshape(*specs[name].shape[: rows[name]], size, *specs[name].shape[rows[name] :])

    folded = step.bind(list(map(fold, step.inputs, stacks)))
    return list(map(unfold, folded, folded.values())), [rows[name] for name in folded]


for _primitive in PRIMITIVES:
    batching.fancy_primitive_batchers[_primitive] = _batch
