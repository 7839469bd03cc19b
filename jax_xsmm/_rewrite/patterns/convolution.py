"""Convolutions, which have no kernel: only `dtype` changes them."""

from collections.abc import Sequence

import jax

from jax_xsmm._core.arguments import FLOAT32
from jax_xsmm._ops.product.equations import rounded
from jax_xsmm._rewrite.graph import Node
from jax_xsmm._rewrite.interpreter import Replacement, Site, bind, noting, pattern
from jax_xsmm._rewrite.patterns.precision import is_narrowed

_REASON = "the kernels have no convolution"


@pattern("conv_general_dilated")
def find_convolution(node: Node, site: Site) -> Replacement | str:
    dtype = site.rewriter.dtype
    if dtype is None or not is_narrowed(node, site.rewriter):
        return _REASON

    # JAX cannot differentiate a convolution whose sums are wider than its operands.
    def function(*operands: jax.Array) -> Sequence[jax.Array]:
        with noting(_REASON):
            return bind(node, [rounded(operand.astype(FLOAT32), dtype) for operand in operands])

    return Replacement(node.inputs, node.outputs, function)
