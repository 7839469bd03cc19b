"""Fast dense, batch-norm and recurrent layers for JAX on CPUs."""

import pkgutil

# Python started in a checkout imports this folder, and must still find the extension that was installed from it.
__path__ = pkgutil.extend_path(__path__, __name__)

from jax_xsmm._version import __version__

# isort: split
from jax_xsmm import reference
from jax_xsmm._batch_norm import batch_norm, batch_statistics
from jax_xsmm._brgemm import brgemm
from jax_xsmm._dense import dense
from jax_xsmm._explain import explain
from jax_xsmm._kernel_layouts import CompressedKernel, PackedKernel, compress, pack, unpack
from jax_xsmm._machine import cpu_info, export_checks
from jax_xsmm._recurrent import gru, lstm, rnn
from jax_xsmm._statistics import Statistics, merge_statistics

__all__ = [
    "CompressedKernel",
    "PackedKernel",
    "Statistics",
    "__version__",
    "batch_norm",
    "batch_statistics",
    "brgemm",
    "compress",
    "cpu_info",
    "dense",
    "explain",
    "export_checks",
    "gru",
    "lstm",
    "merge_statistics",
    "pack",
    "reference",
    "rnn",
    "unpack",
]
