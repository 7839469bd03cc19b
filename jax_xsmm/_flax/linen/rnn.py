"""`RNN`."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core.scope import in_filter
from flax.traverse_util import flatten_dict

from jax_xsmm._core.arguments import present
from jax_xsmm._flax import common
from jax_xsmm._flax.linen.module import Stock, unwrapped
from jax_xsmm._flax.recurrence import Episodes, Recurrence, SequenceOptions, cell_reasons, with_whole_lengths

_Shapes = dict[tuple[str, ...], tuple[int, ...]]  # Of variables, by path.

_STOCK_CALL = nn.RNN.__call__  # Taken now, as a user may put our class in the place of Flax's.

# Each cell's kind, and the suffixes of its input ("i") and recurrent ("h") layers.
_CELLS = {
    nn.LSTMCell.__call__: ("lstm", "ifgo"),
    nn.OptimizedLSTMCell.__call__: ("lstm", "ifgo"),
    nn.GRUCell.__call__: ("gru", "rzn"),
    nn.SimpleCell.__call__: ("rnn", [""]),
}


def _recurrence(cell: Any, inputs: int) -> Recurrence | None:
    """None unless the variables are just the cell's own: a checkpoint may not fit, or an interceptor may add some."""
    kind, gates = _CELLS[type(cell).__call__]

    def shapes(side: str, name: str, *rows: int) -> _Shapes:
        return {("params", side + gate, name): (*rows, cell.features) for gate in gates}

    kernels, recurrent_kernels = shapes("i", "kernel", inputs), shapes("h", "kernel", cell.features)
    biases = shapes("h" if kind == "lstm" else "i", "bias")
    candidate: _Shapes = {("params", "hn", "bias"): (cell.features,)} if kind == "gru" else {}
    expected = kernels | recurrent_kernels | biases | candidate
    found = flatten_dict(nn.meta.unbox(cell.variables))
    if "__call__" not in vars(type(cell)):  # A subclass may hold more beside the gates, such as a learned carry.
        found = {path: value for path, value in found.items() if ("params", path[1], "kernel") in expected}
    if {path: getattr(value, "shape", None) for path, value in found.items()} != expected:
        return None

    def values(paths: _Shapes) -> list[jax.Array]:
        return [found[path] for path in paths]

    return Recurrence(cell, kind, values(kernels), values(recurrent_kernels), values(biases), *values(candidate))


def _step_through_episodes(call: Stock, args: Any, kwargs: Any, context: Any) -> Any:
    # The body of Flax's scan is intercepted too, but it records each step's carry, which must already be reset.
    if context.method_name == "__call__" and len(args) == 2 and isinstance(args[1], Episodes):
        return args[1].step(call, args[0])
    return call(*args, **kwargs)


def run_rnn(module: Any, stock: Stock, inputs: Any, *, resets: Any = None, mask: Any = None, **arguments: Any) -> Any:
    common.check_keywords(_STOCK_CALL, arguments)
    flags = present(resets=resets, mask=mask)
    arguments = with_whole_lengths(arguments)
    cell, options = module.cell, SequenceOptions.of(module, arguments)

    def on_flax(reason: str) -> Any:
        if not flags:
            return common.on_flax(module, reason, inputs, lambda: stock(inputs, **arguments))
        episodes = Episodes.of(inputs, flags, cell.num_feature_axes, options.reverse)
        with nn.intercept_methods(_step_through_episodes):
            return common.on_flax(module, reason, episodes, lambda: stock(episodes, **arguments))

    kind, _ = _CELLS.get(type(cell).__call__, (None, ""))
    shared = in_filter(module.variable_broadcast, "params") and not module.variable_axes
    reasons = cell_reasons(cell, kind) | {"its variables change with time": not shared}
    if reason := common.reason_to_stand_aside() or common.first_reason(reasons):
        return on_flax(reason)

    x, carry = jnp.asarray(inputs), arguments.get("initial_carry")
    step_shape = options.step_shape(x.shape)
    if carry is None:
        key = arguments.get("init_key")
        carry = cell.initialize_carry(jax.random.key(0) if key is None else key, step_shape)
    recurrence = _recurrence(cell, x.shape[-1])
    if recurrence is None and cell.is_mutable_collection("params"):
        # One step of Flax's own scan makes the parameters exactly as a whole sequence would.
        stock(jnp.zeros((1, *step_shape), x.dtype), initial_carry=carry, time_major=True)
        recurrence = _recurrence(cell, x.shape[-1])
    if recurrence is None:
        return on_flax("its cell has other variables than Flax gives it")
    if reason := common.first_reason(recurrence.reasons(x, carry)):
        return on_flax(reason)
    return recurrence(x, carry, arguments.get("seq_lengths"), flags, options)


class RNN(nn.RNN):
    """`flax.linen.RNN`, from `[..., T, C]` to `[..., T, H]`, in one native call for Flax's LSTM, GRU and simple cells.

    The call takes Flax's arguments, with carries `[..., H]` and `seq_lengths` `[...]`, and also two arrays of
    booleans `[..., T]`: `resets`, true where an episode starts, and `mask`, false where a step is skipped. With
    `time_major`, T is the first axis of each sequence.
    """

    def __call__(
        self, inputs: jax.Array, *, resets: jax.Array | None = None, mask: jax.Array | None = None, **arguments: Any
    ) -> Any:
        return run_rnn(self, unwrapped(super().__call__), inputs, resets=resets, mask=mask, **arguments)
