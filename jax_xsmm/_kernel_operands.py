"""How a kernel in any layout becomes operands of an operation, and back."""

import dataclasses

import jax
import numpy as np

from jax_xsmm._arguments import BFLOAT16, FLOAT32, NATIVE_FLOATS, Arrays, native_operand
from jax_xsmm._kernel_layouts import CompressedKernel, Kernel, PackedKernel, from_mask, from_panels, to_panels, unpack


@dataclasses.dataclass(frozen=True)
class KernelOperand:
    """The kernel `name`, which is among the operands as `name`, `packed_name`, or `name_mask` and `name_values`."""

    name: str
    shape: tuple[int, int]
    gates: int = 1

    @property
    def _packed(self) -> str:
        return f"packed_{self.name}"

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

    def for_backward(self, arrays: Arrays) -> Arrays:
        """The backward pass packs the transpose, for which panels are no help."""
        compressed = {name: arrays[name] for name in (f"{self.name}_mask", f"{self.name}_values") if name in arrays}
        return compressed or {self.name: self.plain(arrays)}

    def gradient_spec(self, arrays: Arrays, wanted: tuple[str, ...]) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        return {
            f"d{self.name}": (self.shape, arrays[name].dtype) for name in (self.name, self._packed) if name in wanted
        }

    def encode_gradient(self, gradients: Arrays, wanted: tuple[str, ...]) -> Arrays:
        """The gradients, with this kernel's in the layout that it came in."""
        if self._packed not in wanted:
            return gradients
        others = dict(gradients)
        plain = others.pop(f"d{self.name}")
        return others | {f"d{self._packed}": to_panels(plain, self.gates, 4 // plain.dtype.itemsize)}
