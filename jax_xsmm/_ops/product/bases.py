"""What matrix products and convolutions have in common, bare and as layers."""

import abc
import dataclasses

import jax
import numpy as np

from jax_xsmm._core import activations
from jax_xsmm._core.activations import plus_bias
from jax_xsmm._core.arguments import FLOAT32, NATIVE_FLOATS, Arrays, only
from jax_xsmm._core.native_call import Spec, Specs
from jax_xsmm._core.operation import Names, Operand, Operation, Role, derivative
from jax_xsmm._core.passes import apply

_THREE = "x", "kernel", "y"


@dataclasses.dataclass(frozen=True)
class Bilinear(Operation):
    """One of `x`, `kernel` and `y` from the other two: `y` is their product, and the others are its transposes.

    So the gradients of each of the three are the other two.
    """

    result: str
    compute: np.dtype
    out_dtype: np.dtype = dataclasses.field(default=FLOAT32, kw_only=True)

    def declare(self) -> list[Operand]:
        roles = dict.fromkeys(self.factors(), Role.INPUT) | {self.result: Role.RESULT}
        return [Operand(name, role, None if name == "kernel" else 0) for name, role in roles.items()]

    def factors(self) -> tuple[str, str]:
        left, right = (name for name in _THREE if name != self.result)
        return left, right

    def is_linear_in(self, names: set[str]) -> bool:
        return len(names) <= 1

    def as_layer_pass(self, operands: Arrays, outputs: Specs) -> tuple[str, Arrays, Specs]:
        """The pass of a layer with no bias or activation that computes it, and that pass's buffers."""
        if self.result == "y":
            return "forward", operands, outputs
        factors = {derivative(name) if name == "y" else name: array for name, array in operands.items()}
        return "backward", factors, {derivative(self.result): outputs[self.result]}

    def tangents(self, kept: Arrays, moving: Arrays, outputs: Names) -> Arrays:
        unrounded = dataclasses.replace(self, out_dtype=FLOAT32)
        terms = [unrounded(**kept | {name: tangent}) for name, tangent in moving.items()]
        return {self.result: sum(terms[1:], terms[0]).astype(self.out_dtype)}

    def gradients(self, kept: Arrays, cotangents: Arrays, wanted: Names) -> Arrays:
        arrays = kept | cotangents
        return {name: dataclasses.replace(self, result=name, out_dtype=kept[name].dtype)(**arrays) for name in wanted}

    def __call__(self, **arrays: jax.Array) -> jax.Array:
        return apply(self, **{name: arrays[name] for name in self.factors()})[self.result]


@dataclasses.dataclass(frozen=True)
class FusedLayer(Operation):
    """`y = activation(product of x and kernel + bias)`. It may save `kept`, which the derivative is a function of."""

    activation: str | None
    compute: np.dtype
    out_dtype: np.dtype

    @abc.abstractmethod
    def _sums(self, operands: Arrays) -> jax.Array:
        """The product, in float32."""

    @abc.abstractmethod
    def _push_sums(self, kept: Arrays, moving: Arrays) -> jax.Array | None:
        """Its tangent. None is 0."""

    def factors(self) -> tuple[str, str]:
        return "x", "kernel"

    def is_linear_in(self, names: set[str]) -> bool:
        return self.activation is None and len(names - {"bias"}) <= 1

    def saves(self, moving: Names) -> Names:
        return () if self.activation is None else (self._kept,)

    @property
    def _kept(self) -> str:
        """The output gives the derivative, unless that needs the input or the digits that rounding took."""
        exact = not activations.KEEPS_INPUT[self.activation] and self.out_dtype == FLOAT32
        return "y" if exact or self.activation == "relu" else "kept"

    @property
    def _attributes(self) -> dict[str, int]:
        return {"activation": activations.NAMES.index(self.activation), "compute": NATIVE_FLOATS.index(self.compute)}

    @staticmethod
    def _with_float32_bias(operands: Arrays) -> Arrays:
        return operands | {name: array.astype(FLOAT32) for name, array in only(operands, "bias").items()}

    def _outputs(self, z: jax.Array, y: jax.Array) -> Arrays:
        return {"y": y.astype(self.out_dtype), "kept": z if activations.KEEPS_INPUT[self.activation] else y}

    def equations(self, operands: Arrays, outputs: Names) -> Arrays:
        z = plus_bias(self._sums(operands), operands.get("bias"))
        return self._outputs(z, activations.activate(self.activation, z))

    def tangents(self, kept: Arrays, moving: Arrays, outputs: Names) -> Arrays:
        if (dsums := self._push_sums(kept, moving)) is None:
            shape = self.shapes({"x": Spec(kept["x"].shape, FLOAT32)})["y"].shape
            dz = jax.lax.broadcast(moving["bias"].astype(FLOAT32), shape[:-1])
        else:
            dz = plus_bias(dsums, moving.get("bias"))
        return self._outputs(dz, activations.push(self.activation, kept[self._kept], dz) if self.activation else dz)
