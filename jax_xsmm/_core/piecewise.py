"""Activations that have constants, in plain JAX. `ffi/kernels/activation.h` has the same families."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class Piecewise:
    """One of these families, with the slopes that the program's spelling has at its kinks.

    "clip" is `factor * clip(z + offset, low, high)`, and "gated_clip" is `z` times that. "bounded" is a bare clip with
    no slope at its bounds. Below 0, "leaky" is `factor * z` and "exponential_linear" is `factor * expm1(z)`.
    """

    family: str
    offset: float = 0.0
    low: float = -math.inf
    high: float = math.inf
    factor: float = 1.0
    slope_at_low: float = 0.0  # For "leaky", at 0.
    slope_at_high: float = 0.0

    def __str__(self) -> str:
        numbers = [self.low, self.high] if self.family in ("bounded", "clip", "gated_clip") else [self.factor]
        return f"{self.family}({', '.join(f'{number:g}' for number in numbers)})"

    @property
    def constants(self) -> tuple[float, ...]:
        return tuple(map(float, dataclasses.astuple(self)[1:]))

    def __call__(self, z: jax.Array) -> jax.Array:
        if self.family == "exponential_linear":
            return jax.nn.elu(z, self.factor)
        if self.family == "gated_clip":  # The gate is 0 below, where an infinity would make NaN.
            return jnp.where(z < -self.offset, 0, z) * _bent(self, z)
        return _bent(self, z)

    def push(self, z: jax.Array, dz: jax.Array) -> jax.Array:
        """The tangent of the part that is piecewise linear."""
        if self.family == "leaky":
            return dz * jnp.where(z > 0, 1, jnp.where(z == 0, self.slope_at_low, self.factor)).astype(dz.dtype)
        u = z + self.offset
        at_bounds = jnp.where(u == self.low, self.slope_at_low, jnp.where(u == self.high, self.slope_at_high, 0))
        slope = jnp.where((u > self.low) & (u < self.high), 1, at_bounds).astype(dz.dtype)
        return jnp.where(slope != 0, dz, 0) * (slope * self.factor)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _bent(function: Piecewise, z: jax.Array) -> jax.Array:
    if function.family == "leaky":
        return jnp.where(z >= 0, z, function.factor * z)
    return function.factor * jnp.clip(z + function.offset, function.low, function.high)


_bent.defjvp(lambda function, z, dz: (_bent(function, *z), function.push(*z, *dz)))

# The functions of `jax.nn` that are members.
NAMED = {
    "relu6": Piecewise("bounded", low=0, high=6),
    "hard_swish": Piecewise("gated_clip", 3, 0, 6, 1 / 6),
    "hard_sigmoid": Piecewise("clip", 3, 0, 6, 1 / 6),
    "leaky_relu": Piecewise("leaky", factor=0.01, slope_at_low=1),
    "elu": Piecewise("exponential_linear"),
}
