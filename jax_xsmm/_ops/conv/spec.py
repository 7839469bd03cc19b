"""The signature and the checks."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_xsmm._core import activations, arguments
from jax_xsmm._core.activations import Activation
from jax_xsmm._core.arguments import Shape, static
from jax_xsmm._core.fallback import is_algorithm
from jax_xsmm._ops.product.epilogue import Epilogue
from jax_xsmm._ops.windows.geometry import Geometry, Padding, Steps, checked_geometry, integers, over_images


class Filter(NamedTuple):
    """All of a convolution but its batch and its numbers."""

    geometry: Geometry
    groups: int
    inputs: int  # Channels, over all groups.
    outputs: int
    exact: bool  # Whether the products must be summed directly.

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.inputs == self.outputs > 1

    @property
    def is_pointwise(self) -> bool:
        return self.groups == 1 and all(axis[1:] == (1, 1, axis.dilation, 1, 0, 0) for axis in self.geometry)

    @property
    def may_use_winograd(self) -> bool:
        is_3x3 = [axis[1:5] for axis in self.geometry][-2:] == [(3, 1, 1, 1)] * 2
        return is_3x3 and self.groups == 1 and not self.exact

    def shapes(self, batch: int) -> dict[str, Shape]:
        return {
            "x": (batch, *self.geometry.each("size"), self.inputs),
            "kernel": (*self.geometry.each("window"), self.inputs // self.groups, self.outputs),
            "y": (batch, *self.geometry.each("outputs"), self.outputs),
        }


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layer:
    kernel: jax.Array
    epilogue: Epilogue
    filter: Filter = static()
    compute: np.dtype = static()
    out_dtype: np.dtype = static()
    panels: jax.Array | None = None  # The kernel again, packed in the type that it is computed in.
    x_scale: jax.Array | None = None  # `[N, C]`, by which a float32 pointwise layer first multiplies `x`.


def is_exact(precision: Any) -> bool:
    if is_algorithm(precision):
        raise ValueError(f"precision must be None or a jax.lax.Precision, got the algorithm {precision!r}")
    given = jax.default_matmul_precision.value if precision is None else precision
    return is_algorithm(given) or jax.lax.Precision.HIGHEST in map(jax.lax.Precision, jax.tree.leaves(given))


@dataclasses.dataclass(frozen=True)
class Functions:
    """What is public, over the native form or over the equations. That takes images with one batch axis."""

    evaluate: Callable[[jax.Array, Layer], jax.Array]

    def conv(
        self,
        x: ArrayLike,
        kernel: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        strides: Steps = 1,
        padding: Padding = "SAME",
        dilation: Steps = 1,
        input_dilation: Steps = 1,
        groups: int = 1,
        residual: ArrayLike | None = None,
        activation: Activation = None,
        precision: jax.lax.PrecisionLike = None,
        dtype: DTypeLike | None = None,
        out_dtype: DTypeLike | None = None,
    ) -> jax.Array:
        """`activation(convolution + bias + residual)`, as `lax.conv_general_dilated` has it with channels last.

        Args:
            x: `[..., *space, C]`, with one, two or three spatial axes.
            kernel: `[*window, C / groups, K]`.
            bias: `[K]`, added in float32.
            strides: An integer, or one for each spatial axis. So are the two dilations.
            padding: "SAME", "SAME_LOWER", "VALID", an integer, or an integer or `(low, high)` for each axis. Negative
                numbers crop.
            dilation: The distance between the window's taps.
            input_dilation: The distance that the pixels of `x` are spread to, which makes it a transposed convolution.
                It needs padding in numbers.
            groups: Each of this many runs of output channels reads its own run of input channels.
            residual: Shaped as the result, and added in float32.
            activation: As for `dense`.
            precision: `Precision.HIGHEST` rules out Winograd's algorithm, which float32 may otherwise use.
            dtype: The type that `x` and `kernel` are rounded to; by default their promotion. Sums are float32.
            out_dtype: The result's type; by default `dtype`.

        Returns:
            `[..., *space', K]`.
        """
        x, kernel = arguments.array("x", x), arguments.array("kernel", kernel)
        if not 3 <= kernel.ndim <= 5:
            raise ValueError(f"kernel must have shape [*window, C / groups, K] with 3 to 5 axes, got {kernel.shape}")
        geometry = checked_geometry(x, kernel.shape[:-2], strides, padding, dilation, input_dilation)
        (groups,), (inputs, outputs) = integers("groups", groups, 1), kernel.shape[-2:]
        if outputs % groups:
            raise ValueError(f"groups must divide the {outputs} outputs of kernel {kernel.shape}, got {groups}")
        if x.shape[-1] != groups * inputs:
            raise ValueError(
                f"x must have {groups * inputs} channels to match kernel {kernel.shape} and groups={groups}, "
                f"got shape {x.shape}"
            )
        filter = Filter(geometry, groups, x.shape[-1], outputs, is_exact(precision))
        batch, image = x.shape[: -len(geometry) - 1], filter.shapes(0)["y"][1:]
        added = arguments.present(
            bias=arguments.optional("bias", bias, (outputs,)),
            residual=arguments.optional("residual", residual, batch + image),
        )
        compute, out_dtype = arguments.layer_types(dtype, out_dtype, x=x, kernel=kernel)
        arguments.require_real(compute, **added)

        def evaluate(images: jax.Array, layer: Layer) -> jax.Array:
            epilogue = layer.epilogue.reshaped(lambda array: array.reshape(images.shape[0], *image))
            return self.evaluate(images, dataclasses.replace(layer, epilogue=epilogue))

        layer = Layer(kernel, Epilogue(added, activations.name_of(activation)), filter, compute, out_dtype)
        return over_images(evaluate, x, len(geometry), layer)
