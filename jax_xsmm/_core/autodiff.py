"""Derivatives of every order.

A forward pass that is differentiated saves what the operation asks for, and is followed by a tangent pass. Evaluated,
that is the operation's tangent rule; transposed, it is the native backward pass. So the value is computed once in
either mode. Both derivative passes are differentiated in turn through the operation's rules.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, partial_eval

from jax_xsmm._core.arguments import FLOAT32, Arrays, Shape
from jax_xsmm._core.fallback import FALLBACK
from jax_xsmm._core.operation import Names, Role
from jax_xsmm._core.passes import Backward, Forward, Pass, Tangent, backward_p, forward_p, tangent_p
from jax_xsmm._core.sharding import vary_together


def _nonzero(names: Sequence[Any], derivatives: Sequence[Any]) -> dict[Any, jax.Array]:
    pairs = zip(names, derivatives)
    return {name: one for name, one in pairs if not isinstance(one, ad.Zero) and one.dtype != jax.dtypes.float0}


def _restricted(function: Callable[..., Any], inputs: Sequence[Any], indices: Sequence[int]) -> Callable[..., Any]:
    """The function of these inputs alone."""
    return lambda *values: function(*(dict(enumerate(inputs)) | dict(zip(indices, values))).values())


def _zero_like(array: jax.Array) -> ad.Zero:
    return ad.Zero(jax.typeof(array).to_tangent_aval())


def _run_keeping(step: Forward, operands: Sequence[Any], moving: Names) -> tuple[Arrays, Arrays]:
    """The outputs, and what derivatives in these operands read."""
    read = step.operation.saves(moving)
    outputs = dataclasses.replace(step, outputs=tuple(dict.fromkeys(step.outputs + read)))
    arrays = outputs.bind(operands) if outputs.outputs else {}
    kept = {name: array for name, array in zip(step.operands, operands) if name not in step.operation.forgets()}
    return arrays, kept | {name: arrays[name] for name in read}


def _forward_jvp(operands: Sequence[Any], tangents: Sequence[Any], *, step: Forward) -> tuple[Any, Any]:
    operation, moving = step.operation, _nonzero(step.operands, tangents)
    if moving and operation.IS_COMPOSITE:
        return _jvp_by_rules(operands, tangents, step=step)
    outputs, kept = _run_keeping(step, operands, tuple(moving))

    asked = {name: outputs[name] for name in step.outputs}
    still = operation.unaffected_by(set(moving)) if moving else step.outputs
    wanted = tuple(name for name, one in asked.items() if name not in still and jnp.issubdtype(one.dtype, jnp.inexact))
    push = Tangent(operation, step.groups, tuple(kept), tuple(moving), wanted)
    pushed = dict(zip(wanted, push.bind([*kept.values(), *moving.values()]).values())) if wanted else {}
    return list(asked.values()), [pushed[name] if name in pushed else _zero_like(one) for name, one in asked.items()]


def _jvp_by_rules(inputs: Sequence[Any], tangents: Sequence[Any], *, step: Pass) -> tuple[Any, Any]:
    moving = _nonzero(range(len(inputs)), tangents)
    function = _restricted(step.by_rules, inputs, list(moving))
    return jax.jvp(function, [inputs[index] for index in moving], list(moving.values()))


def _sum_to(gradient: jax.Array, shape: Shape) -> jax.Array:
    """An operand that served several groups gets the sum of their gradients."""
    if not (shared := [axis for axis, (size, own) in enumerate(zip(gradient.shape, shape)) if size != own]):
        return gradient
    # As a product, since XLA's sum along a short outer axis takes up to a hundred times as long.
    ones = jnp.ones([gradient.shape[axis] for axis in shared], gradient.dtype)
    with jax.named_scope(FALLBACK):
        sums = jnp.tensordot(
            ones, gradient, ([*range(len(shared))], shared), precision="highest", preferred_element_type=FLOAT32
        )
    return sums.astype(gradient.dtype).reshape(shape)


def _pull_back(step: Pass, kept: Arrays, cotangents: Arrays, names: Names, inputs: Sequence[Any]) -> list[Any]:
    """The gradients of those of the named inputs that are being transposed in."""
    linear = {name: one.aval.shape for name, one in zip(names, inputs) if ad.is_undefined_primal(one)}
    if not cotangents or not linear:
        return [None] * len(names)
    operation = step.operation
    back = Backward(operation, step.groups, tuple(kept), tuple(cotangents), tuple(linear))
    arrays = vary_together([*kept.values(), *cotangents.values()])
    # What was saved has a cotangent only in a second derivative, which the kernels do not take.
    first_order = all(operation.operands[name].role is Role.RESULT for name in cotangents)
    has_kernel = operation.has_backward_kernel(tuple(linear))
    gradients = dict(zip(linear, back.bind(arrays).values() if first_order and has_kernel else back.by_rules(*arrays)))
    return [_sum_to(gradients[name], linear[name]) if name in linear else None for name in names]


def _transpose_tangent(cotangents: Sequence[Any], *inputs: Any, step: Tangent) -> list[Any]:
    kept, tangents = dict(zip(step.kept, inputs)), inputs[len(step.kept) :]
    return [None] * len(kept) + _pull_back(step, kept, _nonzero(step.wanted, cotangents), step.given, tangents)


def _require_linear(step: Pass, inputs: Sequence[Any], is_linear_in: Callable[[set[str]], bool]) -> list[Any]:
    """The inputs, with zeros for those that are being transposed in: its pullback is the same anywhere."""
    names = {name for name, one in zip(step.inputs, inputs) if ad.is_undefined_primal(one)}
    if not is_linear_in(names):
        raise TypeError(f"{step.operation.name} cannot be transposed: it is not linear in {sorted(names)}")
    return [ad.instantiate_zeros(ad.Zero(one.aval)) if ad.is_undefined_primal(one) else one for one in inputs]


def _transpose_forward(cotangents: Sequence[Any], *inputs: Any, step: Forward) -> list[Any]:
    """For other operations' rules, linear solvers and `custom_jvp` rules."""
    if step.operation.IS_COMPOSITE:  # Its parts know what they are linear in.
        return _transpose_by_rules(cotangents, inputs, step, lambda names: True)
    point = _require_linear(step, inputs, step.operation.is_linear_in)
    linear = tuple(name for name, one in zip(step.operands, inputs) if ad.is_undefined_primal(one))
    _, kept = _run_keeping(dataclasses.replace(step, outputs=()), point, linear)
    return _pull_back(step, kept, _nonzero(step.outputs, cotangents), step.operands, inputs)


def _transpose_backward(cotangents: Sequence[Any], *inputs: Any, step: Backward) -> list[Any]:
    return _transpose_by_rules(cotangents, inputs, step, lambda names: not names & set(step.kept))


def _transpose_by_rules(
    cotangents: Sequence[Any], inputs: Sequence[Any], step: Pass, is_linear_in: Callable[[set[str]], bool]
) -> list[Any]:
    point = _require_linear(step, inputs, is_linear_in)
    linear = [index for index, one in enumerate(inputs) if ad.is_undefined_primal(one)]
    transposed = jax.linear_transpose(_restricted(step.by_rules, point, linear), *(point[index] for index in linear))
    gradients = dict(zip(linear, transposed(list(map(ad.instantiate_zeros, cotangents)))))
    return [gradients.get(index) for index in range(len(inputs))]


def _split_known(trace: Any, *tracers: Any, step: Forward) -> list[Any]:
    """An output that depends only on known operands is known, as `linear_transpose` needs it to be."""
    known = {name: one for name, one in zip(step.operands, map(trace.to_jaxpr_tracer, tracers)) if one.is_known()}
    fixed = step if len(known) == len(tracers) else step.without({*step.operands} - {*known})
    parts = [
        (fixed, known.values()),
        (dataclasses.replace(step, outputs=tuple(n for n in step.outputs if n not in fixed.outputs)), tracers),
    ]
    outputs: Arrays = {}
    for part, inputs in parts:
        outputs |= zip(
            part.outputs, trace.default_process_primitive(forward_p, [*inputs], {"step": part}) if part.outputs else ()
        )
    return [outputs[name] for name in step.outputs]


partial_eval.custom_partial_eval_rules[forward_p] = _split_known
ad.primitive_jvps.update({forward_p: _forward_jvp, tangent_p: _jvp_by_rules, backward_p: _jvp_by_rules})
ad.primitive_transposes.update(
    {forward_p: _transpose_forward, tangent_p: _transpose_tangent, backward_p: _transpose_backward}
)
