"""`vmap`. It acts before anything is differentiated, so `grad(vmap(f))` builds no weight gradient per example."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from jax_xsmm._core.native_call import Spec, Specs
from jax_xsmm._core.operation import INPUTS, derivative
from jax_xsmm._core.passes import PRIMITIVES, Forward, Pass, Tangent
from jax_xsmm._core.sharding import vary_together

Axes = Sequence[int | None]


def _batch(_: Any, inputs: Sequence[jax.Array], axes: Axes, *, step: Pass) -> tuple[list[jax.Array], Axes]:
    mapped = {name for name, axis in zip(step.inputs, axes) if axis is not None}
    if not mapped:
        outputs = list(step.bind(inputs).values())
        return outputs, [None] * len(outputs)
    inputs = vary_together(inputs)  # With `spmd_axis_name`, those that are mapped vary over one more axis.
    if isinstance(step, Forward) and (shared := step.operation.unaffected_by(mapped)):
        # Every member has the same, and JAX must know that.
        results = zip(step.outputs, *_mapped(step, inputs, axes))
        pairs = [
            (jax.lax.index_in_dim(array, 0, axis, False), None)
            if name in shared and array.shape[axis] != 0
            else (array, axis)
            for name, array, axis in results
        ]
        return [array for array, _ in pairs], [axis for _, axis in pairs]
    if isinstance(step, Tangent):
        operands = {name for name, one in step.operation.operands.items() if one.role in INPUTS}
        still = step.operation.unaffected_by({name for name in operands if {name, derivative(name)} & mapped})
        out_axes = [None if name in still else 0 for name in step.wanted]
        return jax.vmap(step.by_rules, tuple(axes), out_axes)(*inputs), out_axes
    return _mapped(step, inputs, axes)


def _mapped(step: Pass, inputs: Sequence[jax.Array], axes: Axes) -> tuple[list[jax.Array], Sequence[int]]:
    """The mapped axis joins the rows, or the columns, if all that it changes has them. Else it joins the groups."""
    mapped = {name for name, axis in zip(step.inputs, axes) if axis is not None}
    stacks = [array[None] if axis is None else jnp.moveaxis(array, axis, 0) for array, axis in zip(inputs, axes)]
    members = [Spec(stack.shape[1:], stack.dtype) for stack in stacks]
    operation, specs = step.operation, step.specs(members)
    size = next(array.shape[axis] for array, axis in zip(inputs, axes) if axis is not None)
    rows = {name: one.row_axis for name, one in operation.buffers.items() if one.row_axis is not None}
    columns = {name: one.column_axis for name, one in operation.buffers.items() if one.column_axis is not None}
    changing = {*mapped, *specs}
    if changing <= rows.keys() and operation.joins_rows(step.groups, changing):
        return _folded(step, stacks, size, rows, specs)
    if operation.maps_by_rules(changing):
        return jax.vmap(step.by_rules, tuple(axes))(*inputs), [0] * len(specs)
    if changing <= columns.keys() and (wider := operation.side_by_side(size, step.members(members))):
        return _folded(dataclasses.replace(step, operation=wider), stacks, size, columns, specs)
    return list(dataclasses.replace(step, groups=step.groups + 1).bind(stacks).values()), [0] * len(specs)


def _folded(
    step: Pass, stacks: Sequence[jax.Array], size: int, own_axes: Mapping[str, int], specs: Specs
) -> tuple[list[jax.Array], Sequence[int]]:
    """One pass, with the members one after another along these axes. `specs` are of one member's outputs."""
    axes = {name: axis + step.groups for name, axis in own_axes.items()}

    def fold(name: str, stack: jax.Array) -> jax.Array:
        if name not in axes:
            return stack[0]
        full = jnp.moveaxis(jnp.broadcast_to(stack, (size, *stack.shape[1:])), 0, axes[name])
        return jax.lax.collapse(full, axes[name], axes[name] + 2)

    def unfold(name: str, array: jax.Array) -> jax.Array:
        return array.reshape(*specs[name].shape[: axes[name]], size, *specs[name].shape[axes[name] :])

    folded = step.bind(list(map(fold, step.inputs, stacks)))
    return list(map(unfold, folded, folded.values())), [axes[name] for name in folded]


for _primitive in PRIMITIVES:
    batching.fancy_primitive_batchers[_primitive] = _batch
