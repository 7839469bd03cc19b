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


def unless_used(axes: Any, *others: Any) -> Any:
    """These mesh axes, or None if one of them is among the others."""
    return None if {*jax.tree.leaves(axes)} & {*jax.tree.leaves(others)} else axes


def product_spec(rows: Sequence[Any], columns: Any) -> jax.P:
    """A product's result is sharded as its operands' outer axes are. A mesh axis that both use stays with the rows."""
    return jax.P(*rows, unless_used(columns, rows))


def _explicit_mesh(operands: Any) -> Any:
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(operands)]
    return next((mesh for mesh in (*meshes, jax.sharding.get_abstract_mesh()) if mesh.explicit_axes), None)


def on_shards(
    function: Callable[..., Results], operands: Sequence[Any], in_specs: Sequence[jax.P], spec: jax.P
) -> Results:
    """Calls `function` on each device's share of the operands, some of which must be on an Explicit mesh."""
    mesh = _explicit_mesh(operands)
    # An axis that an outer `vmap` maps over must not be named. To name none is to take all the others.
    axes = set() if mesh.explicit_axes == mesh.axis_names else set(jax.tree.leaves(list(map(tuple, in_specs))))

    def sharded(*operands: Any) -> Results:
        with jax.sharding.use_abstract_mesh(mesh):
            shares = [jax.sharding.reshard(one, own) for one, own in zip(operands, in_specs)]
            return jax.shard_map(function, out_specs=spec, axis_names=axes)(*shares)

    return jax.jit(sharded)(*operands)


def on_auto_axes(function: Callable[[Operands], Results], operands: Operands, specs: Any) -> Results:
    """Calls `function`, leaving it to XLA to shard what happens inside, and gives its results these specs."""
    if (mesh := _explicit_mesh(operands)) is None:
        return function(operands)

    def on_mesh(array: jax.Array) -> jax.Array:
        """Left to `auto_axes`, the gradient of an array that is on no mesh cannot be mapped over a sharded axis."""
        if not jax.typeof(array).sharding.mesh.empty:
            return array
        replicated = jax.NamedSharding(mesh, jax.P())
        return jax.lax.broadcast_in_dim(array, (1, *array.shape), range(1, array.ndim + 1), out_sharding=replicated)[0]

    def sharded(operands: Operands) -> Results:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)(operands)

    # Inside a `shard_map` that leaves Explicit axes, JAX cannot keep the residuals of `auto_axes`: recompute them.
    region = jax.checkpoint(sharded) if mesh.manual_axes else sharded
    return jax.jit(lambda operands: region(jax.tree.map(on_mesh, operands)))(operands)
