"""The loop over time in plain JAX."""

import jax
import jax.numpy as jnp

from jax_xsmm._core.arguments import Arrays, only
from jax_xsmm._core.public import public_function
from jax_xsmm._core.sharding import vary_together
from jax_xsmm._ops.selective_scan import spec


def evaluate(arrays: Arrays, reverse: bool) -> Arrays:
    def step(h: jax.Array, own: Arrays) -> tuple[jax.Array, jax.Array]:
        exponent = own["delta"][..., None] * arrays["a"]
        if "resets" in own:
            h, exponent = (jnp.where(own["resets"][:, None, None], 0, one) for one in (h, exponent))
        h = jnp.exp(exponent) * h + own["drive"][..., None] * own["b"][:, None]
        return h, (h * own["c"][:, None]).sum(-1)

    start, *_ = vary_together([arrays.get("initial", jnp.zeros_like(arrays["a"])), *arrays.values()])
    steps = {name: one.swapaxes(0, 1) for name, one in only(arrays, "delta", "drive", "b", "c", "resets").items()}
    final, y = jax.lax.scan(step, start, steps, reverse=reverse)
    return {"y": y.swapaxes(0, 1), "final": final}


selective_scan = public_function(spec.Functions(evaluate).selective_scan)
