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

from jax_xsmm._arguments import Arrays, Shape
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
        """The wanted operands' gradients, from the operands, what was saved, and the cotangents that are not 0."""

    def mixes_rows(self) -> bool:
        """Whether one row's results depend on the other rows."""
        return False

    def is_linear_in(self, names: set[str]) -> bool:
        """Whether it may be transposed in these operands together."""
        return False

    def saved_results(self) -> Names:
        """The results that the backward pass reads."""
        return ()

    def forgotten(self) -> Names:
        """The operands that are not kept for derivatives, because `recall` can stand in for them."""
        return ()

    def recall(self, arrays: Arrays) -> Arrays:
        """From the other operands and what was saved: values at which every derivative is the same."""
        return {}

    def __call__(self, **operands: jax.Array | None) -> Arrays:
        given = {name: array for name, array in sorted(operands.items()) if array is not None}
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
    """The mapped axis joins the rows if only they are mapped and nothing sums over them, and else the groups."""
    inputs = vary_together(inputs)  # With `spmd_axis_name`, those that are mapped vary over one more axis.
    size = next(array.shape[axis] for array, axis in zip(inputs, axes) if axis is not None)
    mapped = [array[None] if axis is None else jnp.moveaxis(array, axis, 0) for array, axis in zip(inputs, axes)]
    outputs = step.outputs([jax.ShapeDtypeStruct(array.shape[1:], array.dtype) for array in mapped])
    row_axes = {name: step.operation.row_axis(name) for name in (*step.inputs, *outputs)}
    rows = {name: axis + step.groups for name, axis in row_axes.items() if axis is not None}
    changing = {*outputs, *(name for name, axis in zip(step.inputs, axes) if axis is not None)}
    if step.operation.mixes_rows() or not changing <= rows.keys():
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


def _transpose(primitive: Primitive, cotangents: Sequence[Any], *inputs: Any, step: Pass) -> list[Any]:
    """For linear solvers and `custom_jvp` rules. A linear function's transpose is its pullback, at any point."""
    linear = [i for i, array in enumerate(inputs) if ad.is_undefined_primal(array)]
    names = {step.inputs[i] for i in linear}
    if not (names <= set(step.cotangents) if step.wanted else step.operation.is_linear_in(names)):
        raise TypeError(f"{step.operation.name} cannot be transposed: it is no plain product in {sorted(names)}")
    zeros = [ad.instantiate_zeros(ad.Zero(inputs[i].aval)) for i in linear]
    _, pullback = jax.vjp(_restricted(partial(primitive.bind, step=step), inputs, linear), *zeros)
    gradients = dict(zip(linear, pullback(list(map(ad.instantiate_zeros, cotangents)))))
    return [gradients.get(i) for i in range(len(inputs))]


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
    ad.primitive_transposes[primitive] = partial(_transpose, primitive)
    ad.primitive_jvps[primitive] = lambda inputs, tangents, step: _jvp_by_reference(
        primitive, _in_order(step.reference), inputs, tangents, step=step
    )
    return primitive


apply_p, forward_p, backward_p = _define("apply"), _define("forward"), _define("backward")


def _kept(step: Pass, operands: Sequence[jax.Array], outputs: Arrays) -> Arrays:
    """What derivatives need of a forward pass."""
    unneeded = {*step.operation.forgotten(), *step.outputs(operands)} - {*step.operation.saved_results()}
    return {name: array for name, array in (*zip(step.operands, operands), *outputs.items()) if name not in unneeded}


def _recalled(step: Pass, kept: Arrays) -> list[jax.Array]:
    arrays = kept | step.operation.recall(kept)
    return [arrays[name] for name in step.operands]


def _with_native_vjp(step: Pass, wanted: Names, shapes: Sequence[Shape]) -> Callable[..., Arrays]:
    """The forward pass, with a backward pass that gives the gradients of the wanted operands."""
    saving = dataclasses.replace(step, for_backward=True)

    def forward(*primals: Any) -> tuple[Arrays, Arrays]:
        operands = [primal.value for primal in primals]
        outputs = saving.bind(operands)
        return outputs, _kept(step, operands, outputs)

    def backward(kept: Arrays, cotangents: Arrays) -> tuple[jax.Array | None, ...]:
        saved = {name: array for name, array in kept.items() if name not in step.operands}
        given = {f"d{name}": array for name, array in cotangents.items() if not isinstance(array, SymbolicZero)}
        back = dataclasses.replace(step, saved=tuple(saved), cotangents=tuple(given), wanted=wanted)
        inputs = *_recalled(step, kept), *saved.values(), *given.values()
        gradients = back.bind(vary_together(inputs)) if given else {}
        return tuple(_sum_to(gradients.get(f"d{name}"), shape) for name, shape in zip(step.operands, shapes))

    function = jax.custom_vjp(lambda *operands: saving.bind(operands))
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function


def _sum_to(gradient: jax.Array | None, shape: Shape) -> jax.Array | None:
    """An operand that served several groups gets the sum of their gradients."""
    if gradient is None or gradient.shape == shape:
        return gradient
    return gradient.sum(np.flatnonzero(np.not_equal(gradient.shape, shape)).tolist(), keepdims=True)


def _apply_jvp(operands: Sequence[Any], tangents: Sequence[Any], *, step: Pass) -> tuple[Any, Any]:
    moving = _moving(tangents)
    function = _with_native_vjp(step, tuple(step.operands[i] for i in moving), [array.shape for array in operands])

    def results_and_outputs(*values: jax.Array) -> tuple[list[jax.Array], Arrays]:
        outputs = _restricted(function, operands, moving)(*values)
        return [outputs[name] for name in step.outputs(operands)], outputs

    results, pullback, outputs = jax.vjp(results_and_outputs, *(operands[i] for i in moving), has_aux=True)
    leaves, tree = jax.tree.flatten((_kept(step, operands, outputs), pullback))
    return results, tangent_p.bind(*leaves, *(tangents[i] for i in moving), step=step, moving=moving, tree=tree)


# The inputs of tangent_p are the leaves of what was kept and of the native pullback, and then the tangents.
def _push(*inputs: Any, step: Pass, moving: tuple[int, ...], tree: Any) -> Any:
    operands = _recalled(step, jax.tree.unflatten(tree, inputs[: -len(moving)])[0])
    tangents = [jnp.broadcast_to(tangent, operands[i].shape) for i, tangent in zip(moving, inputs[-len(moving) :])]
    return _tangents(_in_order(step.reference), operands, moving, tangents)


def _pull(cotangents: Sequence[Any], *inputs: Any, step: Pass, moving: tuple[int, ...], tree: Any) -> list[Any]:
    fixed, linear = inputs[: -len(moving)], inputs[-len(moving) :]
    gradients = jax.tree.unflatten(tree, fixed)[1](list(cotangents))
    return [None] * len(fixed) + [one if ad.is_undefined_primal(own) else None for one, own in zip(gradients, linear)]


def _tangent_types(*inputs: Any, step: Pass, moving: tuple[int, ...], tree: Any) -> list[Any]:
    kept = jax.tree.unflatten(tree, [jax.ShapeDtypeStruct(one.shape, one.dtype) for one in inputs[: -len(moving)]])[0]
    operands = jax.eval_shape(partial(_recalled, step), kept)
    return [like(inputs, spec.shape, spec.dtype) for spec in step.outputs(operands).values()]


tangent_p = Primitive("jax_xsmm_tangent")
tangent_p.multiple_results = True
tangent_p.def_impl(_push)
tangent_p.def_abstract_eval(_tangent_types)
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
