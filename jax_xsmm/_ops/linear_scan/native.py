"""The recurrence as an operation: one native call each way. Its arrays are `[examples, steps, width]`, and real."""

import dataclasses
import math

import jax
import jax.export
import jax.numpy as jnp
import numpy as np

from jax_xsmm._core.arguments import FLOAT32, NATIVE_FLOATS, Arrays, cast, native_operand, only, total
from jax_xsmm._core.fallback import on_reference
from jax_xsmm._core.native_call import NativeCall, Specs
from jax_xsmm._core.operation import Names, Operand, Operation, Role, operands_of
from jax_xsmm._core.passes import apply
from jax_xsmm._core.public import public_function
from jax_xsmm._ops.linear_scan import equations, pairs, spec

COMPLEX64 = np.dtype(np.complex64)
TYPES = (*NATIVE_FLOATS, COMPLEX64)

_WORK_PER_ELEMENT = 64
_NARROWEST = 8  # Numbers in a step. With fewer, the examples are laid side by side to fill the lanes.


@dataclasses.dataclass(frozen=True)
class LinearScan(Operation):
    """`a` has all steps, or else one and the type float32. `initial` is float32 too, and has no axis for steps."""

    reverse: bool
    has_pairs: bool
    clears: bool

    @property
    def name(self) -> str:
        return "linear_scan"

    def declare(self) -> list[Operand]:
        return [*operands_of(Role.INPUT, "a", "b", "initial", row_axis=0), Operand("h", Role.RESULT, row_axis=0)]

    def shapes(self, operands: Specs) -> Specs:
        return {"h": operands["b"]}

    def work(self, operands: Specs) -> float:
        return _WORK_PER_ELEMENT * math.prod(operands["b" if "b" in operands else "h"].shape)

    def speedup(self, operands: Specs) -> float:
        return 2

    def features(self, operands: Specs) -> Names:
        return ("complex",) * self.has_pairs

    def saves(self, moving: Names) -> Names:
        return ("h",)

    def forgets(self) -> Names:
        return ("b",)

    def recall(self, inputs: Specs) -> Specs:
        return {"b": inputs["h"]}

    def is_linear_in(self, names: set[str]) -> bool:
        return "a" not in names

    def _times(self, a: jax.Array, x: jax.Array) -> jax.Array:
        return pairs.product(a, x) if self.has_pairs else a * x

    def _cleared(self, a: jax.Array, x: jax.Array) -> jax.Array:
        """Where it is finite it must stay, as the decay's derivative."""
        if not self.clears:
            return x
        return jnp.where((pairs.is_zero(a) if self.has_pairs else a == 0) & ~jnp.isfinite(x), 0, x)

    def _conjugate(self, x: jax.Array) -> jax.Array:
        return pairs.conjugate(x) if self.has_pairs else x

    def _delayed(self, sequence: jax.Array, first: jax.Array | None) -> jax.Array:
        """At each step, what the step before had."""
        first = jnp.zeros((len(sequence), sequence.shape[2]), FLOAT32) if first is None else first
        both = jnp.concatenate(
            [cast(one, FLOAT32) for one in (first[:, None], sequence)][:: -1 if self.reverse else 1], 1
        )
        return both[:, 1:] if self.reverse else both[:, :-1]

    def equations(self, operands: Arrays, outputs: Names) -> Arrays:
        a, b, initial = operands["a"], operands["b"], operands["initial"][:, None] if "initial" in operands else None
        recurrence = spec.Recurrence(a, b, initial, 1, self.reverse, b.dtype)
        return {"h": equations.run(recurrence, lambda a, h: self._times(a, self._cleared(a, h)))}

    def tangents(self, kept: Arrays, moving: Arrays, outputs: Names) -> Arrays:
        a, h, drive = kept["a"], kept["h"], cast(moving["b"], FLOAT32) if "b" in moving else None
        if "a" in moving:
            began = self._cleared(a, self._delayed(h, kept.get("initial")))
            drive = total(drive, self._times(cast(moving["a"], FLOAT32), began))
        drive = jnp.zeros_like(h, FLOAT32) if drive is None else drive
        return {"h": cast(apply(self, a=a, b=drive, initial=moving.get("initial"))["h"], h.dtype)}

    def gradients(self, kept: Arrays, cotangents: Arrays, wanted: Names) -> Arrays:
        """The same recurrence, the other way."""
        back, a, h = dataclasses.replace(self, reverse=not self.reverse), self._conjugate(kept["a"]), kept["h"]
        later = a if a.shape[1] == 1 else back._delayed(a, None)
        db = apply(back, a=later, b=cast(cotangents["h"], FLOAT32))["h"]
        da = self._times(self._conjugate(self._cleared(a, self._delayed(h, kept.get("initial")))), db)
        first = np.s_[:, -1:] if self.reverse else np.s_[:, :1]
        dinitial = self._times(cast(a[first], FLOAT32), db[first])
        if self.clears:
            dinitial = jnp.where(pairs.is_zero(a[first]) if self.has_pairs else a[first] == 0, 0, dinitial)
        found = {"a": da.sum(1, keepdims=True) if a.shape[1] == 1 else cast(da, a.dtype), "b": cast(db, h.dtype)}
        return only(found | {"initial": dinitial.sum(1)}, *wanted)

    @property
    def _attributes(self) -> dict[str, int]:
        return {"reverse": self.reverse, "pairs": self.has_pairs, "clears": self.clears}

    def forward(self, call: NativeCall, operands: Arrays, outputs: Specs) -> Arrays:
        return call("linear_scan_forward", operands, outputs, **self._attributes)

    def backward(self, call: NativeCall, arrays: Arrays, wanted: Specs) -> Arrays:
        operands = only(arrays, "a", "dh", *(("h", "initial") if "da" in wanted else ()))
        return call("linear_scan_backward", operands, wanted, **self._attributes)


def of_reals(recurrence: spec.Recurrence, has_pairs: bool) -> jax.Array:
    """With pairs, time is not the last axis, and every array has that axis whole."""
    axis, shape = recurrence.axis, recurrence.b.shape
    examples, width = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    if examples != 1 and not jax.export.is_symbolic_dim(width) and width < _NARROWEST:
        moved = jax.tree.map(lambda array: jnp.moveaxis(array, axis, 0), recurrence)
        return jnp.moveaxis(of_reals(dataclasses.replace(moved, axis=0), has_pairs), 0, axis)

    def flat(array: jax.Array, dtype: np.dtype) -> jax.Array:
        steps = array.shape[axis]
        return jnp.broadcast_to(cast(array, dtype), (*shape[:axis], steps, *shape[axis + 1 :])).reshape(
            examples, steps, width
        )

    a = recurrence.a
    (h,) = apply(
        LinearScan(recurrence.reverse, has_pairs, recurrence.clears),
        a=flat(a, FLOAT32 if a.shape[axis] == 1 else native_operand(a, FLOAT32).dtype),
        b=flat(recurrence.b, recurrence.dtype),
        initial=None if recurrence.initial is None else flat(recurrence.initial, FLOAT32)[:, 0],
    ).values()
    return h.reshape(shape)


def evaluate(recurrence: spec.Recurrence) -> jax.Array:
    if recurrence.dtype not in TYPES:
        return on_reference("linear_scan", equations.evaluate, recurrence, f"the kernels have no {recurrence.dtype}")
    if recurrence.dtype != COMPLEX64:
        return of_reals(recurrence, has_pairs=False)
    reals = jax.tree.map(lambda array: pairs.to_pairs(array[..., None]), recurrence)
    return pairs.from_pairs(of_reals(dataclasses.replace(reals, dtype=FLOAT32), has_pairs=True))[..., 0]


linear_scan = public_function(spec.Functions(evaluate).linear_scan)
