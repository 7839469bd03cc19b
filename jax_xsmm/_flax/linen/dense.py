"""`Dense`."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen.dtypes import promote_dtype

from jax_xsmm._core.activations import Activation
from jax_xsmm._flax import common
from jax_xsmm._flax.linen.module import Stock, fused_activation, parameter_type, unwrapped


def run_dense(module: Any, stock: Stock, inputs: jax.Array, *, activation: Activation = None) -> jax.Array:
    def on_flax(reason: str) -> jax.Array:
        return common.finish(common.on_flax(module, reason, inputs, lambda: stock(inputs)), activation)

    if reason := common.reason_to_stand_aside():
        return on_flax(reason)
    x = jnp.asarray(inputs)
    types = parameter_type(module, "kernel"), parameter_type(module, "bias", module.use_bias)
    compute = common.promoted(module.dtype, x, *types)
    reasons = {
        "its dot_general is custom": module.dot_general_cls or module.dot_general not in (None, jax.lax.dot_general),
        "its promote_dtype is custom": module.promote_dtype is not promote_dtype,
    } | common.precision_reasons(module.precision)
    if reason := common.first_reason(reasons | common.type_reasons([compute], inputs)):
        return on_flax(reason)
    kernel = module.param("kernel", module.kernel_init, (jnp.shape(inputs)[-1], module.features), module.param_dtype)
    bias = module.param("bias", module.bias_init, (module.features,), module.param_dtype) if module.use_bias else None
    compute = common.promoted(module.dtype, x, kernel, bias)  # An initializer may ignore param_dtype.
    return common.dense_layer(inputs, kernel, bias, activation, compute, compute)


class Dense(nn.Dense):
    """`flax.linen.Dense`, from `[..., C]` to `[..., features]`, with an optional fused `activation`."""

    activation: Activation = None

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        return run_dense(self, unwrapped(super().__call__), inputs, activation=fused_activation(self, Dense))
