"""The signature and the checks."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_xsmm._core import arguments
from jax_xsmm._core.arguments import static
from jax_xsmm._core.sharding import on_auto_axes, spec_of


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Recurrence:
    """`a` and `initial` have `b`'s rank and broadcast to it, and the second has one step."""

    a: jax.Array
    b: jax.Array
    initial: jax.Array | None
    axis: int = static()
    reverse: bool = static()
    dtype: np.dtype = static()  # Of the result.
    clears: bool = static(False)  # Whether a decay of 0 also forgets a state that is not finite, as `where` would.


@dataclasses.dataclass(frozen=True)
class Functions:
    """What is public, over the native form or over the equations."""

    evaluate: Callable[[Recurrence], jax.Array]

    def linear_scan(
        self,
        a: ArrayLike,
        b: ArrayLike,
        *,
        initial_state: ArrayLike | None = None,
        axis: int = 0,
        reverse: bool = False,
    ) -> jax.Array:
        """`h[t] = a[t] * h[t - 1] + b[t]` along an axis, for every `t`. The state is at least float32.

        Args:
            a: The decays, which broadcast to `b`. They may be 0, negative or complex.
            b: The drive.
            initial_state: `h` before the first step. It broadcasts to `b` without `axis`, and is zeros by default.
            axis: That of `b` which is time.
            reverse: Whether the steps run from the last to the first, so that `h[t]` follows from `h[t + 1]`.

        Returns:
            `h`, with `b`'s shape, in the promotion of `a`'s and `b`'s types.
        """
        b = arguments.array("b", b)
        a = arguments.broadcastable("a", a, b.shape)
        if not isinstance(axis, int | np.integer) or not -b.ndim <= axis < b.ndim:
            raise ValueError(f"axis must be an axis of b, whose shape is {b.shape}; got {axis!r}")
        axis, dtype, initial = int(axis) % b.ndim, arguments.float_type("a or b", jnp.result_type(a, b)), None
        if initial_state is not None:
            initial = arguments.broadcastable("initial_state", initial_state, b.shape[:axis] + b.shape[axis + 1 :])
            arguments.require_real(dtype, initial_state=initial)
            initial = jnp.expand_dims(jax.lax.broadcast_to_rank(initial, b.ndim - 1), axis)
        recurrence = Recurrence(jax.lax.broadcast_to_rank(a, b.ndim), b, initial, axis, bool(reverse), dtype)
        return on_auto_axes(self.evaluate, recurrence, jax.P(*spec_of(b)))
