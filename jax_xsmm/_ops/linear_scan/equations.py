"""The loop over time in plain JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_xsmm._core.arguments import cast, sum_type
from jax_xsmm._core.public import public_function
from jax_xsmm._core.sharding import vary_together
from jax_xsmm._ops.linear_scan import spec

Times = Callable[[jax.Array, jax.Array], jax.Array]


def run(recurrence: spec.Recurrence, times: Times) -> jax.Array:
    wide, axis = sum_type(recurrence.dtype), recurrence.axis
    a, b = (jnp.moveaxis(cast(one, wide), axis, 0) for one in (recurrence.a, recurrence.b))
    start = jnp.zeros(b.shape[1:], wide)
    if recurrence.initial is not None:
        start += jax.lax.squeeze(cast(recurrence.initial, wide), [axis])
    is_fixed = a.shape[0] == 1

    def step(h: jax.Array, own: Any) -> tuple[jax.Array, jax.Array]:
        return (times(a[0] if is_fixed else own[0], h) + own[1],) * 2

    start, *_ = vary_together([start, a, b])
    _, h = jax.lax.scan(step, start, (None if is_fixed else a, b), reverse=recurrence.reverse)
    return cast(jnp.moveaxis(h, 0, axis), recurrence.dtype)


def evaluate(recurrence: spec.Recurrence) -> jax.Array:
    return run(recurrence, jnp.multiply)


linear_scan = public_function(spec.Functions(evaluate).linear_scan)
