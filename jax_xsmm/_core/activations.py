"""The bias and the activations that can be fused into an operation."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_xsmm import _extension

Activation = str | Callable[[jax.Array], jax.Array] | None

# For each name, whether its derivative is a function of its input, rather than of its value.
KEEPS_INPUT = {name: keeps_input for name, keeps_input, _ in _extension.activations()}
_TEND_TO_RELU = {name for name, _, rectifies in _extension.activations() if rectifies}
NAMES = tuple(KEEPS_INPUT)  # A name's position is its code in the native calls.
_VARIANTS = {"exact_gelu": functools.partial(jax.nn.gelu, approximate=False)}  # They have no name in `jax.nn`.
FUNCTIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    name: _VARIANTS.get(name) or getattr(jax.nn, name) for name in map(str, NAMES[1:])
}


def name_of(activation: Activation, argument: str = "activation") -> str | None:
    """The name of an activation given by name or as its `jax.nn` function."""
    for name, function in FUNCTIONS.items():
        if activation is function or (isinstance(activation, str) and activation == name):
            return name
    if activation is None:
        return None
    raise ValueError(f"{argument} must be one of {NAMES}, or that function of jax.nn; got {activation!r}")


def plus_bias(sums: jax.Array, bias: jax.Array | None) -> jax.Array:
    return sums if bias is None else sums + jax.lax.broadcast_to_rank(bias.astype(sums.dtype), sums.ndim)


def activate(name: str | None, z: jax.Array) -> jax.Array:
    """The `jax.nn` function, with its true limits where that would overflow to NaN."""
    if name is None:
        return z
    function = FUNCTIONS[name]
    if name not in _TEND_TO_RELU or jnp.iscomplexobj(z):
        return function(z)
    saturated = jnp.abs(z) > 1000
    return jnp.where(saturated, jax.nn.relu(z), function(jnp.where(saturated, 0, z)))


def push(name: str | None, kept: jax.Array, dz: jax.Array) -> jax.Array:
    """The tangent of the value, from that of the input and what the derivative is a function of."""
    if name is None:
        return dz
    if KEEPS_INPUT[name]:
        return jax.jvp(functools.partial(activate, name), [kept], [dz])[1]
    if name == "relu":
        return jnp.where(kept > 0, dz, 0)
    return dz * {"sigmoid": lambda y: y * (1 - y), "tanh": lambda y: 1 - y * y}[name](kept)
