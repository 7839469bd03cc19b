"""The signature and the checks."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_xsmm._core import activations, arguments
from jax_xsmm._core.activations import Activation
from jax_xsmm._core.arguments import static
from jax_xsmm._core.sharding import on_auto_axes, product_spec, spec_of
from jax_xsmm._ops.kernels.layouts import Kernel, KernelLike, checked_kernel


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layer:
    x: jax.Array
    kernel: Kernel
    bias: jax.Array | None
    activation: str | None = static()
    compute: np.dtype = static()
    out_dtype: np.dtype = static()


@dataclasses.dataclass(frozen=True)
class Functions:
    """What is public, over the native form or over the equations."""

    evaluate: Callable[[Layer], jax.Array]

    def dense(
        self,
        x: ArrayLike,
        kernel: KernelLike,
        bias: ArrayLike | None = None,
        *,
        activation: Activation = None,
        dtype: DTypeLike | None = None,
        out_dtype: DTypeLike | None = None,
    ) -> jax.Array:
        """`activation(x @ kernel + bias)`.

        Args:
            x: `[..., C]`.
            kernel: `[C, K]`: an array, a `PackedKernel` or a `CompressedKernel`.
            bias: `[K]`, added in float32.
            activation: None, "relu", "sigmoid", "tanh", "gelu" or "silu", or that function of `jax.nn`.
            dtype: The type that `x` and `kernel` are rounded to; by default their promotion. Sums are float32.
            out_dtype: The result's type; by default `dtype`.

        Returns:
            `[..., K]`.
        """
        x, kernel = arguments.array("x", x), checked_kernel("kernel", kernel)
        if x.shape[-1:] != kernel.shape[:1]:
            raise ValueError(
                f"x must have shape [..., {kernel.shape[0]}] to match kernel {kernel.shape}, got {x.shape}"
            )
        bias = arguments.optional("bias", bias, kernel.shape[1:])
        compute, out_dtype = arguments.layer_types(dtype, out_dtype, x=x, kernel=kernel)
        arguments.require_real(compute, bias=bias)
        layer = Layer(x, kernel, bias, activations.name_of(activation), compute, out_dtype)
        columns = spec_of(kernel)[1] if isinstance(kernel, jax.Array) else None
        return on_auto_axes(self.evaluate, layer, product_spec(spec_of(x)[:-1], columns))
