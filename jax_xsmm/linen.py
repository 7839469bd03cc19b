"""Flax's linen layers on the kernels, with the same arguments, variables and initial values.

linen names variables after a module's class, so each class here has the name of the one that it stands in for.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core.scope import in_filter
from flax.linen.dtypes import promote_dtype
from flax.traverse_util import flatten_dict

from jax_xsmm import _flax
from jax_xsmm._activations import Activation
from jax_xsmm._flax_recurrent import Episodes, Recurrence, SequenceOptions, cell_reasons, with_halves
from jax_xsmm._statistics import Statistics

__all__ = ["RNN", "BatchNorm", "Bidirectional", "Dense", "accelerate"]

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_Stock = Callable[..., Any]  # Flax's own __call__, bound to the module.
_Shapes = dict[tuple[str, ...], tuple[int, ...]]  # Of variables, by path.


def _parameter_type(module: Any, name: str, used: bool = True) -> Any:
    """Found without creating the parameter, which Flax must do if the layer is left to it."""
    if not used:
        return None
    stored = jax.tree.leaves(module.get_variable("params", name))
    return jnp.result_type(stored[0]) if stored else module.param_dtype


def _unwrapped(method: Any) -> _Stock:
    """A bound method without linen's wrapper, which would show interceptors and captures a second call."""
    return functools.partial(inspect.unwrap(method.__func__), method.__self__)


def _fused_activation(module: "Dense | BatchNorm") -> Activation:
    for kind in type(module).__mro__ if module.activation else ():
        overrides = kind not in (Dense, BatchNorm) and "__call__" in vars(kind)
        if overrides and "activation" in {*vars(kind), *inspect.get_annotations(kind)}:
            raise TypeError(f"{kind.__name__} must rename its field `activation`, which super().__call__ applies too")
    return module.activation


def _dense(module: Any, stock: _Stock, inputs: jax.Array, *, activation: Activation = None) -> jax.Array:
    x = jnp.asarray(inputs)
    types = _parameter_type(module, "kernel"), _parameter_type(module, "bias", module.use_bias)
    compute = _flax.promoted(module.dtype, x, *types)
    reasons = {
        "its dot_general is custom": module.dot_general_cls or module.dot_general not in (None, jax.lax.dot_general),
        "its promote_dtype is custom": module.promote_dtype is not promote_dtype,
        "its precision is an algorithm": _flax.is_algorithm(module.precision),
    }
    if reason := _flax.first_reason(reasons | _flax.type_reasons([compute], inputs)):
        return _flax.finish(_flax.on_flax(module, reason, inputs, lambda: stock(inputs)), activation)
    kernel = module.param("kernel", module.kernel_init, (jnp.shape(inputs)[-1], module.features), module.param_dtype)
    bias = module.param("bias", module.bias_init, (module.features,), module.param_dtype) if module.use_bias else None
    compute = _flax.promoted(module.dtype, x, kernel, bias)  # An initializer may ignore param_dtype.
    return _flax.dense_layer(inputs, kernel, bias, activation, compute, compute)


def _batch_norm(
    module: Any,
    stock: _Stock,
    x: jax.Array,
    use_running_average: bool | None = None,
    *,
    mask: jax.Array | None = None,
    residual: jax.Array | None = None,
    activation: Activation = None,
) -> jax.Array:
    x = jnp.asarray(x)
    used = {"scale": module.use_scale, "bias": module.use_bias}
    out_dtype = _flax.promoted(module.dtype, x, *(_parameter_type(module, name, used[name]) for name in used))
    reasons = _flax.epsilon_reasons(module.epsilon)
    if reason := _flax.first_reason(reasons | _flax.type_reasons([_flax.promoted(None, x), out_dtype])):
        y = _flax.on_flax(module, reason, x, lambda: stock(x, use_running_average, mask=mask))
        return _flax.finish(y, activation, residual)

    frozen = nn.merge_param("use_running_average", module.use_running_average, use_running_average)
    shape = [x.shape[axis] for axis in _flax.feature_axes(module.axis, x.ndim)]
    stored_type = jnp.float32 if module.force_float32_reductions else module.param_dtype
    mean = module.variable("batch_stats", "mean", jnp.zeros, shape, stored_type)
    var = module.variable("batch_stats", "var", jnp.ones, shape, stored_type)
    scale, bias = (
        module.param(name, getattr(module, f"{name}_init"), shape, module.param_dtype) if used[name] else None
        for name in used
    )
    y, statistics = _flax.normalization_layer(
        module,
        x,
        scale,
        bias,
        activation=activation,
        residual=residual,
        mask=mask,
        running=Statistics(mean.value, var.value) if frozen else None,
        axis_name=None if module.is_initializing() else module.axis_name,
        out_dtype=_flax.promoted(module.dtype, x, scale, bias),  # An initializer may ignore param_dtype.
    )
    if not frozen and not module.is_initializing():
        measured_type = jnp.float32 if module.force_float32_reductions else _flax.promoted(module.dtype, x)
        for variable, new in ((mean, statistics.mean), (var, statistics.var)):
            new = new.astype(measured_type)
            variable.value = _flax.running_average(variable.value, new, statistics.count, module.momentum)
    return y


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


def _step_through_episodes(call: _Stock, args: Any, kwargs: Any, context: Any) -> Any:
    # The body of Flax's scan is intercepted too, but it records each step's carry, which must already be reset.
    if context.method_name == "__call__" and len(args) == 2 and isinstance(args[1], Episodes):
        return args[1].step(call, args[0])
    return call(*args, **kwargs)


def _rnn(module: Any, stock: _Stock, inputs: Any, *, resets: Any = None, **arguments: Any) -> Any:
    _flax.check_keywords(nn.RNN.__call__, arguments)
    cell, options = module.cell, SequenceOptions.of(module, arguments)

    def on_flax(reason: str) -> Any:
        if resets is None:
            return _flax.on_flax(module, reason, inputs, lambda: stock(inputs, **arguments))
        episodes = Episodes.of(inputs, resets, cell.num_feature_axes, options.reverse)
        with nn.intercept_methods(_step_through_episodes):
            return _flax.on_flax(module, reason, episodes, lambda: stock(episodes, **arguments))

    kind, _ = _CELLS.get(type(cell).__call__, (None, ""))
    shared = in_filter(module.variable_broadcast, "params") and not module.variable_axes
    if reason := _flax.first_reason(cell_reasons(cell, kind) | {"its variables change with time": not shared}):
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
    if reason := _flax.first_reason(recurrence.reasons(x, carry)):
        return on_flax(reason)
    return recurrence(x, carry, arguments.get("seq_lengths"), resets, options)


class Dense(nn.Dense):
    """`flax.linen.Dense`, from `[..., C]` to `[..., features]`, with an optional fused `activation`."""

    activation: Activation = None

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        return _dense(self, _unwrapped(super().__call__), inputs, activation=_fused_activation(self))


class BatchNorm(nn.BatchNorm):
    """`flax.linen.BatchNorm`, then plus `residual`, then `activation`: all in one pass.

    `x` is `[..., C]` by default. `residual` and the result have its shape, and `mask` broadcasts to it.
    """

    activation: Activation = None

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        stock, activation = _unwrapped(super().__call__), _fused_activation(self)
        return _batch_norm(self, stock, x, use_running_average, mask=mask, residual=residual, activation=activation)


class RNN(nn.RNN):
    """`flax.linen.RNN`, from `[..., T, C]` to `[..., T, H]`, in one native call for Flax's LSTM, GRU and simple cells.

    The call takes Flax's arguments, with carries `[..., H]` and `seq_lengths` `[...]`, and also `resets`: booleans
    `[..., T]` that are true where an episode starts. With `time_major`, T is the first axis of each sequence.
    """

    def __call__(self, inputs: jax.Array, *, resets: jax.Array | None = None, **arguments: Any) -> Any:
        return _rnn(self, _unwrapped(super().__call__), inputs, resets=resets, **arguments)


class Bidirectional(nn.Bidirectional):
    """`flax.linen.Bidirectional` over two RNNs, Flax's or ours: by default from `[..., T, C]` to `[..., T, H1 + H2]`.

    The call takes what `RNN`'s does, `resets` included, with a pair of carries.
    """

    def __call__(self, inputs: jax.Array, *, resets: jax.Array | None = None, **arguments: Any) -> Any:
        view = with_halves(self, (self.forward_rnn, self.backward_rnn), resets)
        with _accelerated():
            return _unwrapped(super(Bidirectional, view).__call__)(inputs, **arguments)


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    inspect.unwrap(nn.Dense.__call__): _dense,
    inspect.unwrap(nn.BatchNorm.__call__): _batch_norm,
    inspect.unwrap(nn.RNN.__call__): _rnn,
}

# Part of the key of jit's caches, so that a trace with the stock layers and one without never stand in for each other.
_accelerating = jax.make_user_context(default_value=False)


def _replace(call: _Stock, args: Any, kwargs: Any, context: Any) -> Any:
    replacement = _REPLACEMENTS.get(context.orig_method.func)
    # An interceptor that was opened later is part of `call`, and would be lost with it.
    if replacement is None or call is not context.orig_method:
        return call(*args, **kwargs)
    return replacement(context.module, call, *args, **kwargs)


@contextlib.contextmanager
def _accelerated() -> Iterator[None]:
    with nn.intercept_methods(_replace), _accelerating(True):
        yield


def accelerate(fn: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """`fn`, such as `model.apply`, with the stock `Dense`, `BatchNorm` and `RNN` layers inside it on the kernels."""
    if not callable(fn):
        raise TypeError(f"fn must be a function of linen layers, such as model.apply; got {type(fn).__name__}")

    @functools.wraps(fn, updated=())
    def accelerated(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        with _accelerated():
            return fn(*args, **kwargs)

    return accelerated
