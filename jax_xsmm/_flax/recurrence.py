"""What the linen and nnx recurrent layers have in common: Flax's cells on the kernels, and flags for any cell."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.linen.recurrent import flip_sequences

from jax_xsmm._core import arguments
from jax_xsmm._core.arguments import FLOAT32, Arrays, static
from jax_xsmm._flax.common import fused, precision_reasons, promoted, type_reasons
from jax_xsmm._ops.recurrent.native import gru, lstm, rnn


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Episodes:
    """Inputs with their `resets` or `mask`. It passes for an array in Flax's `RNN`, which has neither."""

    inputs: jax.Array
    flags: Arrays
    reverse: bool = static()

    @classmethod
    def of(cls, inputs: jax.Array, flags: Arrays, feature_axes: int, reverse: bool) -> "Episodes":
        checked = {name: arguments.flags(name, one, inputs.shape[:-feature_axes]) for name, one in flags.items()}
        return cls(jnp.asarray(inputs), checked, reverse)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inputs.shape

    @property
    def ndim(self) -> int:
        return self.inputs.ndim

    def step(self, cell: Callable[[Any, jax.Array], tuple[Any, Any]], carry: Any) -> tuple[Any, Any]:
        """One step of any cell, once Flax's scan has sliced this."""

        def cut(carry: Any) -> Any:
            return self._where("resets", _zeros(carry), carry) if "resets" in self.flags else carry

        old = carry if self.reverse else cut(carry)
        if "mask" in self.flags:
            new, y = cell(old, self._where("mask", self.inputs, _zeros(self.inputs)))
            new, y = self._where("mask", (new, y), (old, _zeros(y)))
        else:
            new, y = cell(old, self.inputs)
        return cut(new) if self.reverse else new, y

    def _where(self, name: str, chosen: Any, others: Any) -> Any:
        def choose(one: jax.Array, other: jax.Array) -> jax.Array:
            return jnp.where(jnp.expand_dims(self.flags[name], range(self.flags[name].ndim, one.ndim)), one, other)

        return jax.tree.map(choose, chosen, others)


def _zeros(tree: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, tree)


def with_whole_lengths(keywords: dict[str, Any]) -> dict[str, Any]:
    """Flax indexes with `seq_lengths`, so it takes no floats."""
    lengths = keywords.get("seq_lengths")
    return keywords if lengths is None else keywords | {"seq_lengths": arguments.counts("seq_lengths", lengths)}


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
        return precision_reasons() | {"its activation_fn is custom": fused(cell.activation_fn)[0] is None}
    return precision_reasons() | {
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

    def __call__(self, x: jax.Array, carry: Any, lengths: Any, flags: Arrays, options: SequenceOptions) -> Any:
        batch, steps = options.step_shape(x.shape)[:-1], x.shape[0 if options.time_major else -2]
        if lengths is not None:
            lengths = jnp.broadcast_to(arguments.broadcastable("seq_lengths", lengths, batch), batch)
        kernel, recurrent_kernel, bias = (
            jnp.concatenate(gates, axis=-1) for gates in (self.kernels, self.recurrent_kernels, self.biases)
        )
        common: dict[str, Any] = dict(zip(("dtype", "out_dtype"), self.types(x, carry)))
        common |= {"initial_state": carry, "lengths": lengths, **flags}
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
            lengths = None if lengths is None else jnp.clip(lengths, 0, steps)
            outputs = flip_sequences(outputs, lengths, len(batch), options.time_major)
        return (carry, outputs) if options.return_carry else outputs


def with_halves(module: Any, halves: Iterable[Callable[..., Any]], flags: Arrays) -> Any:
    """A shallow copy of a `Bidirectional`, on which Flax's own call runs these halves and gives them the flags."""
    forward, backward = (functools.partial(half, **flags) for half in halves)
    view = object.__new__(type(module))
    vars(view).update(vars(module), forward_rnn=forward, backward_rnn=backward)
    return view
