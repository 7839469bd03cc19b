"""The activations that can be fused into an operation."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

Activation = str | Callable[[jax.Array], jax.Array] | None

# A name's position is its code in the native calls, and so in exported programs: only append.
NAMES = (None, "relu", "sigmoid", "tanh", "gelu", "silu")


def name_of(activation: Activation, argument: str = "activation") -> str | None:
    """The name of an activation given by name or as its `jax.nn` function."""
    for name in NAMES[1:]:
        if activation is getattr(jax.nn, str(name)) or (isinstance(activation, str) and activation == name):
            return name
    if activation is None:
        return None
    raise ValueError(f"{argument} must be one of {NAMES}, or that function of jax.nn; got {activation!r}")


def activate(name: str | None, z: jax.Array) -> jax.Array:
    """The `jax.nn` function, with its true limits where that would overflow to NaN."""
    if name is None:
        return z
    function = getattr(jax.nn, name)
    if name not in ("gelu", "silu") or jnp.iscomplexobj(z):
        return function(z)
    saturated = jnp.abs(z) > 1000
    return jnp.where(saturated, jax.nn.relu(z), function(jnp.where(saturated, 0, z)))
