"""`BatchNorm`."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from jax_xsmm._core.activations import Activation
from jax_xsmm._flax import common, normalization
from jax_xsmm._flax.nnx.linear import value_of
from jax_xsmm._ops.batch_norm.statistics import Statistics


class BatchNorm(nnx.BatchNorm):
    """`flax.nnx.BatchNorm`, then plus `residual`, then `activation`: all in one pass.

    `x` is `[..., C]` by default. `residual` and the result have its shape, and `mask` broadcasts to it.
    """

    fused_activation: Activation = None

    def __init__(self, num_features: int, *, activation: Activation = None, **arguments: Any) -> None:
        super().__init__(num_features, **arguments)
        common.fused(activation)  # Rejects an unknown name now.
        self.fused_activation = activation

    def __call__(
        self,
        x: jax.Array,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        x, stock = jnp.asarray(x), super().__call__
        mean, var, scale, bias = map(value_of, (self.mean, self.var, self.scale, self.bias))
        dtype = common.promoted(self.dtype, x, mean, var, scale, bias)
        frozen = self.use_running_average if use_running_average is None else use_running_average
        shape = tuple(x.shape[axis] for axis in normalization.feature_axes(self.axis, x.ndim))
        reasons = normalization.epsilon_reasons(self.epsilon) | {
            "its promote_dtype is custom": self.promote_dtype is not promote_dtype,
            "use_running_average is not set": frozen is None,  # Flax has the error for that.
            "its features lie along several axes": shape != mean.shape and len(shape) > 1,
        }
        if reason := common.reason_to_stand_aside() or common.first_reason(reasons | common.type_reasons([dtype], x)):
            y = common.on_flax(self, reason, x, lambda: stock(x, use_running_average, mask=mask))
            return common.finish(y, self.fused_activation, residual)

        y, statistics = normalization.normalization_layer(
            self,
            x.astype(dtype),
            scale,
            bias,
            activation=self.fused_activation,
            residual=residual,
            mask=mask,
            running=Statistics(mean.astype(dtype), var.astype(dtype)) if frozen else None,
            axis_name=self.axis_name,
            out_dtype=dtype,
        )
        if not frozen:
            statistics = jax.lax.stop_gradient(statistics)
            self.mean[...] = normalization.running_average(mean, statistics.mean, statistics.count, self.momentum)
            self.var[...] = normalization.running_average(var, statistics.var, statistics.count, self.momentum)
        return y
