"""The recurrent layers: their arguments, their cells and the loop over time."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_xsmm import _activations, _arguments
from jax_xsmm._activations import Activation
from jax_xsmm._arguments import Arrays, static
from jax_xsmm._kernel_layouts import Kernel, KernelLike, checked_kernel, unpack
from jax_xsmm._sharding import on_auto_axes, spec_of, vary_together
from jax_xsmm.reference._arithmetic import product

GATES = {"lstm": 4, "gru": 3, "gru_reset_before": 3, "rnn": 1}


@dataclasses.dataclass(frozen=True)
class Cell:
    kind: str
    activation: str | None = None
    forget_bias: float = 0.0
    return_cells: bool = False

    @property
    def gates(self) -> int:
        return GATES[self.kind]

    @property
    def states(self) -> tuple[str, ...]:
        return ("c", "h") if self.kind == "lstm" else ("h",)

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("c", "h") if self.return_cells else ("h",)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layer:
    kernel: Kernel
    recurrent_kernel: Kernel
    arrays: Arrays  # x, and those given of bias, recurrent_bias, initial_c, initial_h, lengths and resets.
    cell: Cell = static()
    reverse: bool = static()
    time_major: bool = static()
    compute: np.dtype = static()
    out_dtype: np.dtype = static()

    @property
    def batch(self) -> tuple[int, ...]:
        return self.arrays["x"].shape[1:-1] if self.time_major else self.arrays["x"].shape[:-2]


def lstm_cell(forget_bias: float, return_cells: bool) -> Cell:
    return Cell("lstm", forget_bias=_arguments.number("forget_bias", forget_bias), return_cells=bool(return_cells))


def gru_cell(reset_after: bool) -> Cell:
    return Cell("gru" if reset_after else "gru_reset_before")


def rnn_cell(activation: Activation) -> Cell:
    return Cell("rnn", _activations.name_of(activation))


def checked(
    cell: Cell,
    x: ArrayLike,
    kernel: KernelLike,
    recurrent_kernel: KernelLike,
    biases: dict[str, ArrayLike | None],
    initial_state: Any,
    lengths: ArrayLike | None,
    resets: ArrayLike | None,
    reverse: bool,
    time_major: bool,
    dtype: DTypeLike | None,
    out_dtype: DTypeLike | None,
) -> Layer:
    x = _arguments.array("x", x)
    if x.ndim < 2:
        raise ValueError(f"x must have shape {'[T, ..., C]' if time_major else '[..., T, C]'}, got {x.shape}")
    kernel, recurrent_kernel = checked_kernel("kernel", kernel), checked_kernel("recurrent_kernel", recurrent_kernel)
    hidden = recurrent_kernel.shape[0]
    width = cell.gates * hidden
    if recurrent_kernel.shape[1] != width:
        raise ValueError(f"recurrent_kernel must have shape [H, {cell.gates}*H], got {recurrent_kernel.shape}")
    if kernel.shape != (x.shape[-1], width):
        raise ValueError(f"kernel must have shape {(x.shape[-1], width)} for x {x.shape}, got {kernel.shape}")
    compute, out_dtype = _arguments.layer_types(dtype, out_dtype, x=x, kernel=kernel, recurrent_kernel=recurrent_kernel)

    arrays = _arguments.present(x=x, **{name: _arguments.optional(name, b, (width,)) for name, b in biases.items()})
    layer = Layer(kernel, recurrent_kernel, arrays, cell, bool(reverse), bool(time_major), compute, out_dtype)
    if initial_state is not None:
        if cell.kind == "lstm" and not (isinstance(initial_state, tuple | list) and len(initial_state) == 2):
            raise TypeError(f"initial_state must be the pair (c, h), got {type(initial_state).__name__}")
        for name, state in zip(cell.states, initial_state if cell.kind == "lstm" else [initial_state]):
            arrays[f"initial_{name}"] = _arguments.array("initial_state", state, (*layer.batch, hidden))
            state_type = _arguments.float_type("initial_state", arrays[f"initial_{name}"].dtype)
            _arguments.require_real(state_type, x=x, kernel=kernel, recurrent_kernel=recurrent_kernel)
    _arguments.require_real(compute, **{name: array for name, array in arrays.items() if name != "x"})
    if lengths is not None:
        arrays["lengths"] = _arguments.array("lengths", lengths, layer.batch)
        if not jnp.issubdtype(arrays["lengths"].dtype, jnp.integer):
            raise TypeError(f"lengths must be integers, got {arrays['lengths'].dtype}")
        arrays["lengths"] = _arguments.saturated_int32(arrays["lengths"])
    if resets is not None:
        arrays["resets"] = _arguments.array("resets", resets, x.shape[:-1])
        if arrays["resets"].dtype != bool:
            raise TypeError(f"resets must be booleans, got {arrays['resets'].dtype}")
    return layer


def _step(layer: Layer, recurrent_kernel: jax.Array, bias: jax.Array | None, a: jax.Array, state: Arrays) -> Arrays:
    cell, h, sigmoid = layer.cell, state["h"], jax.nn.sigmoid
    b = _plus(product(h, recurrent_kernel, layer.compute), bias)
    if cell.kind == "rnn":
        return {"h": _activations.activate(cell.activation, a + b)}
    if cell.kind == "lstm":
        i, f, g, o = jnp.split(a + b, 4, axis=-1)
        c = sigmoid(f + cell.forget_bias) * state["c"] + sigmoid(i) * jnp.tanh(g)
        return {"c": c, "h": sigmoid(o) * jnp.tanh(c)}
    (a_r, a_z, a_n), (b_r, b_z, b_n) = jnp.split(a, 3, axis=-1), jnp.split(b, 3, axis=-1)
    r, z = sigmoid(a_r + b_r), sigmoid(a_z + b_z)
    if cell.kind == "gru":
        n = jnp.tanh(a_n + r * b_n)
    else:
        gated = _plus(product(r * h, recurrent_kernel, layer.compute), bias)
        n = jnp.tanh(a_n + jnp.split(gated, 3, axis=-1)[2])
    return {"h": (1 - z) * n + z * h}


def _plus(sums: jax.Array, bias: jax.Array | None) -> jax.Array:
    return sums if bias is None else sums + jax.lax.broadcast_to_rank(bias.astype(sums.dtype), sums.ndim)


def evaluate(layer: Layer) -> Arrays:
    """Each state at every step (`h`, and `c` if asked for), and after the last (`final_h`, `final_c`)."""
    arrays, time_axis = layer.arrays, 0 if layer.time_major else -2
    x = jnp.moveaxis(arrays["x"], time_axis, 0)
    valid = jax.lax.broadcasted_iota(np.int32, (*x.shape[:-1], 1), 0) < (
        arrays["lengths"][None, ..., None] if "lengths" in arrays else x.shape[0]
    )
    resets = valid & (jnp.moveaxis(arrays["resets"][..., None], time_axis, 0) if "resets" in arrays else False)
    a = _plus(product(jnp.where(valid, x, 0), unpack(layer.kernel), layer.compute), arrays.get("bias"))
    # Widened outside the loop, so that their gradients are summed over time in the wide type.
    recurrent_kernel = unpack(layer.recurrent_kernel).astype(a.dtype)
    recurrent_bias = arrays["recurrent_bias"].astype(a.dtype) if "recurrent_bias" in arrays else None

    def step(state: Arrays, inputs: tuple[jax.Array, ...]) -> tuple[Arrays, Arrays]:
        a, valid, reset = inputs
        before, after = (False, reset) if layer.reverse else (reset, False)
        entering = {name: jnp.where(before | ~valid, 0, value) for name, value in state.items()}
        new = _step(layer, recurrent_kernel, recurrent_bias, a, entering)
        shown = {name: jnp.where(valid, new[name], 0) for name in layer.cell.outputs}
        return {name: jnp.where(valid, jnp.where(after, 0, new[name]), state[name]) for name in new}, shown

    # Under shard_map, scan demands that the carry varies as a step's result does.
    zeros = jnp.zeros((*layer.batch, recurrent_kernel.shape[0]), a.dtype)
    zeros = vary_together([zeros, a, recurrent_kernel, *arrays.values()])[0]
    initial = {name: zeros + arrays.get(f"initial_{name}", zeros).astype(a.dtype) for name in layer.cell.states}
    final, shown = jax.lax.scan(step, initial, (a, valid, resets), reverse=layer.reverse)
    outputs = {name: jnp.moveaxis(value, 0, time_axis).astype(layer.out_dtype) for name, value in shown.items()}
    return outputs | {f"final_{name}": value for name, value in final.items()}


def run(implementation: Callable[[Layer], Arrays], layer: Layer) -> tuple[Any, Any]:
    """The results of `evaluate`, or of its native twin, as the public functions return them."""
    *axes, _ = spec_of(layer.arrays["x"])
    batch = axes[1:] if layer.time_major else axes[:-1]
    sequence = jax.P(None, *batch) if layer.time_major else jax.P(*batch)
    specs = dict.fromkeys(layer.cell.outputs, sequence)
    for name in layer.cell.states:  # A final state is sharded and typed as the initial one, so that it can be a carry.
        initial = layer.arrays.get(f"initial_{name}")
        specs[f"final_{name}"] = jax.P(*(batch if initial is None else spec_of(initial)))
    results = on_auto_axes(implementation, layer, specs)
    final = [results[f"final_{name}"] for name in layer.cell.states]
    if "initial_h" in layer.arrays:
        final = [value.astype(layer.arrays[f"initial_{name}"].dtype) for name, value in zip(layer.cell.states, final)]
    outputs = (results["c"], results["h"]) if layer.cell.return_cells else results["h"]
    return outputs, tuple(final) if layer.cell.kind == "lstm" else final[0]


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
    """`jax_xsmm.lstm` in plain JAX: `[..., T, C]` gives outputs `[..., T, H]` and the state `(c, h)`."""
    common = initial_state, lengths, resets, reverse, time_major, dtype, out_dtype
    layer = checked(lstm_cell(forget_bias, return_cells), x, kernel, recurrent_kernel, {"bias": bias}, *common)
    return run(evaluate, layer)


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
    """`jax_xsmm.gru` in plain JAX: `[..., T, C]` gives outputs `[..., T, H]` and the state `[..., H]`."""
    common = initial_state, lengths, resets, reverse, time_major, dtype, out_dtype
    biases = {"bias": bias, "recurrent_bias": recurrent_bias}
    layer = checked(gru_cell(reset_after), x, kernel, recurrent_kernel, biases, *common)
    return run(evaluate, layer)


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
    """`jax_xsmm.rnn` in plain JAX: `[..., T, C]` gives outputs `[..., T, H]` and the state `[..., H]`."""
    common = initial_state, lengths, resets, reverse, time_major, dtype, out_dtype
    layer = checked(rnn_cell(activation), x, kernel, recurrent_kernel, {"bias": bias}, *common)
    return run(evaluate, layer)
