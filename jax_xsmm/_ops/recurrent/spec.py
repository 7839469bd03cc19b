"""The signatures and the checks."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_xsmm._core import activations, arguments
from jax_xsmm._core.activations import Activation
from jax_xsmm._core.arguments import Arrays, static
from jax_xsmm._core.sharding import on_auto_axes, spec_of
from jax_xsmm._ops.kernels.layouts import Kernel, KernelLike, checked_kernel
from jax_xsmm._ops.recurrent import cells
from jax_xsmm._ops.recurrent.cells import Cell


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layer:
    kernel: Kernel | None  # None if x is projected already.
    recurrent_kernel: Kernel
    projection: Kernel | None
    # x, initial_c, initial_h, and the other arrays that were given, by their arguments' names. Only `accelerate` gives
    # `factors`, which are shaped like `resets` and multiply the states as they enter a step that is taken, and
    # `dropout`, `[..., 1 or gates, H]`, which multiplies the operand of the recurrent product.
    arrays: Arrays
    cell: Cell = static()
    reverse: bool = static()
    time_major: bool = static()
    compute: np.dtype = static()
    out_dtype: np.dtype = static()

    @property
    def batch(self) -> tuple[int, ...]:
        return self.arrays["x"].shape[1:-1] if self.time_major else self.arrays["x"].shape[:-2]

    @property
    def hidden(self) -> int:
        return self.recurrent_kernel.shape[1] // self.cell.gates

    def size_of(self, state: str) -> int:
        return self.hidden if state == "c" else self.recurrent_kernel.shape[0]


Evaluate = Callable[[Layer], Arrays]


def _checked(
    cell: Cell,
    x: ArrayLike,
    kernel: KernelLike | None,
    recurrent_kernel: KernelLike,
    own: dict[str, Any],
    initial_state: Any,
    lengths: ArrayLike | None,
    flags: dict[str, ArrayLike | None],
    reverse: bool,
    time_major: bool,
    dtype: DTypeLike | None,
    out_dtype: DTypeLike | None,
) -> Layer:
    x = arguments.array("x", x)
    if x.ndim < 2:
        raise ValueError(f"x must have shape {'[T, ..., C]' if time_major else '[..., T, C]'}, got {x.shape}")
    kernel = None if kernel is None else checked_kernel("kernel", kernel)
    recurrent_kernel = checked_kernel("recurrent_kernel", recurrent_kernel)
    projection = None if (given := own.pop("projection", None)) is None else checked_kernel("projection", given)
    hidden = (recurrent_kernel if projection is None else projection).shape[0]
    width = cell.gates * hidden
    if projection is None and recurrent_kernel.shape[1] != width:
        raise ValueError(f"recurrent_kernel must have shape [H, {cell.gates}*H], got {recurrent_kernel.shape}")
    if projection is not None and recurrent_kernel.shape != (expected := (projection.shape[1], width)):
        raise ValueError(
            f"recurrent_kernel must have shape {expected} for projection {projection.shape}, "
            f"got {recurrent_kernel.shape}"
        )
    if kernel is None and x.shape[-1] != width:
        raise ValueError(f"x must have {width} features, those of all gates, when kernel is None; got shape {x.shape}")
    if kernel is not None and kernel.shape != (x.shape[-1], width):
        raise ValueError(f"kernel must have shape {(x.shape[-1], width)} for x {x.shape}, got {kernel.shape}")
    kernels = {"kernel": kernel, "recurrent_kernel": recurrent_kernel, "projection": projection}
    factors = {"x": x} | {name: one for name, one in kernels.items() if one is not None}
    compute, out_dtype = arguments.layer_types(dtype, out_dtype, **factors)

    shapes = {"bias": (width,), "recurrent_bias": (width,), "peepholes": (3, hidden), "attention": x.shape[:-1]}
    arrays = arguments.present(x=x, **{name: arguments.optional(name, one, shapes[name]) for name, one in own.items()})
    layer = Layer(
        kernel, recurrent_kernel, projection, arrays, cell, bool(reverse), bool(time_major), compute, out_dtype
    )
    if initial_state is not None:
        if cell.has_c and not (isinstance(initial_state, tuple | list) and len(initial_state) == 2):
            raise TypeError(f"initial_state must be the pair (c, h), got {type(initial_state).__name__}")
        for name, state in zip(cell.states, initial_state if cell.has_c else [initial_state]):
            arrays[f"initial_{name}"] = arguments.array("initial_state", state, (*layer.batch, layer.size_of(name)))
            state_type = arguments.float_type("initial_state", arrays[f"initial_{name}"].dtype)
            arguments.require_real(state_type, **factors)
    arguments.require_real(compute, **{name: array for name, array in arrays.items() if name != "x"})
    if lengths is not None:
        arrays["lengths"] = arguments.counts("lengths", lengths, layer.batch)
    arrays.update({name: arguments.flags(name, one, x.shape[:-1]) for name, one in flags.items() if one is not None})
    return layer


def _run(evaluate: Evaluate, layer: Layer) -> tuple[Any, Any]:
    """The results as the public functions return them."""
    *axes, _ = spec_of(layer.arrays["x"])
    batch = axes[1:] if layer.time_major else axes[:-1]
    sequence = jax.P(None, *batch) if layer.time_major else jax.P(*batch)
    specs = dict.fromkeys(layer.cell.outputs, sequence)
    for name in layer.cell.states:  # A final state is sharded and typed as the initial one, so that it can be a carry.
        initial = layer.arrays.get(f"initial_{name}")
        specs[f"final_{name}"] = jax.P(*(batch if initial is None else spec_of(initial)))
    results = on_auto_axes(evaluate, layer, specs)
    final = [results[f"final_{name}"] for name in layer.cell.states]
    if "initial_h" in layer.arrays:
        final = [
            arguments.cast(value, layer.arrays[f"initial_{name}"].dtype)
            for name, value in zip(layer.cell.states, final)
        ]
    outputs = (results["c"], results["h"]) if layer.cell.return_cells else results["h"]
    return outputs, tuple(final) if layer.cell.has_c else final[0]


@dataclasses.dataclass(frozen=True)
class Functions:
    """What is public, over the native form or over the equations."""

    evaluate: Evaluate

    def lstm(
        self,
        x: ArrayLike,
        kernel: KernelLike | None,
        recurrent_kernel: KernelLike,
        bias: ArrayLike | None = None,
        *,
        forget_bias: float = 0.0,
        peepholes: ArrayLike | None = None,
        projection: KernelLike | None = None,
        return_cells: bool = False,
        initial_state: tuple[ArrayLike, ArrayLike] | None = None,
        lengths: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reverse: bool = False,
        time_major: bool = False,
        dtype: DTypeLike | None = None,
        out_dtype: DTypeLike | None = None,
    ) -> tuple[Any, tuple[jax.Array, jax.Array]]:
        """An LSTM over whole sequences. The gates are ordered i, f, g, o.

        Args:
            x: `[..., T, C]`, or `[T, ..., C]` if `time_major`.
            kernel: `[C, 4*H]`, plain or packed with `gates=4`. With None, `x` is `[..., T, 4*H]`: the product
                itself, which is not rounded to `dtype`.
            recurrent_kernel: `[H, 4*H]`, likewise.
            bias: `[4*H]`.
            forget_bias: Added to the forget gate before its sigmoid.
            peepholes: `[3, H]`, for i, f and o. Each gate's sum gains its row times `c`: the old `c` for i and f, and
                the new one for o.
            projection: `[H, P]`, plain or packed, by which `h` is multiplied. `h` and the outputs then have P features,
                and `recurrent_kernel` is `[P, 4*H]`.
            return_cells: Whether the outputs are the pair `(c, h)` at every step, rather than `h`.
            initial_state: The pair `(c, h)`, each `[..., H]`; zeros by default.
            lengths: Whole numbers of the batch's shape. Past its length a row's outputs are zero, and its state
                stays.
            resets: Booleans or numbers, of `x`'s shape without C. True or non-zero where an episode starts: no state
                crosses between it and the step before.
            mask: Likewise. Where it is false the step is skipped: the state stays, and the output is zero.
            reverse: Whether each row runs from its last valid step to its first. Outputs keep their positions.
            time_major: Whether time is the first axis of `x`, `resets`, `mask` and the outputs.
            dtype: The type that operands of products are rounded to; by default the promotion of `x` and the kernels.
            out_dtype: The outputs' type; by default `dtype`.

        Returns:
            The outputs, `[..., T, H]` or `[T, ..., H]`, and the final `(c, h)`, typed as `initial_state` or else
            float32.
        """
        common = initial_state, lengths, {"resets": resets, "mask": mask}, reverse, time_major, dtype, out_dtype
        kind = cells.Lstm if peepholes is None else cells.LstmWithPeepholes
        own = {"bias": bias, "peepholes": peepholes, "projection": projection}
        cell = kind(forget_bias=arguments.number("forget_bias", forget_bias), return_cells=bool(return_cells))
        return _run(self.evaluate, _checked(cell, x, kernel, recurrent_kernel, own, *common))

    def gru(
        self,
        x: ArrayLike,
        kernel: KernelLike | None,
        recurrent_kernel: KernelLike,
        bias: ArrayLike | None = None,
        recurrent_bias: ArrayLike | None = None,
        *,
        reset_after: bool = True,
        attention: ArrayLike | None = None,
        initial_state: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reverse: bool = False,
        time_major: bool = False,
        dtype: DTypeLike | None = None,
        out_dtype: DTypeLike | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """A GRU over whole sequences. The gates are ordered r, z, n.

        `x` is `[..., T, C]`, `kernel` `[C, 3*H]`, `recurrent_kernel` `[H, 3*H]`, each bias `[3*H]` and `initial_state`
        `[..., H]`. With `reset_after`, r scales the recurrent product, as in Flax and PyTorch; without, it scales the
        state before the product, as in ONNX. `attention`, of `x`'s shape without C, turns z into
        `(1 - attention) * z`, as in an AUGRU. The other arguments are `lstm`'s.

        Returns:
            The outputs, `[..., T, H]`, and the final state, `[..., H]`.
        """
        common = initial_state, lengths, {"resets": resets, "mask": mask}, reverse, time_major, dtype, out_dtype
        if reset_after:
            cell: Cell = cells.Gru() if attention is None else cells.GruWithAttention()
        else:
            cell = cells.GruResetBefore() if attention is None else cells.GruResetBeforeWithAttention()
        own = {"bias": bias, "recurrent_bias": recurrent_bias, "attention": attention}
        return _run(self.evaluate, _checked(cell, x, kernel, recurrent_kernel, own, *common))

    def rnn(
        self,
        x: ArrayLike,
        kernel: KernelLike | None,
        recurrent_kernel: KernelLike,
        bias: ArrayLike | None = None,
        *,
        activation: Activation = "tanh",
        initial_state: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reverse: bool = False,
        time_major: bool = False,
        dtype: DTypeLike | None = None,
        out_dtype: DTypeLike | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """`h = activation(x_t @ kernel + h @ recurrent_kernel + bias)` over whole sequences.

        `x` is `[..., T, C]`, `kernel` `[C, H]`, `recurrent_kernel` `[H, H]`, `bias` `[H]` and `initial_state`
        `[..., H]`. `activation` is any that `dense` takes. The other arguments are `lstm`'s.

        Returns:
            The outputs, `[..., T, H]`, and the final state, `[..., H]`.
        """
        common = initial_state, lengths, {"resets": resets, "mask": mask}, reverse, time_major, dtype, out_dtype
        cell = cells.Rnn(activations.name_of(activation))
        return _run(self.evaluate, _checked(cell, x, kernel, recurrent_kernel, {"bias": bias}, *common))
