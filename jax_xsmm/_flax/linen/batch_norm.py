"""`BatchNorm`."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jax_xsmm._core.activations import Activation
from jax_xsmm._flax import common, normalization
from jax_xsmm._flax.linen.module import Stock, fused_activation, parameter_type, unwrapped
from jax_xsmm._ops.batch_norm.statistics import Statistics


def run_batch_norm(
    module: Any,
    stock: Stock,
    x: jax.Array,
    use_running_average: bool | None = None,
    *,
    mask: jax.Array | None = None,
    residual: jax.Array | None = None,
    activation: Activation = None,
) -> jax.Array:
    x = jnp.asarray(x)
    used = {"scale": module.use_scale, "bias": module.use_bias}
    out_dtype = common.promoted(module.dtype, x, *(parameter_type(module, name, used[name]) for name in used))
    reasons = normalization.epsilon_reasons(module.epsilon)
    if reason := common.reason_to_stand_aside() or common.first_reason(
        reasons | common.type_reasons([common.promoted(None, x), out_dtype])
    ):
        y = common.on_flax(module, reason, x, lambda: stock(x, use_running_average, mask=mask))
        return common.finish(y, activation, residual)

    frozen = nn.merge_param("use_running_average", module.use_running_average, use_running_average)
    shape = [x.shape[axis] for axis in normalization.feature_axes(module.axis, x.ndim)]
    stored_type = jnp.float32 if module.force_float32_reductions else module.param_dtype
    mean = module.variable("batch_stats", "mean", jnp.zeros, shape, stored_type)
    var = module.variable("batch_stats", "var", jnp.ones, shape, stored_type)
    scale, bias = (
        module.param(name, getattr(module, f"{name}_init"), shape, module.param_dtype) if used[name] else None
        for name in used
    )
    y, statistics = normalization.normalization_layer(
        module,
        x,
        scale,
        bias,
        activation=activation,
        residual=residual,
        mask=mask,
        running=Statistics(mean.value, var.value) if frozen else None,
        axis_name=None if module.is_initializing() else module.axis_name,
        out_dtype=common.promoted(module.dtype, x, scale, bias),  # An initializer may ignore param_dtype.
    )
    if not frozen and not module.is_initializing():
        measured_type = jnp.float32 if module.force_float32_reductions else common.promoted(module.dtype, x)
        for variable, new in ((mean, statistics.mean), (var, statistics.var)):
            new = new.astype(measured_type)
            variable.value = normalization.running_average(variable.value, new, statistics.count, module.momentum)
    return y


class BatchNorm(nn.BatchNorm):
    """`flax.linen.BatchNorm`, then plus `residual`, then `activation`: all in one pass.

    `x` is `[..., C]` by default. `residual` and the result have its shape, and `mask` broadcasts to it.
    """

    activation: Activation = None

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        stock, activation = unwrapped(super().__call__), fused_activation(self, BatchNorm)
        return run_batch_norm(self, stock, x, use_running_average, mask=mask, residual=residual, activation=activation)
