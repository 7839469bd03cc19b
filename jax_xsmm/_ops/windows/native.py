"""The native targets of windows always take three spatial axes."""

from typing import Any

import jax

from jax_xsmm._core.arguments import Arrays, Shape
from jax_xsmm._core.native_call import NativeCall, Spec, Specs
from jax_xsmm._ops.windows.geometry import MOST_AXES, Axis, Geometry


def in_three_axes(geometry: Geometry) -> Geometry:
    return Geometry([Axis(1, 1, 1, 1, 1, 0, 0)] * (MOST_AXES - len(geometry)) + list(geometry))


def slide(
    call: NativeCall, target: str, geometry: Geometry, operands: Arrays, results: Specs, **attributes: Any
) -> Arrays:
    """Calls a target on images, kernels and vectors."""

    def widened(name: str, shape: Shape) -> Shape:
        batch = int(call.buffers[name].row_axis is not None)
        return shape if len(shape) == 1 else (*shape[:batch], *[1] * (MOST_AXES - len(geometry)), *shape[batch:])

    def reshaped(array: jax.Array, shape: Shape) -> jax.Array:
        return array.reshape(*array.shape[: len(call.groups)], *shape)

    numbers = [(axis.stride, axis.dilation, axis.input_dilation, axis.low) for axis in in_three_axes(geometry)]
    written = call(
        target,
        {name: reshaped(array, widened(name, call.shape(array))) for name, array in operands.items()},
        {name: Spec(widened(name, shape), dtype) for name, (shape, dtype) in results.items()},
        geometry=sum(numbers, ()),
        **attributes,
    )
    return {name: reshaped(array, results[name].shape) for name, array in written.items()}
