"""Stock layers on the kernels, through an interceptor."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import flax.linen as nn
import jax

from jax_xsmm._flax.linen.batch_norm import run_batch_norm
from jax_xsmm._flax.linen.conv import run_conv
from jax_xsmm._flax.linen.dense import run_dense
from jax_xsmm._flax.linen.module import Stock
from jax_xsmm._flax.linen.rnn import run_rnn
from jax_xsmm._flax.linen.row_norm import run_row_norm

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    inspect.unwrap(nn.Dense.__call__): run_dense,
    inspect.unwrap(nn.Conv.__call__): run_conv,
    inspect.unwrap(nn.ConvTranspose.__call__): run_conv,
    inspect.unwrap(nn.BatchNorm.__call__): run_batch_norm,
    inspect.unwrap(nn.LayerNorm.__call__): run_row_norm,
    inspect.unwrap(nn.RMSNorm.__call__): run_row_norm,
    inspect.unwrap(nn.GroupNorm.__call__): run_row_norm,
    inspect.unwrap(nn.RNN.__call__): run_rnn,
}

# Part of the key of jit's caches, so that a trace with the stock layers and one without never stand in for each other.
_switch = jax.make_user_context(default_value=False)


def _replace(call: Stock, args: Any, kwargs: Any, context: Any) -> Any:
    replacement = _REPLACEMENTS.get(context.orig_method.func)
    # An interceptor that was opened later is part of `call`, and would be lost with it.
    if replacement is None or call is not context.orig_method:
        return call(*args, **kwargs)
    return replacement(context.module, call, *args, **kwargs)


@contextlib.contextmanager
def accelerating() -> Iterator[None]:
    with nn.intercept_methods(_replace), _switch(True):
        yield


def accelerate(fn: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """`fn`, such as `model.apply`, with its stock dense, convolutional, norm and RNN layers on the kernels."""
    if not callable(fn):
        raise TypeError(f"fn must be a function of linen layers, such as model.apply; got {type(fn).__name__}")

    @functools.wraps(fn, updated=())
    def accelerated(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        with accelerating():
            return fn(*args, **kwargs)

    return accelerated
