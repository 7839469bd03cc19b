"""The operations as a careful user of plain JAX writes them, with the arguments that the uses need."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.nn import sigmoid


def _activate(name: str | None, z: jax.Array) -> jax.Array:
    return z if name is None else getattr(jax.nn, name)(z)


def dense(x: jax.Array, kernel: jax.Array, bias: jax.Array | None = None, activation: str | None = None) -> jax.Array:
    sharded = jax.typeof(kernel).sharding.spec[0] is not None  # JAX must be told where such a sum goes.
    z = jnp.matmul(x, kernel, out_sharding=jax.P() if sharded else None)
    return _activate(activation, z if bias is None else z + bias)


def brgemm(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum("imk,ikn->mn", a, b)


def batch_norm(
    x: jax.Array, scale: jax.Array, bias: jax.Array, activation: str | None = None
) -> tuple[jax.Array, None]:
    axes = tuple(range(x.ndim - 1))
    mean = x.mean(axes)
    var = jnp.maximum((x * x).mean(axes) - mean * mean, 0)
    return _activate(activation, (x - mean) * (jax.lax.rsqrt(var + 1e-5) * scale) + bias), None


def _scan(step: Any, state: Any, projected: jax.Array, time_major: bool) -> tuple[jax.Array, Any]:
    assert time_major
    state, outputs = jax.lax.scan(step, state, projected)
    return outputs, state


def lstm(x: jax.Array, kernel: jax.Array, recurrent_kernel: jax.Array, bias: jax.Array, time_major: bool) -> Any:
    def step(state: Any, projected: jax.Array) -> Any:
        i, f, g, o = jnp.split(projected + state[1] @ recurrent_kernel, 4, axis=-1)
        c = sigmoid(f) * state[0] + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(c)
        return (c, h), h

    zeros = jnp.zeros((*x.shape[1:-1], len(recurrent_kernel)))
    return _scan(step, (zeros, zeros), x @ kernel + bias, time_major)


def gru(
    x: jax.Array,
    kernel: jax.Array,
    recurrent_kernel: jax.Array,
    bias: jax.Array,
    time_major: bool,
    initial_state: jax.Array | None = None,
) -> Any:
    def step(h: jax.Array, projected: jax.Array) -> Any:
        a, b = jnp.split(projected, 3, axis=-1), jnp.split(h @ recurrent_kernel, 3, axis=-1)
        r, z = sigmoid(a[0] + b[0]), sigmoid(a[1] + b[1])
        h = (1 - z) * jnp.tanh(a[2] + r * b[2]) + z * h
        return h, h

    h = jnp.zeros((*x.shape[1:-1], len(recurrent_kernel))) if initial_state is None else initial_state
    return _scan(step, h, x @ kernel + bias, time_major)
