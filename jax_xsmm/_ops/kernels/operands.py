"""How a kernel in any layout becomes operands of an operation, and back."""

import dataclasses
import math

import jax
import numpy as np

from jax_xsmm._core.arguments import BFLOAT16, FLOAT32, NATIVE_FLOATS, Arrays, native_operand
from jax_xsmm._core.native_call import Spec, Specs
from jax_xsmm._core.operation import Operand, Role, derivative, operands_of
from jax_xsmm._ops.kernels.layouts import (
    CompressedKernel,
    Kernel,
    PackedKernel,
    from_mask,
    from_panels,
    to_panels,
    unpack,
)

_WORK_PER_UNPACKED_ELEMENT = 4


@dataclasses.dataclass(frozen=True)
class KernelOperand:
    """The kernel `name`, which is among the operands as `name`, `packed_name`, or `name_mask` and `name_values`."""

    name: str
    shape: tuple[int, int]
    gates: int = 1

    @property
    def _packed(self) -> str:
        return f"packed_{self.name}"

    def declare(self) -> list[Operand]:
        compressed = operands_of(Role.FLAGS, f"{self.name}_mask", f"{self.name}_values")
        return [Operand(self.name, Role.INPUT, column_axis=1), Operand(self._packed, Role.INPUT), *compressed]

    def encode(self, kernel: Kernel, compute: np.dtype, may_be_compressed: bool = False) -> Arrays:
        if isinstance(kernel, CompressedKernel) and may_be_compressed:
            return {f"{self.name}_mask": kernel.mask, f"{self.name}_values": kernel.values}
        # Panels are read as they lie, so they must need neither rounding nor another layout.
        readable = NATIVE_FLOATS if compute == FLOAT32 else (BFLOAT16,)
        if isinstance(kernel, PackedKernel) and kernel.dtype in readable:
            if (kernel.gates, kernel.interleave) == (self.gates, 4 // kernel.dtype.itemsize):
                return {self._packed: kernel.panels}
        return {self.name: native_operand(unpack(kernel), compute)}

    def plain(self, arrays: Arrays) -> jax.Array:
        if self._packed in arrays:
            return from_panels(arrays[self._packed], self.shape, self.gates)
        if self.name in arrays:
            return arrays[self.name]
        return from_mask(arrays[f"{self.name}_mask"], arrays[f"{self.name}_values"], self.shape)

    def unpacking_work(self, operands: Specs) -> float:
        """What `plain` costs XLA, in multiply-adds. The kernels read any layout as it lies."""
        is_encoded = self._packed in operands or f"{self.name}_mask" in operands
        return _WORK_PER_UNPACKED_ELEMENT * math.prod(self.shape) if is_encoded else 0

    def tangent(self, moving: Arrays) -> jax.Array | None:
        return self.plain(moving) if self.name in moving or self._packed in moving else None

    def for_backward(self, arrays: Arrays) -> Arrays:
        """The backward pass packs the transpose, for which panels are no help."""
        compressed = {name: arrays[name] for name in (f"{self.name}_mask", f"{self.name}_values") if name in arrays}
        return compressed or {self.name: self.plain(arrays)}

    def plain_specs(self, wanted: Specs) -> Specs:
        """The wanted gradients as the kernels write them."""
        others = dict(wanted)
        packed = others.pop(derivative(self._packed), None)
        return others | ({derivative(self.name): Spec(self.shape, packed.dtype)} if packed else {})

    def encode_gradient(self, gradients: Arrays, wanted: Specs) -> Arrays:
        """The gradients, with this kernel's in the layout that it came in."""
        if derivative(self._packed) not in wanted:
            return gradients
        plain = gradients[derivative(self.name)]
        return gradients | {derivative(self._packed): to_panels(plain, self.gates, 4 // plain.dtype.itemsize)}
