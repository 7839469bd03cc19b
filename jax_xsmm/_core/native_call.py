"""Calls of the native targets, with the rows of a batch divided among the program's devices."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_xsmm._core.arguments import BFLOAT16, FLOAT32, Arrays, Shape
from jax_xsmm._core.machine import TARGET_PREFIX


class Spec(NamedTuple):
    shape: Shape
    dtype: np.dtype


Specs = Mapping[str, Spec]


class Buffer(NamedTuple):
    row_axis: int | None
    column_axis: int | None
    reused_by: str | None


class Context(NamedTuple):
    """What only lowering knows of a call."""

    devices: int
    swapped: frozenset[tuple[str, int]]  # Operands that lie in memory with this axis, from the end, after the next.


# XLA counts no work for a foreign call, and runs a program with under 1,000 operations on the caller's thread. So a
# call that takes several times as long as handing it over is given an operand that it ignores, and that takes more
# to make.
_ASYNCHRONOUS_WORK = 1 << 25
_BALLAST = 1024


def like(operands: Sequence[Any], shape: Shape, dtype: np.dtype) -> Any:
    """The abstract value of a result: on its operands' mesh, and varying over all that they vary over."""
    widest = max(operands, key=lambda aval: (len(aval.manual_axis_type.varying), not aval.sharding.mesh.empty))
    return widest.update(shape=shape, dtype=dtype, weak_type=False, sharding=widest.sharding.update(spec=jax.P()))


def _sharding_rule(operands: Sequence[Any], results: Sequence[Any], batch_axes: int) -> str:
    """Tells XLA's partitioner that the first axes, and no others, may be split."""
    sizes = list(operands[0].shape[:batch_axes])

    def factor(index: int) -> str:
        return chr(ord("i") + index) if index < 18 else f"z_{index - 17}"

    def axes(aval: Any) -> str:
        first = len(sizes)
        sizes.extend(aval.shape[batch_axes:])
        return "[" + ", ".join(map(factor, [*range(batch_axes), *range(first, len(sizes))])) + "]"

    mapping = f"({', '.join(map(axes, operands))})->({', '.join(map(axes, results))})"
    factors = ", ".join(f"{factor(index)}={size}" for index, size in enumerate(sizes))
    return f"#sdy.op_sharding_rule<{mapping} {{{factors}}}, custom>"


def _row_major(aval: Any) -> list[int]:
    """The axes, innermost first. When jaxlib 0.10 reshapes bfloat16, it puts those of size 1 last, or else copies."""
    reorders = aval.dtype == BFLOAT16 and 0 not in aval.shape  # XLA divides by zero when it reorders an empty array.
    return sorted(reversed(range(aval.ndim)), key=lambda axis: reorders and bool(aval.shape[axis] == 1))


def _lower(
    ctx: Any, *operands: Any, target: str, attributes: tuple[Any, ...], batch_axes: int, reused: Any, **_: Any
) -> Any:
    extra = None
    if batch_axes:
        extra = {
            "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(batch_axes)}),
            "sdy.sharding_rule": mlir.ir.Attribute.parse(_sharding_rule(ctx.avals_in, ctx.avals_out, batch_axes)),
        }
    typed = {name: _typed(value) for name, value in attributes}
    layouts = list(map(_row_major, ctx.avals_in))
    sources = {result: operand for operand, result in reused}
    lowering = jax.ffi.ffi_lowering(
        TARGET_PREFIX + target,
        operand_layouts=layouts,
        result_layouts=[layouts[sources[index]] if index in sources else None for index in range(len(ctx.avals_out))],
        operand_output_aliases=dict(reused),
        extra_attributes=extra,
    )
    return lowering(ctx, *operands, **typed)


def _typed(value: Any) -> Any:
    if isinstance(value, tuple):
        return np.array(value, np.float32 if any(isinstance(one, float) for one in value) else np.int64)
    return value if isinstance(value, str) else np.float32(value) if isinstance(value, float) else np.int64(value)


_call_p = Primitive("jax_xsmm_call")
_call_p.multiple_results = True
_call_p.def_abstract_eval(lambda *operands, specs, **_: [like(operands, *spec) for spec in specs])
mlir.register_lowering(_call_p, _lower)


@dataclasses.dataclass(frozen=True)
class NativeCall:
    """Calls targets on arrays that all start with the group axes, each of its full size or of size 1.

    XLA gathers the operands of a foreign call, unless their first axis is a batch axis of them all. So with several
    devices the rows are cut into parts, which become one more group axis, and what has no rows is repeated for each.
    """

    groups: Shape
    buffers: Mapping[str, Buffer]
    work: float
    context: Context

    @property
    def _has_parts(self) -> bool:
        """One device does without their axis: XLA copies a buffer that is reshaped before it is reused."""
        return self.context.devices > 1

    @property
    def _shards_groups(self) -> bool:
        """Whether the outermost mapped axis might be sharded, as an ensemble's is."""
        return bool(self.groups) and self._parts_of(self.groups[:1]) > 1

    def _parts_of(self, sizes: Sequence[Any]) -> int:
        """The most parts that the devices and all these sizes divide into. A symbolic size is not divided."""
        known = all(isinstance(size, int) and size > 0 for size in sizes)
        return math.gcd(self.context.devices, *sizes) if sizes and known else 1

    def shape(self, array: jax.Array) -> Shape:
        return array.shape[len(self.groups) :]

    def _cut_axis(self, name: str) -> int | None:
        return self.buffers[name].row_axis if name in self.buffers else None

    def __call__(self, target: str, operands: Arrays, results: Specs, **attributes: Any) -> Arrays:
        """The results' specs leave out the group axes. Those without rows are sums over the rows."""
        arrays = self.in_parts(target, operands, results, **attributes)
        for name, (_, dtype) in results.items():
            if self._cut_axis(name) is None:
                arrays[name] = arrays[name][0] if len(arrays[name]) == 1 else arrays[name].sum(0).astype(dtype)
        return arrays

    def in_parts(self, target: str, operands: Arrays, results: Specs, **attributes: Any) -> Arrays:
        """Results without rows come stacked along a new first axis, one for each part."""
        rows = [
            self.shape(array)[axis] for name, array in operands.items() if (axis := self._cut_axis(name)) is not None
        ]
        parts = self._parts_of(rows)
        reused = [(index, self.buffers[name].reused_by) for index, name in enumerate(operands)]
        if self.work >= _ASYNCHRONOUS_WORK:
            counts = jax.lax.iota(np.int32, _BALLAST).reshape(*[1] * len(self.groups), _BALLAST)
            operands = operands | {"ballast": counts * counts}
        groups = len(self.groups) + self._has_parts
        attributes |= {"operands": ",".join(operands), "results": ",".join(results), "groups": groups}
        inputs = {name: self._split(name, array, parts) for name, array in operands.items()}
        specs = {name: self._spec_of_parts(name, *spec, parts) for name, spec in results.items()}
        types = [(array.shape, array.dtype) for array in inputs.values()]
        arrays = _call_p.bind(
            *inputs.values(),
            target=target,
            specs=tuple(specs.values()),
            reused=tuple((i, list(specs).index(name)) for i, name in reused if name and specs.get(name) == types[i]),
            attributes=tuple(attributes.items()),
            batch_axes=2 if self._shards_groups else int(parts > 1),
        )
        return {name: self._join(name, array) for name, array in zip(results, arrays)}

    def _split(self, name: str, array: jax.Array, parts: int) -> jax.Array:
        if not self._has_parts:
            return array
        if self._shards_groups:
            array = jnp.broadcast_to(array, (self.groups[0], *array.shape[1:]))
        if (axis := self._cut_axis(name)) is None or parts == 1:
            return jax.lax.broadcast(array, (parts,))
        axis += len(self.groups)
        shape = (*array.shape[:axis], parts, array.shape[axis] // parts, *array.shape[axis + 1 :])
        return jnp.moveaxis(array.reshape(shape), axis, 0)

    def _spec_of_parts(self, name: str, shape: Shape, dtype: np.dtype, parts: int) -> Spec:
        if not self._has_parts:
            return Spec((*self.groups, *shape), dtype)
        if parts > 1 and (axis := self._cut_axis(name)) is not None:
            shape = (*shape[:axis], shape[axis] // parts, *shape[axis + 1 :])
        elif parts > 1:
            dtype = FLOAT32  # Rounded only after the parts are added up.
        return Spec((parts, *self.groups, *shape), dtype)

    def _join(self, name: str, array: jax.Array) -> jax.Array:
        if (axis := self._cut_axis(name)) is None:
            return array if self._has_parts else array[None]
        if not self._has_parts:
            return array
        axis += len(self.groups)
        return array[0] if len(array) == 1 else jax.lax.collapse(jnp.moveaxis(array, 0, axis), axis, axis + 2)
