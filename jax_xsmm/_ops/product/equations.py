"""Products as the kernels take them: rounded operands, wide sums."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jax_xsmm._core.arguments import sum_type
from jax_xsmm._core.fallback import default_algorithm


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _round(wide: jax.Array, compute: np.dtype) -> jax.Array:
    # Without the barrier XLA may drop the pair of conversions.
    return jax.lax.optimization_barrier(wide.astype(compute)).astype(wide.dtype)


_round.defjvp(lambda compute, primals, tangents: (_round(primals[0], compute), tangents[0]))


def rounded(operand: jax.Array, compute: np.dtype) -> jax.Array:
    """The operand rounded to the compute type but held in the type of sums, so that its gradient is not rounded."""
    wide = operand.astype(sum_type(compute))
    if compute in (operand.dtype, wide.dtype):
        return wide
    return _round(wide, compute)


def precision() -> str:
    """The highest, unless the user has asked for an algorithm."""
    return default_algorithm() or "highest"


def multiply(left: jax.Array, right: jax.Array, compute: np.dtype) -> jax.Array:
    """`[..., C]` by `[C, K]`, in the type of sums."""
    return jnp.matmul(rounded(left, compute), rounded(right, compute), precision=precision())


Multiply = Callable[[jax.Array, jax.Array, np.dtype], jax.Array]
