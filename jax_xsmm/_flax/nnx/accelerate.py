"""Stock layers on the kernels, by a change of class."""

import copyreg
import functools
import types
from typing import TypeVar

import jax
from flax import nnx

from jax_xsmm._flax.nnx.batch_norm import BatchNorm
from jax_xsmm._flax.nnx.conv import Conv, ConvTranspose
from jax_xsmm._flax.nnx.linear import Linear
from jax_xsmm._flax.nnx.rnn import RNN, Bidirectional
from jax_xsmm._flax.nnx.row_norm import GroupNorm, LayerNorm, RMSNorm

_Model = TypeVar("_Model")


@functools.cache
def _accelerated_class(kind: type, pytree: bool) -> type:
    """Our layer for a stock one. A user's subclass of a stock layer gets ours put between the two."""
    for ours in (Linear, Conv, ConvTranspose, BatchNorm, LayerNorm, RMSNorm, GroupNorm, RNN, Bidirectional):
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
    """A twin of `model` whose stock linear, convolutional, norm and RNN layers run on the kernels.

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
