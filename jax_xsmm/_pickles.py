"""The private modules that pickles of earlier versions name, each with the module that now holds its names."""

import sys

import jax_xsmm
from jax_xsmm import reference
from jax_xsmm._core import machine
from jax_xsmm._rewrite.entry import explain

_OPERATIONS = "_batch_norm", "_brgemm", "_dense", "_recurrent"
_MOVED = {
    **dict.fromkeys([*_OPERATIONS, "_kernel_layouts", "_statistics"], jax_xsmm),
    **{f"reference.{name}": reference for name in _OPERATIONS},
    "_explain": explain,
    "_rewrite.explain": explain,
    "_machine": machine,
}
sys.modules.update({f"jax_xsmm.{name}": module for name, module in _MOVED.items()})
