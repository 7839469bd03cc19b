"""`Linear`."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from jax_xsmm._core.activations import Activation
from jax_xsmm._flax import common


def value_of(variable: Any) -> Any:
    return None if variable is None else variable[...]


def linear_reasons(linear: Any) -> dict[str, bool]:
    return {
        "its dot_general is custom": linear.dot_general is not jax.lax.dot_general,
        "its promote_dtype is custom": linear.promote_dtype is not promote_dtype,
    } | common.precision_reasons(linear.precision)


class Linear(nnx.Linear):
    """`flax.nnx.Linear`, from `[..., in_features]` to `[..., out_features]`, with an optional fused `activation`."""

    fused_activation: Activation = None  # Not `activation`, which subclasses and `set_attributes` use for their own.

    def __init__(self, in_features: int, out_features: int, *, activation: Activation = None, **arguments: Any) -> None:
        super().__init__(in_features, out_features, **arguments)
        common.fused(activation)  # Rejects an unknown name now.
        self.fused_activation = activation

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        stock = super().__call__

        def on_flax(reason: str) -> jax.Array:
            y = common.on_flax(self, reason, inputs, lambda: stock(inputs, out_sharding))
            return common.finish(y, self.fused_activation)

        if reason := common.reason_to_stand_aside():
            return on_flax(reason)
        kernel, bias = value_of(self.kernel), value_of(self.bias)
        compute = common.promoted(self.dtype, jnp.asarray(inputs), kernel, bias)
        product = common.promoted(self.preferred_element_type, compute)
        reasons = linear_reasons(self) | {"it has an out_sharding": out_sharding is not None}
        if reason := common.first_reason(reasons | common.type_reasons([compute, product], inputs)):
            return on_flax(reason)
        out_dtype = product if bias is None else jnp.result_type(product, compute)
        return common.dense_layer(inputs, kernel, bias, self.fused_activation, compute, out_dtype)
