"""The primitives behind every operation, and all their rules.

`apply_p` is outermost, so that `vmap` folds into the kernel's own batch before anything is differentiated. Its
derivative is a `custom_vjp` over `forward_p` and `backward_p`, reached through `tangent_p`, which is the reference's
derivative when evaluated and the native backward pass when transposed. Higher derivatives use the reference.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_xsmm._arguments import Arrays
from jax_xsmm._native_call import NativeCall, like
from jax_xsmm._sharding import vary_together

Names = tuple[str, ...]


class Operation(abc.ABC):
    """A function from named arrays to named arrays. Its options are the fields of a frozen dataclass.

    The gradient of `name`, whether coming in or going out, is called `dname`. In `forward` and `backward` every array
    starts with the call's group axes; in `reference` none does.
    """

    # Of each array that has rows: independent examples, of which there may as well be more.
    ROW_AXES: ClassVar[Mapping[str, int]] = {}

    def row_axis(self, name: str) -> int | None:
        return self.ROW_AXES.get(name, self.ROW_AXES.get(name.removeprefix("d")))

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @abc.abstractmethod
    def reference(self, operands: Arrays) -> Arrays: ...

    @abc.abstractmethod
    def forward(self, call: NativeCall, operands: Arrays, for_backward: bool) -> Arrays:
        """The results and, if asked, what else the backward pass needs."""

    @abc.abstractmethod
    def backward(self, call: NativeCall, arrays: Arrays, wanted: Names) -> Arrays:
        """The gradients of the wanted operands, from all operands, what was saved, and the cotangents that are not 0."""

    def saved_results(self) -> Names:
        """The results that the backward pass reads."""
        return ()

    def __call__(self, **operands: jax.Array | None) -> Arrays:
        given = {name: array for name, array in operands.items() if array is not None}
        return Pass(self, tuple(given)).bind(vary_together(list(given.values())))


@dataclasses.dataclass(frozen=True)
class Pass:
    """An operation, forward or backward, over given operands: the one parameter of the primitives."""

    operation: Operation
    operands: Names
    groups: int = 0  # Leading axes, from vmap, of every input.
    for_backward: bool = False
    # In a backward pass only: its inputs after the operands, and the operands whose gradients it gives.
    saved: Names = ()
    cotangents: Names = ()
    wanted: Names = ()

    def __str__(self) -> str:
        return f"{self.operation}({', '.join(self.inputs)})"

    @property
    def inputs(self) -> Names:
        return self.operands + self.saved + self.cotangents

    def bind(self, inputs: Sequence[Any]) -> Arrays:
        primitive = backward_p if self.wanted else forward_p if self.for_backward else apply_p
        return dict(zip(self.outputs(inputs), primitive.bind(*inputs, step=self)))

    def outputs(self, inputs: Sequence[Any]) -> dict[str, jax.ShapeDtypeStruct]:
        """In the order of the primitive's results."""
        return _outputs(self, tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in inputs))

    def native(self, *inputs: jax.Array, devices: int = 1) -> Arrays:
        groups = jnp.broadcast_shapes(*(array.shape[: self.groups] for array in inputs))
        call, arrays = NativeCall(groups, self.operation.row_axis, devices), dict(zip(self.inputs, inputs))
        if self.wanted:
            return self.operation.backward(call, arrays, self.wanted)
        return self.operation.forward(call, arrays, self.for_backward)

    def reference(self, *inputs: jax.Array) -> Arrays:
        """What `native` gives, except that what is saved for the backward pass is zeros: it is not read."""
        if self.groups:
            shared = [array.shape[0] == 1 for array in inputs]
            axes = tuple(None if one else 0 for one in shared)
            inner = dataclasses.replace(self, groups=self.groups - 1).reference
            members = [array[0] if one else array for array, one in zip(inputs, shared)]
            return jax.vmap(inner, axes, axis_size=1 if all(shared) else None)(*members)
        arrays = dict(zip(self.inputs, inputs))
        operands = {name: arrays[name] for name in self.operands}
        if not self.wanted:
            blanks = {name: jnp.zeros(spec.shape, spec.dtype) for name, spec in self.outputs(inputs).items()}
            return blanks | self.operation.reference(operands)

        def moved(wanted: Arrays) -> Arrays:
            results = self.operation.reference(operands | wanted)
            return {name: results[name.removeprefix("d")] for name in self.cotangents}

        results, pullback = jax.vjp(moved, {name: operands[name] for name in self.wanted})
        (gradients,) = pullback({name: arrays[name] for name in results})
        return {f"d{name}": gradient for name, gradient in gradients.items()}


@functools.lru_cache(maxsize=4096)
def _outputs(step: Pass, inputs: tuple[jax.ShapeDtypeStruct, ...]) -> dict[str, jax.ShapeDtypeStruct]:
    return dict(sorted(jax.eval_shape(step.native, *inputs).items()))


def _in_order(function: Callable[..., Arrays]) -> Callable[..., list[jax.Array]]:
    return lambda *inputs: [array for _, array in sorted(function(*inputs).items())]


def _lower_native(ctx: Any, *inputs: Any, step: Pass) -> Any:
    devices = getattr(ctx.module_context.axis_context, "num_devices", 1)  # Absent inside shard_map.
    return mlir.lower_fun(_in_order(partial(step.native, devices=devices)))(ctx, *inputs)


def _lower_reference(ctx: Any, *inputs: Any, step: Pass) -> Any:
    return mlir.lower_fun(_in_order(step.reference))(ctx, *inputs)


def _batch(inputs: Sequence[jax.Array], axes: Sequence[int | None], *, step: Pass) -> tuple[list[jax.Array], list[int]]:
    """Folds the mapped axis into the rows if only they are mapped and nothing sums over them. Else it is a group axis."""
    size = next(array.shape[axis] for array, axis in zip(inputs, axes) if axis is not None)
    mapped = [array[None] if axis is None else jnp.moveaxis(array, axis, 0) for array, axis in zip(inputs, axes)]
    outputs = step.outputs([jax.ShapeDtypeStruct(array.shape[1:], array.dtype) for array in mapped])
    row_axes = {name: step.operation.row_axis(name) for name in (*step.inputs, *outputs)}
    rows = {name: axis + step.groups for name, axis in row_axes.items() if axis is not None}
    if not rows.keys() >= {*outputs, *(name for name, axis in zip(step.inputs, axes) if axis is not None)}:
        return list(dataclasses.replace(step, groups=step.groups + 1).bind(mapped).values()), [0] * len(outputs)

    def fold(name: str, array: jax.Array) -> jax.Array:
        if name not in rows:
            return array[0]
        full = jnp.moveaxis(jnp.broadcast_to(array, (size, *array.shape[1:])), 0, rows[name])
        return jax.lax.collapse(full, rows[name], rows[name] + 2)

    def unfold(name: str, array: jax.Array) -> jax.Array:
        return array.reshape(*outputs[name].shape[: rows[name]], size, *outputs[name].shape[rows[name] :])

    folded = step.bind(list(map(fold, step.inputs, mapped)))
    return list(map(unfold, folded, folded.values())), [rows[name] for name in folded]


def _moving(tangents: Sequence[Any]) -> tuple[int, ...]:
    return tuple(i for i, t in enumerate(tangents) if not isinstance(t, ad.Zero) and t.dtype != jax.dtypes.float0)


def _restricted(function: Callable[..., Any], inputs: Sequence[Any], moving: Sequence[int]) -> Callable[..., Any]:
    """The function of its moving inputs alone."""
    return lambda *values: function(*(dict(enumerate(inputs)) | dict(zip(moving, values))).values())


def _tangents(
    function: Callable[..., Any], inputs: Sequence[Any], moving: Sequence[int], tangents: Sequence[Any]
) -> Any:
    return jax.jvp(_restricted(function, inputs, moving), [inputs[i] for i in moving], list(tangents))[1]


def _jvp_by_reference(
    primitive: Primitive,
    reference: Callable[..., Any],
    inputs: Sequence[Any],
    tangents: Sequence[Any],
    **parameters: Any,
) -> tuple[Any, Any]:
    moving = _moving(tangents)
    pushed = _tangents(reference, inputs, moving, [tangents[i] for i in moving])
    return primitive.bind(*inputs, **parameters), pushed


def _define(name: str) -> Primitive:
    primitive = Primitive(f"jax_xsmm_{name}")
    primitive.multiple_results = True
    compiled = jax.jit(primitive.bind, static_argnames="step")

    def run_eagerly(*inputs: jax.Array, step: Pass) -> Any:
        with jax.disable_jit(False):
            return compiled(*inputs, step=step)

    primitive.def_impl(run_eagerly)
    primitive.def_abstract_eval(
        lambda *inputs, step: [like(inputs, spec.shape, spec.dtype) for spec in step.outputs(inputs).values()]
    )
    mlir.register_lowering(primitive, _lower_reference)
    mlir.register_lowering(primitive, _lower_native, platform="cpu")
    batching.primitive_batchers[primitive] = _batch
    ad.primitive_jvps[primitive] = lambda inputs, tangents, step: _jvp_by_reference(
        primitive, _in_order(step.reference), inputs, tangents, step=step
    )
    return primitive


apply_p, forward_p, backward_p = _define("apply"), _define("forward"), _define("backward")


def _with_native_vjp(step: Pass, wanted: Names) -> Callable[..., Arrays]:
    """The operation, with a backward pass that gives the gradients of the wanted operands."""

    def forward(*primals: Any) -> tuple[Arrays, tuple[list[jax.Array], Arrays]]:
        operands = [primal.value for primal in primals]
        saved = dataclasses.replace(step, for_backward=True).bind(operands)
        results = {name: saved.pop(name) for name in step.outputs(operands)}
        return results, (operands, saved | {name: results[name] for name in step.operation.saved_results()})

    def backward(residuals: tuple[list[jax.Array], Arrays], cotangents: Arrays) -> tuple[jax.Array | None, ...]:
        operands, saved = residuals
        given = {f"d{name}": array for name, array in cotangents.items() if not isinstance(array, SymbolicZero)}
        back = dataclasses.replace(step, saved=tuple(saved), cotangents=tuple(given), wanted=wanted)
        gradients = back.bind(vary_together([*operands, *saved.values(), *given.values()])) if given else {}
        return tuple(_sum_to(gradients.get(f"d{name}"), operand) for name, operand in zip(step.operands, operands))

    function = jax.custom_vjp(lambda *operands: step.bind(operands))
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function


def _sum_to(gradient: jax.Array | None, operand: jax.Array) -> jax.Array | None:
    """An operand that served several groups gets the sum of their gradients."""
    if gradient is None or gradient.shape == operand.shape:
        return gradient
    return gradient.sum(np.flatnonzero(np.not_equal(gradient.shape, operand.shape)).tolist(), keepdims=True)


def _apply_jvp(operands: Sequence[Any], tangents: Sequence[Any], *, step: Pass) -> tuple[Any, Any]:
    moving = _moving(tangents)
    function = _in_order(_with_native_vjp(step, tuple(step.operands[i] for i in moving)))
    results, pullback = jax.vjp(_restricted(function, operands, moving), *(operands[i] for i in moving))
    leaves, tree = jax.tree.flatten(pullback)
    inputs = *operands, *leaves, *(tangents[i] for i in moving)
    return results, tangent_p.bind(*inputs, step=step, moving=moving, pullback=tree)


# The inputs of tangent_p are the operands, the leaves of the native pullback, and the moving operands' tangents.
def _push(*inputs: Any, step: Pass, moving: tuple[int, ...], pullback: Any) -> Any:
    return _tangents(_in_order(step.reference), inputs[: len(step.operands)], moving, inputs[-len(moving) :])


def _pull(cotangents: Sequence[Any], *inputs: Any, step: Pass, moving: tuple[int, ...], pullback: Any) -> list[Any]:
    native = jax.tree.unflatten(pullback, inputs[len(step.operands) : -len(moving)])
    gradients = native(list(map(ad.instantiate_zeros, cotangents)))
    linear = inputs[-len(moving) :]
    fixed = [None] * (len(inputs) - len(moving))
    return fixed + [gradient if ad.is_undefined_primal(one) else None for gradient, one in zip(gradients, linear)]


tangent_p = Primitive("jax_xsmm_tangent")
tangent_p.multiple_results = True
tangent_p.def_impl(_push)
tangent_p.def_abstract_eval(
    lambda *inputs, step, **_: apply_p.abstract_eval(*inputs[: len(step.operands)], step=step)[0]
)
mlir.register_lowering(tangent_p, mlir.lower_fun(_push))
ad.primitive_jvps[apply_p] = _apply_jvp
ad.primitive_transposes[tangent_p] = _pull
ad.primitive_jvps[tangent_p] = lambda inputs, tangents, **parameters: _jvp_by_reference(
    tangent_p, partial(_push, **parameters), inputs, tangents, **parameters
)


def _batch_tangent(inputs: Sequence[Any], axes: Sequence[int | None], **parameters: Any) -> tuple[Any, list[int]]:
    tangents = jax.vmap(partial(_push, **parameters), tuple(axes))(*inputs)
    return tangents, [0] * len(tangents)


batching.primitive_batchers[tangent_p] = _batch_tangent
