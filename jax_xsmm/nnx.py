"""Flax's nnx layers on the kernels, with the same arguments, state and initial values."""

from jax_xsmm._core.public import publish
from jax_xsmm._flax.nnx.accelerate import _accelerated_class, accelerate
from jax_xsmm._flax.nnx.batch_norm import BatchNorm
from jax_xsmm._flax.nnx.conv import Conv, ConvTranspose
from jax_xsmm._flax.nnx.linear import Linear
from jax_xsmm._flax.nnx.rnn import RNN, Bidirectional
from jax_xsmm._flax.nnx.row_norm import GroupNorm, LayerNorm, RMSNorm
from jax_xsmm._flax.windows import avg_pool, max_pool

__all__ = [
    "RNN",
    "BatchNorm",
    "Bidirectional",
    "Conv",
    "ConvTranspose",
    "GroupNorm",
    "LayerNorm",
    "Linear",
    "RMSNorm",
    "accelerate",
    "avg_pool",
    "max_pool",
]

publish(__name__)
_accelerated_class.__module__ = __name__  # Pickles of accelerated subclasses name it.
