"""Flax's nnx layers on the kernels, with the same arguments, state and initial values."""

import copy
import copyreg
import functools
import types
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from jax_xsmm import _flax
from jax_xsmm._activations import Activation
from jax_xsmm._flax_recurrent import Episodes, Recurrence, SequenceOptions, cell_reasons, with_halves
from jax_xsmm._statistics import Statistics

__all__ = ["RNN", "BatchNorm", "Bidirectional", "Linear", "accelerate"]

_Model = TypeVar("_Model")


def _value(variable: Any) -> Any:
    return None if variable is None else variable[...]


def _linear_reasons(linear: Any) -> dict[str, bool]:
    return {
        "its dot_general is custom": linear.dot_general is not jax.lax.dot_general,
        "its promote_dtype is custom": linear.promote_dtype is not promote_dtype,
        "its precision is an algorithm": _flax.is_algorithm(linear.precision),
    }


class Linear(nnx.Linear):
    """`flax.nnx.Linear`, from `[..., in_features]` to `[..., out_features]`, with an optional fused `activation`."""

    fused_activation: Activation = None  # Not `activation`, which subclasses and `set_attributes` use for their own.

    def __init__(self, in_features: int, out_features: int, *, activation: Activation = None, **arguments: Any) -> None:
        super().__init__(in_features, out_features, **arguments)
        _flax.fused(activation)  # Rejects an unknown name now.
        self.fused_activation = activation

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        kernel, bias, stock = _value(self.kernel), _value(self.bias), super().__call__
        compute = _flax.promoted(self.dtype, jnp.asarray(inputs), kernel, bias)
        product = _flax.promoted(self.preferred_element_type, compute)
        reasons = _linear_reasons(self) | {"it has an out_sharding": out_sharding is not None}
        if reason := _flax.first_reason(reasons | _flax.type_reasons([compute, product], inputs)):
            y = _flax.on_flax(self, reason, inputs, lambda: stock(inputs, out_sharding))
            return _flax.finish(y, self.fused_activation)
        out_dtype = product if bias is None else jnp.result_type(product, compute)
        return _flax.dense_layer(inputs, kernel, bias, self.fused_activation, compute, out_dtype)


class BatchNorm(nnx.BatchNorm):
    """`flax.nnx.BatchNorm`, then plus `residual`, then `activation`: all in one pass.

    `x` is `[..., C]` by default. `residual` and the result have its shape, and `mask` broadcasts to it.
    """

    fused_activation: Activation = None

    def __init__(self, num_features: int, *, activation: Activation = None, **arguments: Any) -> None:
        super().__init__(num_features, **arguments)
        _flax.fused(activation)  # Rejects an unknown name now.
        self.fused_activation = activation

    def __call__(
        self,
        x: jax.Array,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        x, stock = jnp.asarray(x), super().__call__
        mean, var, scale, bias = map(_value, (self.mean, self.var, self.scale, self.bias))
        dtype = _flax.promoted(self.dtype, x, mean, var, scale, bias)
        frozen = self.use_running_average if use_running_average is None else use_running_average
        shape = tuple(x.shape[axis] for axis in _flax.feature_axes(self.axis, x.ndim))
        reasons = _flax.epsilon_reasons(self.epsilon) | {
            "its promote_dtype is custom": self.promote_dtype is not promote_dtype,
            "use_running_average is not set": frozen is None,  # Flax has the error for that.
            "its features lie along several axes": shape != mean.shape and len(shape) > 1,
        }
        if reason := _flax.first_reason(reasons | _flax.type_reasons([dtype], x)):
            y = _flax.on_flax(self, reason, x, lambda: stock(x, use_running_average, mask=mask))
            return _flax.finish(y, self.fused_activation, residual)

        y, statistics = _flax.normalization_layer(
            self,
            x.astype(dtype),
            scale,
            bias,
            activation=self.fused_activation,
            residual=residual,
            mask=mask,
            running=Statistics(mean.astype(dtype), var.astype(dtype)) if frozen else None,
            axis_name=self.axis_name,
            out_dtype=dtype,
        )
        if not frozen:
            statistics = jax.lax.stop_gradient(statistics)
            self.mean[...] = _flax.running_average(mean, statistics.mean, statistics.count, self.momentum)
            self.var[...] = _flax.running_average(var, statistics.var, statistics.count, self.momentum)
        return y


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
        type(linear).__call__ in (nnx.Linear.__call__, Linear.__call__)
        and not any(_linear_reasons(linear).values())
        and getattr(linear, "fused_activation", None) is None
        and (linear.dtype, linear.preferred_element_type, linear.bias is not None) == (cell.dtype, None, has_bias)
    )


def _recurrence(cell: Any) -> Recurrence | str:
    """The cell's parameters, or the reason why the kernels cannot take its steps."""
    kind, *names = _CELLS.get(type(cell).__call__, (None,))
    if reason := _flax.first_reason(cell_reasons(cell, kind)):
        return reason
    inputs, recurrent = ([getattr(cell, name) for name in side] for side in names)
    biased, unbiased = (recurrent, inputs) if kind == "lstm" else (inputs, recurrent)
    if not all(_is_as_built(one, cell, side is biased) for side in (biased, unbiased) for one in side):
        return "a layer inside its cell is custom"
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


def _rnn(module: Any, inputs: Any, *, resets: Any = None, **arguments: Any) -> Any:
    _flax.check_keywords(nnx.RNN.__call__, arguments)
    options = SequenceOptions.of(module, arguments)

    def on_flax(reason: str) -> Any:
        layer, steps = module, inputs
        if resets is not None:
            layer, steps = copy.copy(module), Episodes.of(inputs, resets, module.cell.num_feature_axes, options.reverse)
            layer.cell = _EpisodicCell(module.cell)
        return _flax.on_flax(module, reason, steps, lambda: nnx.RNN.__call__(layer, steps, **arguments))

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
    if reason := _flax.first_reason(recurrence.reasons(x, arguments["initial_carry"])):
        return on_flax(reason)
    return recurrence(x, arguments["initial_carry"], arguments.get("seq_lengths"), resets, options)


class RNN(nnx.RNN):
    """`flax.nnx.RNN`, from `[..., T, C]` to `[..., T, H]`, in one native call for Flax's LSTM, GRU and simple cells.

    The call takes Flax's arguments, with carries `[..., H]` and `seq_lengths` `[...]`, and also `resets`: booleans
    `[..., T]` that are true where an episode starts. With `time_major`, T is the first axis of each sequence.
    """

    def __call__(self, inputs: jax.Array, *, resets: jax.Array | None = None, **arguments: Any) -> Any:
        return _rnn(self, inputs, resets=resets, **arguments)


class Bidirectional(nnx.Bidirectional):
    """`flax.nnx.Bidirectional` over two RNNs, Flax's or ours: by default from `[..., T, C]` to `[..., T, H1 + H2]`.

    The call takes what `RNN`'s does, `resets` included, with a pair of carries.
    """

    def __call__(self, inputs: jax.Array, *, resets: jax.Array | None = None, **arguments: Any) -> Any:
        halves: list[Any] = [self.forward_rnn, self.backward_rnn]
        halves = [functools.partial(_rnn, half) if type(half).__call__ is nnx.RNN.__call__ else half for half in halves]
        return super(Bidirectional, with_halves(self, halves, resets)).__call__(inputs, **arguments)


@functools.cache
def _accelerated_class(kind: type, pytree: bool) -> type:
    """Our layer for a stock one. A user's subclass of a stock layer gets ours put between the two."""
    for ours in (Linear, BatchNorm, RNN, Bidirectional):
        stock = ours.__bases__[0]
        if kind is stock:
            return ours
        if issubclass(kind, stock) and not issubclass(kind, ours):
            # No module holds the new class, so its metaclass tells pickle how to make it again.
            metaclass = type("Accelerated", (type(kind),), {})
            copyreg.pickle(metaclass, lambda _: (_accelerated_class, (kind, pytree)))
            return types.new_class(kind.__name__, (kind, ours), {"metaclass": metaclass, "pytree": pytree})
    return kind


def accelerate(model: _Model) -> _Model:
    """A twin of `model` whose stock `Linear`, `BatchNorm`, `RNN` and `Bidirectional` layers run on the kernels.

    The two share their Variables, so training either one trains both. `model` itself keeps its stock layers.
    """
    twin = nnx.clone(model, variables=False)
    modules = [node for _, node in nnx.iter_graph(twin) if isinstance(node, nnx.Module)]
    if not modules:
        raise TypeError(f"model must be an nnx.Module, or hold some; got {type(model).__name__}")
    for module in modules:
        pytree = not jax.tree_util.all_leaves([module])  # A subclass does not inherit `pytree=False`.
        object.__setattr__(module, "__class__", _accelerated_class(type(module), pytree))
    return twin
