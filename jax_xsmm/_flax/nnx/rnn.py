"""`RNN` and `Bidirectional`."""

import copy
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_xsmm._core.arguments import present
from jax_xsmm._flax import common
from jax_xsmm._flax.nnx.linear import Linear, linear_reasons
from jax_xsmm._flax.recurrence import (
    Episodes,
    Recurrence,
    SequenceOptions,
    cell_reasons,
    with_halves,
    with_whole_lengths,
)

# Taken now, as a user may put our classes in the place of Flax's.
_STOCK_CALL, _STOCK_LINEAR_CALL = nnx.RNN.__call__, nnx.Linear.__call__

# Each cell's kind, and the names of its input and recurrent layers.
_CELLS = {
    nnx.LSTMCell.__call__: ("lstm", ("ii", "if_", "ig", "io"), ("hi", "hf", "hg", "ho")),
    nnx.OptimizedLSTMCell.__call__: ("lstm", ("dense_i",), ("dense_h",)),
    nnx.GRUCell.__call__: ("gru", ("dense_i",), ("dense_h",)),
    nnx.SimpleCell.__call__: ("rnn", ("dense_i",), ("dense_h",)),
}


def _is_as_built(linear: Any, cell: Any, has_bias: bool) -> bool:
    """Whether a layer inside a cell is what the cell's constructor made: nnx lets users replace it."""
    return (
        type(linear).__call__ in (_STOCK_LINEAR_CALL, Linear.__call__)
        and not any(linear_reasons(linear).values())
        and getattr(linear, "fused_activation", None) is None
        and (linear.dtype, linear.preferred_element_type, linear.bias is not None) == (cell.dtype, None, has_bias)
    )


def _has_other_variables(cell: Any, layers: list[Any]) -> bool:
    """A subclass that leaves the step to Flax may hold more beside the gates, such as a learned carry."""
    known = {id(variable) for layer in layers for variable in (layer.kernel, layer.bias)}
    nodes = (node for _, node in nnx.iter_graph(cell if "__call__" in vars(type(cell)) else layers))
    return any(
        isinstance(one, nnx.Variable) and not isinstance(one, nnx.RngState) and id(one) not in known for one in nodes
    )


def _recurrence(cell: Any) -> Recurrence | str:
    """The cell's parameters, or the reason why the kernels cannot take its steps."""
    kind, *names = _CELLS.get(type(cell).__call__, (None,))
    if reason := common.reason_to_stand_aside() or common.first_reason(cell_reasons(cell, kind)):
        return reason
    inputs, recurrent = ([getattr(cell, name) for name in side] for side in names)
    biased, unbiased = (recurrent, inputs) if kind == "lstm" else (inputs, recurrent)
    if not all(_is_as_built(one, cell, side is biased) for side in (biased, unbiased) for one in side):
        return "a layer inside its cell is custom"
    if _has_other_variables(cell, [*inputs, *recurrent]):
        return "its cell has other variables than Flax gives it"
    kernels = ([linear.kernel[...] for linear in side] for side in (inputs, recurrent))
    return Recurrence(cell, str(kind), next(kernels), next(kernels), [linear.bias[...] for linear in biased])


class _EpisodicCell(nnx.Module):
    """Any cell, stepping through `Episodes`."""

    def __init__(self, cell: Any) -> None:
        self.cell = cell
        self.num_feature_axes = cell.num_feature_axes

    def initialize_carry(self, *args: Any) -> Any:
        return self.cell.initialize_carry(*args)

    def __call__(self, carry: Any, inputs: Episodes) -> Any:
        return inputs.step(self.cell, carry)


def run_rnn(module: Any, inputs: Any, *, resets: Any = None, mask: Any = None, **arguments: Any) -> Any:
    common.check_keywords(_STOCK_CALL, arguments)
    flags = present(resets=resets, mask=mask)
    options, arguments = SequenceOptions.of(module, arguments), with_whole_lengths(arguments)

    def on_flax(reason: str) -> Any:
        layer, steps = module, inputs
        if flags:
            layer, steps = copy.copy(module), Episodes.of(inputs, flags, module.cell.num_feature_axes, options.reverse)
            layer.cell = _EpisodicCell(module.cell)
        return common.on_flax(module, reason, steps, lambda: _STOCK_CALL(layer, steps, **arguments))

    varies = any(isinstance(axis, int) for _, axis in module.state_axes.items())
    recurrence = "its state changes with time" if varies else _recurrence(module.cell)
    if isinstance(recurrence, str):
        return on_flax(recurrence)
    x = jnp.asarray(inputs)
    if arguments.get("initial_carry") is None:
        rngs = module.rngs if arguments.get("rngs") is None else arguments["rngs"]
        stream = rngs.carry.fork() if isinstance(rngs, nnx.Rngs) else rngs
        carry = module.cell.initialize_carry(options.step_shape(x.shape), stream)
        arguments |= {"initial_carry": carry, "rngs": stream}
    if reason := common.first_reason(recurrence.reasons(x, arguments["initial_carry"])):
        return on_flax(reason)
    return recurrence(x, arguments["initial_carry"], arguments.get("seq_lengths"), flags, options)


class RNN(nnx.RNN):
    """`flax.nnx.RNN`, from `[..., T, C]` to `[..., T, H]`, in one native call for Flax's LSTM, GRU and simple cells.

    The call takes Flax's arguments, with carries `[..., H]` and `seq_lengths` `[...]`, and also two arrays of
    booleans `[..., T]`: `resets`, true where an episode starts, and `mask`, false where a step is skipped. With
    `time_major`, T is the first axis of each sequence.
    """

    def __call__(
        self, inputs: jax.Array, *, resets: jax.Array | None = None, mask: jax.Array | None = None, **arguments: Any
    ) -> Any:
        return run_rnn(self, inputs, resets=resets, mask=mask, **arguments)


class Bidirectional(nnx.Bidirectional):
    """`flax.nnx.Bidirectional` over two RNNs, Flax's or ours: by default from `[..., T, C]` to `[..., T, H1 + H2]`.

    The call takes what `RNN`'s does, `resets` and `mask` included, with a pair of carries.
    """

    def __call__(
        self, inputs: jax.Array, *, resets: jax.Array | None = None, mask: jax.Array | None = None, **arguments: Any
    ) -> Any:
        halves: list[Any] = [self.forward_rnn, self.backward_rnn]
        halves = [functools.partial(run_rnn, half) if type(half).__call__ is _STOCK_CALL else half for half in halves]
        return super(Bidirectional, with_halves(self, halves, present(resets=resets, mask=mask))).__call__(
            inputs, **arguments
        )
