"""The bias and the activations that can be fused into an operation."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_xsmm import _extension
from jax_xsmm._core.piecewise import NAMED, Piecewise

Activation = str | Callable[[jax.Array], jax.Array] | None  # As users give it.
Fused = str | Piecewise | None  # As operations hold it.


class _Kernel(NamedTuple):
    code: int
    keeps_input: bool
    tends_to_relu: bool
    has_constants: bool


_KERNELS = {name: _Kernel(code, *traits) for code, (name, *traits) in enumerate(_extension.activations())}
_VARIANTS = {"exact_gelu": functools.partial(jax.nn.gelu, approximate=False)}  # They have no name in `jax.nn`.
FUNCTIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    name: _VARIANTS.get(name) or getattr(jax.nn, name)
    for name in (*(name for name, kernel in _KERNELS.items() if name and not kernel.has_constants), *NAMED)
}
NAMES = None, *FUNCTIONS


def _piecewise(activation: Fused) -> Piecewise | None:
    return NAMED.get(activation) if isinstance(activation, str) else activation


def _kernel(activation: Fused) -> _Kernel:
    named = NAMED.get(activation, activation) if isinstance(activation, str) else activation
    return _KERNELS[named.family if isinstance(named, Piecewise) else named]


def keeps_input(activation: Fused) -> bool:
    """Whether its derivative is a function of its input, rather than of its value."""
    return _kernel(activation).keeps_input


def code(activation: Fused) -> int:
    return _kernel(activation).code


def constants(*activations: Fused) -> dict[str, tuple[float, ...]]:
    """The attribute that a native call with these needs, if it needs it."""
    own = list(map(_piecewise, activations))
    numbers = (number for one in own for number in (one or Piecewise("clip")).constants)
    return {"constants": tuple(numbers)} if any(own) else {}


def attributes(activation: Fused) -> dict[str, Any]:
    """As the native calls take it."""
    return {"activation": code(activation), **constants(activation)}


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


def activate(activation: Fused, z: jax.Array) -> jax.Array:
    """The `jax.nn` function, with its true limits where that would overflow to NaN."""
    if activation is None:
        return z
    if piecewise := _piecewise(activation):
        return piecewise(z)
    function = FUNCTIONS[str(activation)]
    if not _kernel(activation).tends_to_relu or jnp.iscomplexobj(z):
        return function(z)
    saturated = jnp.abs(z) > 1000
    return jnp.where(saturated, jax.nn.relu(z), function(jnp.where(saturated, 0, z)))


def push(activation: Fused, kept: jax.Array, dz: jax.Array) -> jax.Array:
    """The tangent of the value, from that of the input and what the derivative is a function of."""
    if activation is None:
        return dz
    if keeps_input(activation):
        return jax.jvp(functools.partial(activate, activation), [kept], [dz])[1]
    if piecewise := _piecewise(activation):
        return piecewise.push(kept, dz)
    if activation == "relu":
        return jnp.where(kept > 0, dz, 0)
    return dz * (kept * (1 - kept) if activation == "sigmoid" else 1 - kept * kept)
