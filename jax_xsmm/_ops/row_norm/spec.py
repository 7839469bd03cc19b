"""The signatures and the checks."""

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_xsmm._core import activations, arguments
from jax_xsmm._core.activations import Activation
from jax_xsmm._core.arguments import Arrays, present
from jax_xsmm._core.sharding import on_auto_axes, spec_of


@dataclasses.dataclass(frozen=True)
class Norm:
    """`x` and `residual` are `[examples, outer, channels, inner]`, and `scale` and `bias` are `[channels]`."""

    name: str
    groups: int
    activation: activations.Fused
    epsilon: float

    @property
    def centred(self) -> bool:
        return self.name != "rms_norm"


Evaluate = Callable[[Norm, Arrays], jax.Array]


def _run(evaluate: Evaluate, norm: Norm, runs: Sequence[Sequence[int]], **given: ArrayLike | None) -> jax.Array:
    """Each run of `x`'s axes becomes one of the operation's four."""
    x = arguments.array("x", given.pop("x"))
    order, sizes = [axis for run in runs for axis in run], [[x.shape[axis] for axis in run] for run in runs]
    shapes = dict.fromkeys(given, tuple(sizes[2])) | {"residual": x.shape}
    arrays = present(x=x, **{name: arguments.optional(name, one, shapes[name]) for name, one in given.items()})
    arguments.require_real(arguments.float_type("x", x.dtype), **arrays)

    def viewed(name: str, array: jax.Array) -> jax.Array:
        if name in ("scale", "bias"):
            return array.reshape(math.prod(sizes[2]))
        return array.transpose(order).reshape(*map(math.prod, sizes))

    def function(arrays: Arrays) -> jax.Array:
        y = evaluate(norm, {name: viewed(name, array) for name, array in arrays.items()})
        return y.reshape([x.shape[axis] for axis in order]).transpose(np.argsort(order).tolist())

    return on_auto_axes(function, arrays, jax.P(*spec_of(x)))


def _runs_of_rows(x: jax.Array, axis: int | Sequence[int]) -> list[Sequence[int]]:
    normalised = arguments.axes("axis", axis, x.shape)
    others = [one for one in range(x.ndim) if one not in normalised]
    return [sorted(others, key=lambda one: not spec_of(x)[one]), [], normalised, []]  # Devices divide the first.


@dataclasses.dataclass(frozen=True)
class Functions:
    """What is public, over the native form or over the equations."""

    evaluate: Evaluate

    def layer_norm(
        self,
        x: ArrayLike,
        scale: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        *,
        activation: Activation = None,
        epsilon: float = 1e-5,
        axis: int | Sequence[int] = -1,
    ) -> jax.Array:
        """`activation((x - mean) * rsqrt(var + epsilon) * scale + bias)`, with the statistics taken along `axis`.

        Args:
            x: An array of any shape.
            scale: Shaped as the normalised axes, in the order that they have in `x`.
            bias: Likewise.
            activation: Any that `dense` takes.
            epsilon: Added to the variance.
            axis: The axis or axes that are normalised.

        Returns:
            An array of `x`'s shape and type.
        """
        norm = Norm("layer_norm", 1, activations.name_of(activation), arguments.epsilon(epsilon))
        x = arguments.array("x", x)
        return _run(self.evaluate, norm, _runs_of_rows(x, axis), x=x, scale=scale, bias=bias)

    def rms_norm(
        self,
        x: ArrayLike,
        scale: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        *,
        activation: Activation = None,
        epsilon: float = 1e-5,
        axis: int | Sequence[int] = -1,
    ) -> jax.Array:
        """`activation(x * rsqrt(mean(x**2) + epsilon) * scale + bias)`. The arguments are `layer_norm`'s."""
        norm = Norm("rms_norm", 1, activations.name_of(activation), arguments.epsilon(epsilon))
        x = arguments.array("x", x)
        return _run(self.evaluate, norm, _runs_of_rows(x, axis), x=x, scale=scale, bias=bias)

    def group_norm(
        self,
        x: ArrayLike,
        scale: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        *,
        groups: int,
        residual: ArrayLike | None = None,
        activation: Activation = None,
        epsilon: float = 1e-5,
        axis: int = -1,
    ) -> jax.Array:
        """`activation((x - mean) * rsqrt(var + epsilon) * scale + bias + residual)`, for each group of each example.

        Args:
            x: Its first axis is the batch.
            scale: `[C]`.
            bias: `[C]`.
            groups: How many groups of consecutive channels there are. Each is normalised over all but the first axis.
            residual: Shaped as `x`.
            activation: Any that `dense` takes.
            epsilon: Added to the variance.
            axis: The channel axis.

        Returns:
            An array of `x`'s shape and type.
        """
        x = arguments.array("x", x)
        channel = arguments.axes("axis", axis, x.shape)
        if len(channel) != 1 or channel == (0,):
            raise ValueError(f"axis must be one axis of x, and not its first, the batch; got {axis} for {x.shape}")
        try:
            groups = operator.index(groups)
        except TypeError as error:
            raise TypeError(f"groups must be an integer, got {groups!r}") from error
        if groups < 1 or x.shape[channel[0]] % groups != 0:
            raise ValueError(f"groups must be positive and divide the {x.shape[channel[0]]} channels, got {groups}")
        norm = Norm("group_norm", groups, activations.name_of(activation), arguments.epsilon(epsilon))
        runs = [0], range(1, channel[0]), channel, range(channel[0] + 1, x.ndim)
        return _run(self.evaluate, norm, runs, x=x, scale=scale, bias=bias, residual=residual)
