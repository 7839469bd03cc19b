"""What the linen and nnx layers have in common: when the kernels can stand in for Flax, and how."""

import dataclasses
import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.linen.recurrent import flip_sequences

from jax_xsmm import _activations, _arguments
from jax_xsmm._activations import Activation
from jax_xsmm._arguments import BFLOAT16, FLOAT32, NATIVE_FLOATS, static
from jax_xsmm._batch_norm import batch_norm, batch_statistics
from jax_xsmm._dense import dense
from jax_xsmm._explain import falling_back
from jax_xsmm._recurrent import gru, lstm, rnn
from jax_xsmm._statistics import Statistics, merge_across


def first_reason(reasons: dict[str, Any]) -> str | None:
    """The first reason that holds for leaving a layer to Flax."""
    return next((reason for reason, holds in reasons.items() if holds), None)


def on_flax(module: Any, reason: str, inputs: Any, stock: Callable[[], Any]) -> Any:
    return falling_back(type(module).__name__, f"stock Flax, as {reason}", inputs, stock)


def check_keywords(stock: Callable[..., Any], arguments: dict[str, Any]) -> None:
    """Rejects what Flax's own call would, for a call that passes Flax's keywords through."""
    inspect.signature(stock).bind_partial(**arguments)


def promoted(dtype: Any, *operands: Any) -> np.dtype:
    """Flax's compute type, for arrays or types that may be None."""
    common = jnp.result_type(*(one for one in operands if one is not None)) if dtype is None else dtype
    result = jax.dtypes.canonicalize_dtype(common)
    return result if dtype is not None or jnp.issubdtype(result, jnp.inexact) else FLOAT32


def type_reasons(types: Iterable[np.dtype], *inputs: Any) -> dict[str, bool]:
    complex_input = any(jnp.iscomplexobj(one) for one in inputs)
    return {f"the kernels have no {one}": one not in NATIVE_FLOATS for one in types} | {
        "its input is complex": complex_input
    }


def is_algorithm(precision: Any) -> bool:
    """XLA's CPU backend ignores a plain precision, but not a dot algorithm."""
    named = isinstance(precision, str) and precision in jax.lax.DotAlgorithmPreset.__members__
    return named or isinstance(precision, jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset)


def fused(activation: Activation) -> tuple[str | None, Callable[[jax.Array], jax.Array]]:
    """The activation for the kernels to apply, and what remains to do: any other function is applied after them."""
    if callable(activation) and not any(activation is getattr(jax.nn, str(name)) for name in _activations.NAMES[1:]):
        return None, activation
    return _activations.name_of(activation), lambda y: y


def finish(y: jax.Array, activation: Activation, residual: jax.Array | None = None) -> jax.Array:
    """The additions to Flax's layers, on top of a result of Flax's own."""
    name, remainder = fused(activation)
    if residual is not None:
        y = (y + _arguments.array("residual", residual, y.shape)).astype(y.dtype)
    return remainder(_activations.activate(name, y))


def dense_layer(
    x: Any, kernel: Any, bias: Any, activation: Activation, dtype: np.dtype, out_dtype: np.dtype
) -> jax.Array:
    name, remainder = fused(activation)
    return remainder(dense(x, kernel, bias, activation=name, dtype=dtype, out_dtype=out_dtype))


def feature_axes(axis: int | Iterable[int], rank: int) -> tuple[int, ...]:
    return tuple(sorted({one + rank if one < 0 else one for one in (axis if isinstance(axis, Iterable) else [axis])}))


def normalization_layer(
    module: Any,
    x: jax.Array,
    scale: Any,
    bias: Any,
    *,
    activation: Activation,
    residual: Any,
    mask: Any,
    running: Statistics | None,
    axis_name: Hashable,
    out_dtype: np.dtype,
) -> tuple[jax.Array, Statistics]:
    """Normalises with the running statistics if they are given, and else with the batch's."""
    x = x.astype(BFLOAT16 if x.dtype == out_dtype == BFLOAT16 else FLOAT32)
    axis, mask = feature_axes(module.axis, x.ndim), None if running else mask
    statistics = running
    if running is None and axis_name is not None:
        statistics = merge_across(batch_statistics(x, axis=axis, mask=mask), axis_name, module.axis_index_groups)
    name, remainder = fused(activation)
    options = {"residual": residual, "activation": name, "epsilon": module.epsilon, "axis": axis, "mask": mask}
    y, statistics = batch_norm(x, scale, bias, statistics=statistics, **options)
    return remainder(y.astype(out_dtype)), statistics


def running_average(old: jax.Array, new: jax.Array, count: Any, momentum: float) -> jax.Array:
    """A channel in which nothing was counted keeps its old value."""
    return jnp.where(count > 0, momentum * old + (1 - momentum) * new, old)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Episodes:
    """Inputs with their resets. It passes for an array in Flax's `RNN` and `Bidirectional`, which have no `resets`."""

    inputs: jax.Array
    resets: jax.Array
    reverse: bool = static(default=False)

    @classmethod
    def of(cls, inputs: Any, resets: Any) -> Any:
        return inputs if resets is None else cls(jnp.asarray(inputs), _arguments.array("resets", resets))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inputs.shape

    @property
    def ndim(self) -> int:
        return self.inputs.ndim

    def checked(self, feature_axes: int, reverse: bool) -> "Episodes":
        _arguments.array("resets", self.resets, self.shape[:-feature_axes])
        if self.resets.dtype != bool:
            raise TypeError(f"resets must be booleans, got {self.resets.dtype}")
        return dataclasses.replace(self, reverse=reverse)

    def step(self, cell: Callable[[Any, jax.Array], tuple[Any, Any]], carry: Any) -> tuple[Any, Any]:
        """One step of any cell, once Flax's scan has sliced this."""

        def cut(state: jax.Array) -> jax.Array:
            resets = jnp.expand_dims(self.resets, range(self.resets.ndim, state.ndim))
            return jnp.where(resets, jnp.zeros_like(state), state)

        carry, y = cell(carry if self.reverse else jax.tree.map(cut, carry), self.inputs)
        return jax.tree.map(cut, carry) if self.reverse else carry, y


class SequenceOptions(NamedTuple):
    return_carry: bool
    time_major: bool
    reverse: bool
    keep_order: bool

    @classmethod
    def of(cls, module: Any, given: dict[str, Any]) -> "SequenceOptions":
        """An argument of the call overrides the module's."""
        return cls(*(getattr(module, name) if given.get(name) is None else given[name] for name in cls._fields))

    def step_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[1:] if self.time_major else shape[:-2] + shape[-1:]


def cell_reasons(cell: Any, kind: str | None) -> dict[str, bool]:
    if kind is None:
        return {f"the kernels do not know the step of {type(cell).__name__}": True}
    if kind == "rnn":
        return {"its activation_fn is custom": fused(cell.activation_fn)[0] is None}
    return {
        "its gate_fn is custom": cell.gate_fn is not jax.nn.sigmoid,
        "its activation_fn is custom": cell.activation_fn is not jax.nn.tanh,
    }


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """One of Flax's cells, with its parameters listed gate by gate."""

    cell: Any
    kind: str
    kernels: Sequence[jax.Array]
    recurrent_kernels: Sequence[jax.Array]
    biases: Sequence[jax.Array]
    candidate_bias: jax.Array | None = None  # linen's GRU has a recurrent bias on this gate alone.

    def types(self, x: jax.Array, carry: Any) -> tuple[np.dtype, np.dtype]:
        """Of the products and of the outputs. Gated cells mix the carry into their output, and so take on its type."""
        state = jax.tree.leaves(carry)
        compute = promoted(self.cell.dtype, x, state[-1], *self.kernels, *self.recurrent_kernels, *self.biases)
        mixes = self.kind != "rnn" or self.cell.residual
        return compute, jnp.result_type(compute, state[0]) if mixes else compute

    def reasons(self, x: jax.Array, carry: Any) -> dict[str, bool]:
        types = self.types(x, carry)
        residual = self.kind == "rnn" and self.cell.residual and types[0] != FLOAT32
        return type_reasons(types, x) | {"the kernels add a residual only in float32": residual}

    def __call__(self, inputs: Any, carry: Any, lengths: Any, options: SequenceOptions) -> Any:
        x, resets = (inputs.inputs, inputs.resets) if isinstance(inputs, Episodes) else (inputs, None)
        batch, steps = options.step_shape(x.shape)[:-1], x.shape[0 if options.time_major else -2]
        if lengths is not None:
            lengths = jnp.broadcast_to(_arguments.broadcastable("seq_lengths", lengths, batch), batch)
        kernel, recurrent_kernel, bias = (
            jnp.concatenate(gates, axis=-1) for gates in (self.kernels, self.recurrent_kernels, self.biases)
        )
        common: dict[str, Any] = dict(zip(("dtype", "out_dtype"), self.types(x, carry)))
        common |= {"initial_state": carry, "lengths": lengths, "resets": resets}
        common |= {"reverse": options.reverse, "time_major": options.time_major}
        if self.kind == "lstm":
            outputs, carry = lstm(x, kernel, recurrent_kernel, bias, **common)
        elif self.kind == "gru":
            last = self.candidate_bias
            recurrent_bias = None if last is None else jnp.pad(last, (2 * last.size, 0))
            outputs, carry = gru(x, kernel, recurrent_kernel, bias, recurrent_bias, **common)
        else:
            if self.cell.residual:
                recurrent_kernel += jnp.eye(len(recurrent_kernel), dtype=FLOAT32)
            outputs, carry = rnn(x, kernel, recurrent_kernel, bias, activation=self.cell.activation_fn, **common)
        if options.reverse and not options.keep_order:
            lengths = None if lengths is None else jnp.clip(lengths.astype(int), 0, steps)
            outputs = flip_sequences(outputs, lengths, len(batch), options.time_major)
        return (carry, outputs) if options.return_carry else outputs


def array_of(inputs: Any) -> jax.Array:
    return inputs.inputs if isinstance(inputs, Episodes) else jnp.asarray(inputs)
