"""The type that a product is to be computed in."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_xsmm._core.arguments import FLOAT32, NATIVE_FLOATS
from jax_xsmm._core.fallback import is_algorithm
from jax_xsmm._rewrite.graph import Node
from jax_xsmm._rewrite.interpreter import Rewriter
from jax_xsmm._rewrite.polynomial import Unknown


def is_narrowed(product: Node, rewriter: Rewriter) -> bool:
    """Whether `dtype` applies to this product or convolution."""
    precision, types = product.params["precision"], {value.dtype for value in product.inputs + product.outputs}
    if rewriter.dtype is None or is_algorithm(precision) or jax.lax.Precision.HIGHEST in jax.tree.leaves(precision):
        return False
    return types <= set(NATIVE_FLOATS) and FLOAT32 in (value.dtype for value in product.inputs)


def compute_type(product: Node, rewriter: Rewriter) -> np.dtype:
    for value in product.inputs + product.outputs:
        if value.dtype not in NATIVE_FLOATS:
            raise Unknown(f"the kernels have no {value.dtype}")
    if is_algorithm(product.params["precision"]):
        raise Unknown("its precision is an algorithm")
    if rewriter.dtype is not None and is_narrowed(product, rewriter):
        return rewriter.dtype
    return jnp.promote_types(*(value.dtype for value in product.inputs))
