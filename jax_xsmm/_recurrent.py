"""The recurrent layers."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_xsmm import _activations
from jax_xsmm._activations import Activation
from jax_xsmm._arguments import FLOAT32, NATIVE_FLOATS, Arrays, native_operand, native_result
from jax_xsmm._explain import on_reference
from jax_xsmm._kernel_layouts import KernelLike
from jax_xsmm._kernel_operands import KernelOperand
from jax_xsmm._native_call import NativeCall
from jax_xsmm._primitive import Names, Operation
from jax_xsmm.reference import _recurrent as reference

# The vectors that a step of each cell records for the backward pass. A cell's position is its code in the native calls.
_RECORDED = {"lstm": 5, "gru": 5, "gru_reset_before": 4, "rnn": 1}
_SEQUENCES = ("x", "h", "c", "resets")
_PER_ROW = ("lengths", "initial_h", "initial_c", "final_h", "final_c")


@dataclasses.dataclass(frozen=True)
class Recurrent(Operation):
    cell: reference.Cell
    kernels: tuple[KernelOperand, KernelOperand]
    reverse: bool
    time_major: bool
    compute: np.dtype
    out_dtype: np.dtype

    ROW_AXES = dict.fromkeys(_PER_ROW, 0) | {"record": 1}

    @property
    def name(self) -> str:
        return self.cell.kind

    @property
    def _attributes(self) -> dict[str, int]:
        return {
            "cell": list(_RECORDED).index(self.cell.kind),
            "activation": _activations.NAMES.index(self.cell.activation),
            "compute": NATIVE_FLOATS.index(self.compute),
            "reverse": self.reverse,
            "time_major": self.time_major,
        }

    def row_axis(self, name: str) -> int | None:
        return int(self.time_major) if name.removeprefix("d") in _SEQUENCES else super().row_axis(name)

    def saved_results(self) -> Names:
        return ("h",)

    def reference(self, operands: Arrays) -> Arrays:
        kernel, recurrent_kernel = (kernel.plain(operands) for kernel in self.kernels)
        options = self.reverse, self.time_major, self.compute, self.out_dtype
        return reference.evaluate(reference.Layer(kernel, recurrent_kernel, operands, self.cell, *options))

    def forward(self, call: NativeCall, operands: Arrays, for_backward: bool) -> Arrays:
        hidden, sequence = self.kernels[1].shape[0], call.shape(operands["x"])[:2]
        steps, rows = sequence if self.time_major else sequence[::-1]
        results: dict[str, Any] = dict.fromkeys(self.cell.outputs, ((*sequence, hidden), self.out_dtype))
        results |= {f"final_{name}": ((rows, hidden), FLOAT32) for name in self.cell.states}
        if for_backward:
            results["record"] = (steps, rows, _RECORDED[self.cell.kind] * hidden), np.dtype(np.uint32)
        return call("recurrent_forward", operands, results, forget_bias=self.cell.forget_bias, **self._attributes)

    def backward(self, call: NativeCall, arrays: Arrays, wanted: Names) -> Arrays:
        read = "x", "h", "record", "initial_h", "lengths", "resets", "dh", "dc", "dfinal_h", "dfinal_c"
        operands = {name: arrays[name] for name in read if name in arrays}
        results = call.gradient_specs(arrays, [name for name in wanted if not name.endswith("kernel")])
        for kernel in self.kernels:
            operands |= kernel.for_backward(arrays)
            results |= kernel.gradient_spec(arrays, wanted)
        gradients = call("recurrent_backward", operands, results, **self._attributes)
        for kernel in self.kernels:
            gradients = kernel.encode_gradient(gradients, wanted)
        return gradients


def _evaluate(layer: reference.Layer) -> Arrays:
    if layer.compute not in NATIVE_FLOATS:
        return on_reference(layer.cell.kind, reference.evaluate, layer, layer.compute)
    inputs, hidden = layer.kernel.shape[0], layer.recurrent_kernel.shape[0]
    kernel = KernelOperand("kernel", (inputs, layer.cell.gates * hidden), layer.cell.gates)
    recurrent_kernel = KernelOperand("recurrent_kernel", (hidden, layer.cell.gates * hidden), layer.cell.gates)
    # The backward pass reads the outputs, so they must not be coarser than what the products saw.
    out_dtype = FLOAT32 if layer.compute == FLOAT32 else native_result(layer.out_dtype)
    operation = Recurrent(
        layer.cell, (kernel, recurrent_kernel), layer.reverse, layer.time_major, layer.compute, out_dtype
    )

    def rebatched(name: str, array: jax.Array, old: tuple[int, ...], new: tuple[int, ...]) -> jax.Array:
        axis = operation.row_axis(name)
        return array if axis is None else array.reshape(*array.shape[:axis], *new, *array.shape[axis + len(old) :])

    rows = (math.prod(layer.batch),)
    operands = {name: rebatched(name, array, layer.batch, rows) for name, array in layer.arrays.items()}
    for name in operands.keys() - {"lengths", "resets"}:
        operands[name] = (
            native_operand(operands[name], layer.compute) if name == "x" else operands[name].astype(FLOAT32)
        )
    operands |= kernel.encode(layer.kernel, layer.compute) | recurrent_kernel.encode(
        layer.recurrent_kernel, layer.compute
    )
    results = {name: rebatched(name, array, rows, layer.batch) for name, array in operation(**operands).items()}
    return results | {name: results[name].astype(layer.out_dtype) for name in layer.cell.outputs}


def lstm(
    x: ArrayLike,
    kernel: KernelLike,
    recurrent_kernel: KernelLike,
    bias: ArrayLike | None = None,
    *,
    forget_bias: float = 0.0,
    return_cells: bool = False,
    initial_state: tuple[ArrayLike, ArrayLike] | None = None,
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reverse: bool = False,
    time_major: bool = False,
    dtype: DTypeLike | None = None,
    out_dtype: DTypeLike | None = None,
) -> tuple[Any, tuple[jax.Array, jax.Array]]:
    """An LSTM over whole sequences, in one native call each way. The gates are ordered i, f, g, o.

    Args:
        x: `[..., T, C]`, or `[T, ..., C]` if `time_major`.
        kernel: `[C, 4*H]`, plain or packed with `gates=4`.
        recurrent_kernel: `[H, 4*H]`, likewise.
        bias: `[4*H]`.
        forget_bias: Added to the forget gate before its sigmoid.
        return_cells: Whether the outputs are the pair `(c, h)` at every step, rather than `h`.
        initial_state: The pair `(c, h)`, each `[..., H]`; zeros by default.
        lengths: Integers of the batch's shape. Past its length a row's outputs are zero and its state stays.
        resets: Booleans of `x`'s shape without C. True where an episode starts: no state crosses between it and the
            step before.
        reverse: Whether each row runs from its last valid step to its first. Outputs keep their positions.
        time_major: Whether time is the first axis of `x`, `resets` and the outputs.
        dtype: The type that operands of products are rounded to; by default the promotion of `x` and the kernels.
        out_dtype: The outputs' type; by default `dtype`.

    Returns:
        The outputs, `[..., T, H]` or `[T, ..., H]`, and the final `(c, h)`, typed as `initial_state` or else float32.
    """
    common = initial_state, lengths, resets, reverse, time_major, dtype, out_dtype
    cell = reference.lstm_cell(forget_bias, return_cells)
    return reference.run(_evaluate, reference.checked(cell, x, kernel, recurrent_kernel, {"bias": bias}, *common))


def gru(
    x: ArrayLike,
    kernel: KernelLike,
    recurrent_kernel: KernelLike,
    bias: ArrayLike | None = None,
    recurrent_bias: ArrayLike | None = None,
    *,
    reset_after: bool = True,
    initial_state: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reverse: bool = False,
    time_major: bool = False,
    dtype: DTypeLike | None = None,
    out_dtype: DTypeLike | None = None,
) -> tuple[jax.Array, jax.Array]:
    """A GRU over whole sequences, in one native call each way. The gates are ordered r, z, n.

    `x` is `[..., T, C]`, `kernel` `[C, 3*H]`, `recurrent_kernel` `[H, 3*H]`, each bias `[3*H]` and `initial_state`
    `[..., H]`. With `reset_after`, r scales the recurrent product, as in Flax and PyTorch; without, it scales the state
    before the product, as in ONNX. The other arguments are `lstm`'s.

    Returns:
        The outputs, `[..., T, H]`, and the final state, `[..., H]`.
    """
    common = initial_state, lengths, resets, reverse, time_major, dtype, out_dtype
    cell, biases = reference.gru_cell(reset_after), {"bias": bias, "recurrent_bias": recurrent_bias}
    return reference.run(_evaluate, reference.checked(cell, x, kernel, recurrent_kernel, biases, *common))


def rnn(
    x: ArrayLike,
    kernel: KernelLike,
    recurrent_kernel: KernelLike,
    bias: ArrayLike | None = None,
    *,
    activation: Activation = "tanh",
    initial_state: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reverse: bool = False,
    time_major: bool = False,
    dtype: DTypeLike | None = None,
    out_dtype: DTypeLike | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`h = activation(x_t @ kernel + h @ recurrent_kernel + bias)` over whole sequences, in one native call each way.

    `x` is `[..., T, C]`, `kernel` `[C, H]`, `recurrent_kernel` `[H, H]`, `bias` `[H]` and `initial_state` `[..., H]`.
    `activation` is any that `dense` takes. The other arguments are `lstm`'s.

    Returns:
        The outputs, `[..., T, H]`, and the final state, `[..., H]`.
    """
    common = initial_state, lengths, resets, reverse, time_major, dtype, out_dtype
    cell = reference.rnn_cell(activation)
    return reference.run(_evaluate, reference.checked(cell, x, kernel, recurrent_kernel, {"bias": bias}, *common))
