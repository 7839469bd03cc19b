"""The layer in plain JAX."""

import jax

from jax_xsmm._core.public import public_function
from jax_xsmm._ops.dense import spec
from jax_xsmm._ops.kernels.layouts import unpack
from jax_xsmm._ops.product import equations as product


def evaluate(layer: spec.Layer) -> jax.Array:
    return layer.epilogue(product.multiply(layer.x, unpack(layer.kernel), layer.compute)).astype(layer.out_dtype)


dense = public_function(spec.Functions(evaluate).dense)
