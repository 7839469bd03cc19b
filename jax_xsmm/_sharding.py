"""What an operation must do to take part in `shard_map` and in meshes with Explicit axes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

Operands = TypeVar("Operands")
Results = TypeVar("Results")


def vary_together(operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Makes all operands vary over the same `shard_map` axes. The cast's transpose sums a replicated one's gradient."""
    varying = [jax.typeof(operand).manual_axis_type.varying for operand in operands]
    missing = [tuple(frozenset().union(*varying) - own) for own in varying]
    return [jax.lax.pcast(array, axes, to="varying") if axes else array for array, axes in zip(operands, missing)]


def spec_of(array: jax.Array) -> tuple[Any, ...]:
    """The Explicit mesh axes, or None, of each axis."""
    return tuple(jax.typeof(array).sharding.spec)


def on_auto_axes(function: Callable[[Operands], Results], operands: Operands, specs: Any) -> Results:
    """Calls `function`, leaving it to XLA to shard what happens inside, and gives its results these specs."""
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(operands)]
    mesh = next((mesh for mesh in (*meshes, jax.sharding.get_abstract_mesh()) if mesh.explicit_axes), None)
    if mesh is None:
        return function(operands)

    def sharded(operands: Operands) -> Results:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)(operands)

    return jax.jit(sharded)(operands)
