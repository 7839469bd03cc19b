"""The three primitives behind every operation, and the passes that are their one parameter."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.export
import jax.numpy as jnp
from jax.extend.core import Primitive

from jax_xsmm._core.arguments import Arrays, Shape, only
from jax_xsmm._core.machine import always_native
from jax_xsmm._core.native_call import Context, NativeCall, Spec, Specs, like
from jax_xsmm._core.operation import Names, Operation, Role, derivative
from jax_xsmm._core.sharding import vary_together


def _define(name: str) -> Primitive:
    primitive = Primitive(f"jax_xsmm_{name}")
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *inputs, step: [like(inputs, *spec) for spec in step.specs(inputs).values()])
    return primitive


forward_p, backward_p, tangent_p = PRIMITIVES = _define("forward"), _define("backward"), _define("tangent")


@dataclasses.dataclass(frozen=True)
class Pass(abc.ABC):
    """An operation's value or one of its derivatives, as a function of given arrays."""

    PRIMITIVE: ClassVar[Primitive]

    operation: Operation
    groups: int  # Leading axes, from vmap, of every array. An input may have size 1 there, to serve every group.

    def __str__(self) -> str:
        return f"{self.operation}({', '.join(self.inputs)})"

    @property
    def title(self) -> str:
        return self.operation.name

    @property
    @abc.abstractmethod
    def inputs(self) -> Names: ...

    @abc.abstractmethod
    def _member_specs(self, inputs: Specs) -> Specs:
        """Of one group's outputs."""

    @abc.abstractmethod
    def _member(self, arrays: Arrays) -> Arrays:
        """One group's outputs, by the operation's rules."""

    def group_shape(self, inputs: Sequence[Any]) -> Shape:
        return jnp.broadcast_shapes(*(array.shape[: self.groups] for array in inputs)) if self.groups else ()

    def members(self, inputs: Sequence[Any]) -> Specs:
        return {name: Spec(array.shape[self.groups :], array.dtype) for name, array in zip(self.inputs, inputs)}

    def specs(self, inputs: Sequence[Any]) -> Specs:
        """Of the outputs, in order."""
        groups = self.group_shape(inputs)
        return {
            name: Spec(groups + shape, dtype)
            for name, (shape, dtype) in self._member_specs(self.members(inputs)).items()
        }

    def work(self, inputs: Sequence[Any]) -> float:
        """Of the forward pass over all groups. A symbolic size counts as large."""
        if any(jax.export.is_symbolic_dim(size) for array in inputs for size in array.shape):
            return math.inf
        return math.prod(self.group_shape(inputs)) * self.operation.work(self.members(inputs))

    def multiply_adds(self, inputs: Sequence[Any]) -> float:
        return math.prod(self.group_shape(inputs)) * self.operation.multiply_adds(self.members(inputs))

    def reason_to_leave(self, inputs: Sequence[Any], devices: int) -> str | None:
        """Why XLA does better than a foreign call. Only lowering may ask: `vmap` can still enlarge the call."""
        if always_native.value or (work := self.work(inputs)) == math.inf:
            return None
        if work < self.operation.least_work:
            return "too small to pay for a foreign call"
        # A foreign call would gather it, if it is sharded. On Auto axes, nothing shows whether it is.
        if devices > 1 and self.operation.has_large_kernel(self.members(inputs)):
            return "on several devices, its kernel is larger than its input and output"
        return None

    def bind(self, inputs: Sequence[Any]) -> Arrays:
        return dict(zip(self.specs(inputs), self.PRIMITIVE.bind(*inputs, step=self)))

    def by_rules(self, *inputs: jax.Array) -> list[jax.Array]:
        """The outputs from the operation's rules, which are plain JAX and other operations."""
        specs = self._member_specs(self.members(inputs))

        def member(*arrays: jax.Array) -> list[jax.Array]:
            outputs = self._member(dict(zip(self.inputs, arrays)))
            filled = [outputs[name] if name in outputs else jnp.zeros(*spec) for name, spec in specs.items()]
            return vary_together([*filled, *arrays])[: len(filled)]

        return _over_groups(member, self.groups, inputs)

    def _call(self, inputs: Sequence[jax.Array], context: Context) -> tuple[NativeCall, Arrays, Specs]:
        work = self.work(inputs) / self.operation.speedup(self.members(inputs))
        call = NativeCall(self.group_shape(inputs), self.operation.buffers, work, context)
        return call, dict(zip(self.inputs, inputs)), self._member_specs(self.members(inputs))


def _over_groups(function: Callable[..., list[jax.Array]], groups: int, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    if not groups:
        return function(*inputs)
    shared = [array.shape[0] == 1 for array in inputs]
    mapped = jax.vmap(
        lambda *members: _over_groups(function, groups - 1, members),
        tuple(None if one else 0 for one in shared),
        axis_size=1 if all(shared) else None,
    )
    return mapped(*(array[0] if one else array for array, one in zip(inputs, shared)))


@dataclasses.dataclass(frozen=True)
class Forward(Pass):
    PRIMITIVE = forward_p

    operands: Names
    outputs: Names

    @property
    def inputs(self) -> Names:
        return self.operands

    def _member_specs(self, inputs: Specs) -> Specs:
        return only(self.operation.shapes(inputs), *self.outputs)

    def _member(self, arrays: Arrays) -> Arrays:
        return self.operation.equations(arrays, self.outputs)

    def without(self, names: set[str]) -> "Forward":
        """The pass that gives those of the outputs that depend on none of these operands."""
        outputs = tuple(name for name in self.outputs if name in self.operation.unaffected_by(names))
        return dataclasses.replace(self, operands=tuple(n for n in self.operands if n not in names), outputs=outputs)

    def natively(self, *inputs: jax.Array, context: Context) -> list[jax.Array]:
        call, arrays, specs = self._call(inputs, context)
        declared, shapes = self.operation.operands, self.operation.shapes(self.members(inputs))
        required = (name for name in shapes if declared[name].role is Role.RESULT and not declared[name].optional)
        outputs = self.operation.forward(call, arrays, only(shapes, *required, *specs))
        return [outputs[name] for name in specs]


@dataclasses.dataclass(frozen=True)
class _Derivative(Pass):
    """A linear map from the derivatives of some arrays to those of others."""

    kept: Names  # Operands and outputs of the forward pass.
    given: Names
    wanted: Names

    @property
    def title(self) -> str:
        return f"{self.operation.name} {type(self).__name__.lower()}"

    @functools.cached_property
    def inputs(self) -> Names:
        return (*self.kept, *map(derivative, self.given))

    def multiply_adds(self, inputs: Sequence[Any]) -> float:
        moving = self.given if isinstance(self, Tangent) else self.wanted
        return super().multiply_adds(inputs) * self.operation.derivative_cost(moving)

    def _apply(self, rule: Callable[[Arrays, Arrays, Names], Arrays], arrays: Arrays) -> Arrays:
        kept, given = (
            {name: arrays[name] for name in self.kept},
            {name: arrays[derivative(name)] for name in self.given},
        )
        return {derivative(name): array for name, array in rule(kept, given, self.wanted).items()}


@dataclasses.dataclass(frozen=True)
class Tangent(_Derivative):
    PRIMITIVE = tangent_p

    def _member_specs(self, inputs: Specs) -> Specs:
        shapes = self.operation.shapes({**only(inputs, *self.kept), **self.operation.recall(inputs)})
        return {derivative(name): shapes[name] for name in self.wanted}

    def _member(self, arrays: Arrays) -> Arrays:
        return self._apply(self.operation.tangents, arrays)


@dataclasses.dataclass(frozen=True)
class Backward(_Derivative):
    """Each group gets gradients of its own, also of the operands that the groups share."""

    PRIMITIVE = backward_p

    def _member_specs(self, inputs: Specs) -> Specs:
        operands = {**inputs, **self.operation.recall(inputs)}
        return {derivative(name): operands[name] for name in self.wanted}

    def _member(self, arrays: Arrays) -> Arrays:
        return self._apply(self.operation.gradients, arrays)

    def reason_to_leave(self, inputs: Sequence[Any], devices: int) -> str | None:
        """What was kept has the size of the forward pass, however many cotangents there are."""
        return super().reason_to_leave(inputs[: len(self.kept)] if self.operation.RECOMPUTES else inputs, devices)

    def natively(self, *inputs: jax.Array, context: Context) -> list[jax.Array]:
        call, arrays, specs = self._call(inputs, context)
        gradients = self.operation.backward(call, arrays, specs)
        return [gradients[name] for name in specs]


def apply(operation: Operation, **operands: jax.Array | None) -> Arrays:
    """The operation's results, for the operands that are not None."""
    given = {name: array for name, array in sorted(operands.items()) if array is not None}
    shapes = operation.shapes({name: Spec(array.shape, array.dtype) for name, array in given.items()})
    results = tuple(name for name in shapes if operation.operands[name].role is Role.RESULT)
    return Forward(operation, 0, tuple(given), results).bind(vary_together(list(given.values())))
