"""The signature and the checks."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_xsmm._core import arguments
from jax_xsmm._core.arguments import Arrays, cast, present, sum_type
from jax_xsmm._core.sharding import on_auto_axes, spec_of

# It takes `reverse`, and arrays of one type that start with an axis of examples:
#   delta, drive [T, D];  b, c [T, N];  a [D, N];  perhaps `initial` [D, N] and boolean `resets` [T].
# It gives y [T, D] and final [D, N], where h[t] = exp(delta[t] * a) * h[t - 1] + drive[t] * b[t].
Evaluate = Callable[[Arrays, bool], Arrays]


@dataclasses.dataclass(frozen=True)
class Functions:
    """What is public, over the native form or over the equations."""

    evaluate: Evaluate

    def selective_scan(
        self,
        x: ArrayLike,
        delta: ArrayLike,
        a: ArrayLike,
        b: ArrayLike,
        c: ArrayLike,
        *,
        initial_state: ArrayLike | None = None,
        reverse: bool = False,
    ) -> tuple[jax.Array, jax.Array]:
        """Mamba's recurrence, which keeps N states for each of D channels. No array of T x D x N is stored.

        `h[t] = exp(delta[t, :, None] * a) * h[t - 1] + (delta[t] * x[t])[:, None] * b[t]`, and `y[t] = h[t] @ c[t]`.

        Args:
            x: `[..., T, D]`.
            delta: The step sizes, likewise.
            a: `[D, N]`.
            b: `[..., T, N]`.
            c: Likewise.
            initial_state: `[..., D, N]`; zeros by default.
            reverse: Whether the steps run from the last to the first. Outputs keep their positions.

        Returns:
            `y`, with `x`'s shape, in the promotion of the five arrays' types; and the final state, typed as
            `initial_state` or else at least float32.
        """
        x, a = arguments.array("x", x), arguments.array("a", a)
        if x.ndim < 2:
            raise ValueError(f"x must have axes of time and channels, got shape {x.shape}")
        *batch, steps, channels = x.shape
        if a.ndim != 2 or a.shape[0] != channels:
            raise ValueError(f"a must have shape ({channels}, N), got {a.shape}")
        arrays = {"x": x, "delta": arguments.array("delta", delta, x.shape), "a": a}
        arrays |= {name: arguments.array(name, one, (*batch, steps, a.shape[1])) for name, one in (("b", b), ("c", c))}
        dtype = arguments.float_type(" or ".join(arrays), jnp.result_type(*arrays.values()))
        arrays |= present(initial=arguments.optional("initial_state", initial_state, (*batch, *a.shape)))
        arguments.require_real(dtype, initial_state=arrays.get("initial"))

        def layer(arrays: Arrays) -> tuple[jax.Array, jax.Array]:
            own = {name: cast(one, sum_type(dtype)) for name, one in arrays.items()}
            own |= {"drive": own.pop("x") * own["delta"], "a": jnp.broadcast_to(own["a"], (*batch, *a.shape))}
            flat = {name: one.reshape(math.prod(batch), *one.shape[-2:]) for name, one in own.items()}
            results = self.evaluate(flat, bool(reverse))
            return cast(results["y"].reshape(x.shape), dtype), results["final"].reshape(*batch, *a.shape)

        initial, (*rows, _, columns) = arrays.get("initial"), spec_of(x)
        state = jax.P(*rows, columns) if initial is None else jax.P(*spec_of(initial))
        y, final = on_auto_axes(layer, arrays, (jax.P(*spec_of(x)), state))
        is_typed = initial is not None and jnp.issubdtype(
            initial.dtype, jnp.complexfloating if y.dtype.kind == "c" else jnp.inexact
        )
        return y, cast(final, initial.dtype) if initial is not None and is_typed else final
