"""The sum and the epilogue in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_xsmm._core import activations, arguments
from jax_xsmm._core.arguments import FLOAT32, Arrays
from jax_xsmm._core.public import public_function
from jax_xsmm._ops.brgemm import spec
from jax_xsmm._ops.brgemm.spec import BINARY_OPS, BYTES, INTEGER_RESULTS, Product
from jax_xsmm._ops.product.equations import precision


def sums_of(arrays: Arrays, wide: np.dtype) -> jax.Array:
    a, b = arrays["a"].astype(wide), arrays["b"].astype(wide)
    if "a_zero_point" in arrays:
        a -= arrays["a_zero_point"][None].astype(wide)
    if "b_zero_point" in arrays:
        b -= arrays["b_zero_point"][None].astype(wide)
    return jnp.einsum("imk,ikn->mn", a, b, precision="highest" if arrays["a"].dtype in BYTES else precision())


def _convert(values: jax.Array, out_dtype: np.dtype) -> jax.Array:
    # XLA's conversion to an integer saturates, and takes NaN to 0.
    return (jnp.round(values) if out_dtype in INTEGER_RESULTS else values).astype(out_dtype)


def epilogue(product: Product, sums: jax.Array) -> jax.Array:
    arrays = product.arrays
    y = sums * arrays.get("alpha", 1)
    if "c" in arrays:
        y += arrays["beta"] * jnp.where((arrays["beta"] == 0) & ~jnp.isfinite(arrays["c"]), 0, arrays["c"])
    y = (y + arrays.get("bias", 0)) * arrays.get("scale", 1)
    for index, name in enumerate(product.post_ops):
        y = BINARY_OPS[name](y, arrays[f"post_op_{index}"]) if name in BINARY_OPS else activations.activate(name, y)
    if "out_zero_point" in arrays:
        y += arrays["out_zero_point"].astype(y.dtype)
    return _convert(y, product.out_dtype)


def evaluate(product: Product) -> jax.Array:
    arrays = product.arrays
    if not product.integer:
        return epilogue(product, sums_of(arrays, arguments.sum_type(jnp.result_type(arrays["a"], arrays["b"]))))
    # int32 sums are exact but wrap. float32 sums are rough, but tell how often.
    wrapped, rough = sums_of(arrays, np.dtype(np.int32)), sums_of(arrays, FLOAT32)
    if product.exact and "out_zero_point" in arrays:
        point = arrays["out_zero_point"]
        wrapped, rough = wrapped + point, rough + point.astype(FLOAT32)
    wraps = jnp.round((rough - wrapped.astype(FLOAT32)) / 2.0**32)
    sums = wrapped.astype(FLOAT32) + wraps * 2.0**32
    return jnp.where(wraps == 0, wrapped, sums.astype(np.int32)) if product.exact else epilogue(product, sums)


brgemm = public_function(spec.Functions(evaluate).brgemm)
