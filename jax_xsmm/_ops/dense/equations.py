"""The layer in plain JAX."""

import jax

from jax_xsmm._core import activations
from jax_xsmm._core.public import public_function
from jax_xsmm._ops.dense import spec
from jax_xsmm._ops.kernels.layouts import unpack
from jax_xsmm._ops.product import equations as product


def plus_bias(sums: jax.Array, bias: jax.Array | None) -> jax.Array:
    return sums if bias is None else sums + jax.lax.broadcast_to_rank(bias.astype(sums.dtype), sums.ndim)


def evaluate(layer: spec.Layer) -> jax.Array:
    z = plus_bias(product.multiply(layer.x, unpack(layer.kernel), layer.compute), layer.bias)
    return activations.activate(layer.activation, z).astype(layer.out_dtype)


dense = public_function(spec.Functions(evaluate).dense)
