"""Fast attention, dense, convolutional, normalisation and recurrent layers for JAX on CPUs."""

# ruff: noqa: E402
import pkgutil

# Python started in a checkout imports this folder, and must still find the extension that was installed from it.
__path__ = pkgutil.extend_path(__path__, __name__)

from jax_xsmm import _command

_command.start_any_script()

from jax_xsmm._version import __version__

# isort: split
from jax_xsmm import _pickles, reference  # noqa: F401
from jax_xsmm._core.machine import cpu_info, export_checks
from jax_xsmm._core.memory import keep_memory
from jax_xsmm._core.public import publish
from jax_xsmm._ops.attention.native import dot_product_attention
from jax_xsmm._ops.batch_norm.native import batch_norm, batch_statistics
from jax_xsmm._ops.batch_norm.statistics import Statistics, merge_statistics
from jax_xsmm._ops.brgemm.native import brgemm
from jax_xsmm._ops.conv.native import conv
from jax_xsmm._ops.dense.native import dense
from jax_xsmm._ops.kernels.layouts import CompressedKernel, PackedKernel, compress, pack, unpack
from jax_xsmm._ops.linear_scan.native import linear_scan
from jax_xsmm._ops.pool.native import avg_pool, max_pool
from jax_xsmm._ops.recurrent.native import gru, lstm, rnn
from jax_xsmm._ops.row_norm.native import group_norm, layer_norm, rms_norm
from jax_xsmm._ops.selective_scan.native import selective_scan
from jax_xsmm._rewrite.entry.accelerate import accelerate
from jax_xsmm._rewrite.entry.explain import explain
from jax_xsmm._rewrite.entry.profile import profile
from jax_xsmm._rewrite.entry.switch.enable import disable, enable

__all__ = [
    "CompressedKernel",
    "PackedKernel",
    "Statistics",
    "__version__",
    "accelerate",
    "avg_pool",
    "batch_norm",
    "batch_statistics",
    "brgemm",
    "compress",
    "conv",
    "cpu_info",
    "dense",
    "disable",
    "dot_product_attention",
    "enable",
    "explain",
    "export_checks",
    "group_norm",
    "gru",
    "keep_memory",
    "layer_norm",
    "linear_scan",
    "lstm",
    "max_pool",
    "merge_statistics",
    "pack",
    "profile",
    "reference",
    "rms_norm",
    "rnn",
    "selective_scan",
    "unpack",
]

publish(__name__)
