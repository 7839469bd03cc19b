"""The type that a product is to be computed in. It applies to those that XLA keeps, too."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_xsmm._core.arguments import FLOAT32, NATIVE_FLOATS
from jax_xsmm._core.fallback import is_algorithm
from jax_xsmm._ops.product.equations import rounded
from jax_xsmm._rewrite.program.graph import Node, bind
from jax_xsmm._rewrite.program.interpreter import Rewriter
from jax_xsmm._rewrite.program.offers import Declined, Replacement, Site


def is_narrowed(product: Node, rewriter: Rewriter) -> bool:
    """Whether `dtype` applies to this product or convolution."""
    precision, types = product.params["precision"], {value.dtype for value in product.inputs + product.outputs}
    if rewriter.dtype is None or is_algorithm(precision) or jax.lax.Precision.HIGHEST in jax.tree.leaves(precision):
        return False
    return types <= set(NATIVE_FLOATS) and FLOAT32 in (value.dtype for value in product.inputs)


def compute_type(product: Node, rewriter: Rewriter) -> np.dtype:
    for value in product.inputs + product.outputs:
        if value.dtype not in NATIVE_FLOATS:
            raise Declined(f"the kernels have no {value.dtype}")
    if is_algorithm(product.params["precision"]):
        raise Declined("its precision is an algorithm")
    if rewriter.dtype is not None and is_narrowed(product, rewriter):
        return rewriter.dtype
    return jnp.promote_types(*(value.dtype for value in product.inputs))


def _narrow_type(product: Node, site: Site) -> np.dtype:
    if site.rewriter.dtype is None or not is_narrowed(product, site.rewriter):
        raise Declined("no narrower type is asked of it")
    return site.rewriter.dtype


def narrow_product(node: Node, site: Site) -> Replacement:
    """`x @ kernel`, under `accelerate(dtype=jnp.bfloat16)`"""
    dtype = _narrow_type(node, site)

    def function(*operands: jax.Array) -> Sequence[jax.Array]:
        (sums,) = bind(node, [jnp.astype(operand, dtype) for operand in operands], preferred_element_type=FLOAT32)
        return [sums.astype(node.outputs[0].dtype)]

    return Replacement(node.inputs, node.outputs, function)


def narrow_convolution(node: Node, site: Site) -> Replacement:
    """`lax.conv(x, kernel, ...)`, likewise. JAX cannot differentiate one whose sums are wider than its operands."""
    dtype = _narrow_type(node, site)

    def function(*operands: jax.Array) -> Sequence[jax.Array]:
        return bind(node, [rounded(operand.astype(FLOAT32), dtype) for operand in operands])

    return Replacement(node.inputs, node.outputs, function)
