"""The layer in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_xsmm._core.public import public_function
from jax_xsmm._ops.conv import spec
from jax_xsmm._ops.product.equations import rounded


def convolve(filter: spec.Filter, x: jax.Array, kernel: jax.Array, compute: np.dtype) -> jax.Array:
    """In the type of sums."""
    geometry, space = filter.geometry, "DHW"[-len(filter.geometry) :]
    return jax.lax.conv_general_dilated(
        rounded(x, compute),
        rounded(kernel, compute),
        window_strides=geometry.each("stride"),
        padding=geometry.padding,
        lhs_dilation=geometry.each("input_dilation"),
        rhs_dilation=geometry.each("dilation"),
        dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
        feature_group_count=filter.groups,
        precision="highest",
    )


def scaled(x: jax.Array, x_scale: jax.Array | None, axes: int) -> jax.Array:
    """Each channel of each image has a factor."""
    return x if x_scale is None else x * jnp.expand_dims(x_scale, tuple(range(-axes - 1, -1)))


def evaluate(x: jax.Array, layer: spec.Layer) -> jax.Array:
    x = scaled(x, layer.x_scale, len(layer.filter.geometry))
    return layer.epilogue(convolve(layer.filter, x, layer.kernel, layer.compute)).astype(layer.out_dtype)


conv = public_function(spec.Functions(evaluate).conv)
