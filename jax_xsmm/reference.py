"""Every operation in plain JAX, at the highest precision: the specification, and what runs where the kernels do not."""

from jax_xsmm._core.public import publish
from jax_xsmm._ops.attention.equations import dot_product_attention
from jax_xsmm._ops.batch_norm.equations import batch_norm, batch_statistics
from jax_xsmm._ops.batch_norm.statistics import merge_statistics
from jax_xsmm._ops.brgemm.equations import brgemm
from jax_xsmm._ops.conv.equations import conv
from jax_xsmm._ops.dense.equations import dense
from jax_xsmm._ops.linear_scan.equations import linear_scan
from jax_xsmm._ops.pool.equations import avg_pool, max_pool
from jax_xsmm._ops.recurrent.equations import gru, lstm, rnn
from jax_xsmm._ops.row_norm.equations import group_norm, layer_norm, rms_norm
from jax_xsmm._ops.selective_scan.equations import selective_scan

__all__ = [
    "avg_pool",
    "batch_norm",
    "batch_statistics",
    "brgemm",
    "conv",
    "dense",
    "dot_product_attention",
    "group_norm",
    "gru",
    "layer_norm",
    "linear_scan",
    "lstm",
    "max_pool",
    "merge_statistics",
    "rms_norm",
    "rnn",
    "selective_scan",
]

publish(__name__)
