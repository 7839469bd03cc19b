"""Flax's linen layers on the kernels, with the same arguments, variables and initial values."""

from jax_xsmm._core.public import publish
from jax_xsmm._flax.linen.accelerate import accelerate
from jax_xsmm._flax.linen.batch_norm import BatchNorm
from jax_xsmm._flax.linen.bidirectional import Bidirectional
from jax_xsmm._flax.linen.conv import Conv, ConvTranspose
from jax_xsmm._flax.linen.dense import Dense
from jax_xsmm._flax.linen.rnn import RNN
from jax_xsmm._flax.linen.row_norm import GroupNorm, LayerNorm, RMSNorm
from jax_xsmm._flax.windows import avg_pool, max_pool

__all__ = [
    "RNN",
    "BatchNorm",
    "Bidirectional",
    "Conv",
    "ConvTranspose",
    "Dense",
    "GroupNorm",
    "LayerNorm",
    "RMSNorm",
    "accelerate",
    "avg_pool",
    "max_pool",
]

publish(__name__)
