"""Where a window lies on each spatial axis, and the checks of the arguments that say so."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.export

from jax_xsmm._core.arguments import Shape
from jax_xsmm._core.sharding import on_auto_axes, spec_of

Steps = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]
Layer = TypeVar("Layer")

MOST_AXES = 3
_LONGEST_STEP = 1 << 20  # That the kernels take.
_NAMED_PADDINGS = "SAME", "SAME_LOWER", "VALID"


class Axis(NamedTuple):
    size: int  # Of the input.
    window: int
    stride: int
    dilation: int
    input_dilation: int
    low: int
    high: int

    @property
    def padded(self) -> int:
        return jax.core.max_dim(0, (self.size - 1) * self.input_dilation + 1) + self.low + self.high

    @property
    def outputs(self) -> int:
        return jax.core.max_dim(0, (self.padded - (self.window - 1) * self.dilation - 1) // self.stride + 1)


class Geometry(tuple[Axis, ...]):
    def each(self, field: str) -> Shape:
        return tuple(getattr(axis, field) for axis in self)

    def volume(self, field: str) -> int:
        return math.prod(self.each(field))

    @property
    def padding(self) -> tuple[tuple[int, int], ...]:
        return tuple((axis.low, axis.high) for axis in self)

    @property
    def attribute(self) -> Shape:
        """As the native targets take it."""
        return tuple(number for axis in self for number in (axis.stride, axis.dilation, axis.input_dilation, axis.low))

    @property
    def reason_to_fall_back(self) -> str | None:
        if any(jax.export.is_symbolic_dim(number) for axis in self for number in axis):
            return "the image's size is symbolic"
        return "a step is too long" if any(abs(n) > _LONGEST_STEP for axis in self for n in axis[2:]) else None


def _for_each(value: Any, count: int) -> Sequence[Any]:
    return value if isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0 else [value] * count


def integers(name: str, value: Any, count: int, least: float = 1) -> Shape:
    """One integer for each axis, from that or from one for all."""
    try:
        numbers = tuple(map(operator.index, _for_each(value, count)))
    except TypeError as error:
        raise TypeError(f"{name} must be integers that are known while tracing, got {value!r}") from error
    if len(numbers) != count:
        raise ValueError(f"{name} must be an integer or {count} of them, got {value!r}")
    if min(numbers) < least:
        raise ValueError(f"{name} must be at least {least}, got {value!r}")
    return numbers


def _pads(padding: Padding, unpadded: Geometry) -> Sequence[Sequence[int]]:
    if not isinstance(padding, str):
        each = _for_each(padding, len(unpadded))
        if len(each) != len(unpadded):
            raise ValueError(f"padding needs an integer or a pair for each of {len(unpadded)} axes, got {padding!r}")
        return [integers("each axis's padding", one, 2, -math.inf) for one in each]
    if padding.upper() not in _NAMED_PADDINGS:
        raise ValueError(f"padding must be one of {_NAMED_PADDINGS}, or numbers; got {padding!r}")
    if set(unpadded.each("input_dilation")) != {1}:
        raise ValueError(f"with input_dilation, padding must be numbers; got {padding!r}")
    spans = [(axis.window - 1) * axis.dilation + 1 for axis in unpadded]
    return jax.lax.padtype_to_pads(unpadded.each("size"), spans, unpadded.each("stride"), padding)


def checked_geometry(
    x: jax.Array, window: Shape, strides: Steps, padding: Padding, dilation: Steps = 1, input_dilation: Steps = 1
) -> Geometry:
    count = len(window)
    if not 1 <= count <= MOST_AXES or 0 in window:
        raise ValueError(f"the window must have one to {MOST_AXES} axes, none of them empty; got {window}")
    if x.ndim <= count:
        raise ValueError(f"x must have {count} spatial axes and then its channels, got shape {x.shape}")
    steps = {"strides": strides, "dilation": dilation, "input_dilation": input_dilation}
    columns = x.shape[-count - 1 : -1], window, *(integers(name, value, count) for name, value in steps.items())
    unpadded = Geometry(Axis(*numbers, 0, 0) for numbers in zip(*columns))  # type: ignore[call-arg]
    pairs = zip(unpadded, _pads(padding, unpadded))
    geometry = Geometry(axis._replace(low=low, high=high) for axis, (low, high) in pairs)
    if any(isinstance(axis.padded, int) and axis.padded < 0 for axis in geometry):
        raise ValueError(f"padding {padding!r} crops more than there is of x {x.shape}")
    return geometry


def over_images(function: Callable[[jax.Array, Layer], jax.Array], x: jax.Array, axes: int, layer: Layer) -> jax.Array:
    """Calls `function` with one batch axis in the place of those that `x` has."""
    batch, image = x.shape[: -axes - 1], x.shape[-axes - 1 :]

    def folded(operands: tuple[jax.Array, Layer]) -> jax.Array:
        y = function(operands[0].reshape(math.prod(batch), *image), operands[1])
        return y.reshape(*batch, *y.shape[1:])

    return on_auto_axes(folded, (x, layer), jax.P(*spec_of(x)[: len(batch)]))
