"""Complex numbers as pairs of neighbouring reals along the last axis, as the kernels take them."""

import jax
import jax.numpy as jnp


def joined(real: jax.Array, imaginary: jax.Array) -> jax.Array:
    return jax.lax.collapse(jnp.stack([real, imaginary], -1), real.ndim - 1)


def parts(pairs: jax.Array) -> tuple[jax.Array, jax.Array]:
    real, imaginary = jnp.unstack(pairs.reshape(*pairs.shape[:-1], pairs.shape[-1] // 2, 2), axis=-1)
    return real, imaginary


def to_pairs(numbers: jax.Array) -> jax.Array:
    return joined(jnp.real(numbers).astype(jnp.float32), jnp.imag(numbers).astype(jnp.float32))


def from_pairs(pairs: jax.Array) -> jax.Array:
    return jax.lax.complex(*parts(pairs))


def conjugate(pairs: jax.Array) -> jax.Array:
    real, imaginary = parts(pairs)
    return joined(real, -imaginary)


def product(left: jax.Array, right: jax.Array) -> jax.Array:
    (a, b), (c, d) = parts(left), parts(right)
    return joined(a * c - b * d, a * d + b * c)


def is_zero(pairs: jax.Array) -> jax.Array:
    real, imaginary = parts(pairs)
    return joined(*[(real == 0) & (imaginary == 0)] * 2)
