"""Every operation in plain JAX, at the highest precision: the specification, and what runs where the kernels do not."""

from jax_xsmm._statistics import merge_statistics
from jax_xsmm.reference._batch_norm import batch_norm, batch_statistics
from jax_xsmm.reference._brgemm import brgemm
from jax_xsmm.reference._dense import dense
from jax_xsmm.reference._recurrent import gru, lstm, rnn

__all__ = ["batch_norm", "batch_statistics", "brgemm", "dense", "gru", "lstm", "merge_statistics", "rnn"]
