"""The signature and the checks."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_xsmm._core import activations, arguments
from jax_xsmm._core.activations import Activation
from jax_xsmm._core.arguments import static
from jax_xsmm._core.sharding import on_auto_axes, on_shards, spec_of, unless_used
from jax_xsmm._ops.kernels.layouts import Kernel, KernelLike, checked_kernel
from jax_xsmm._ops.product.epilogue import LIKE_Y, Epilogue


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layer:
    x: jax.Array
    kernel: Kernel
    epilogue: Epilogue
    compute: np.dtype = static()
    out_dtype: np.dtype = static()
    panels: jax.Array | None = None  # A plain kernel again, packed in the type that it is computed in.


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
        residual: ArrayLike | None = None,
        activation: Activation = None,
        dtype: DTypeLike | None = None,
        out_dtype: DTypeLike | None = None,
    ) -> jax.Array:
        """`activation(x @ kernel + bias + residual)`.

        Args:
            x: `[..., C]`.
            kernel: `[C, K]`: an array, a `PackedKernel` or a `CompressedKernel`.
            bias: `[K]`, added in float32.
            residual: `[..., K]`, likewise.
            activation: None, "relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "mish", "softplus", "sigmoid",
                "tanh", "hard_sigmoid" or "hard_swish", or that function of `jax.nn`; or "exact_gelu".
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
        added = arguments.present(
            bias=arguments.optional("bias", bias, kernel.shape[1:]),
            residual=arguments.optional("residual", residual, x.shape[:-1] + kernel.shape[1:]),
        )
        compute, out_dtype = arguments.layer_types(dtype, out_dtype, x=x, kernel=kernel)
        arguments.require_real(compute, **added)
        layer = Layer(x, kernel, Epilogue(added, activations.name_of(activation)), compute, out_dtype)
        rows, (depth, columns) = spec_of(x)[:-1], spec_of(kernel) if isinstance(kernel, jax.Array) else (None, None)
        depth, columns = unless_used(depth, rows), unless_used(columns, rows)
        # JAX cannot lower the gradient of a `shard_map` inside another.
        if (depth or columns or any(rows[1:])) and not jax.sharding.get_abstract_mesh().manual_axes:
            return self._on_shards(layer, rows, depth, columns)
        return on_auto_axes(self.evaluate, layer, jax.P(*rows, columns))

    def _on_shards(self, layer: Layer, rows: Sequence[Any], depth: Any, columns: Any) -> jax.Array:
        """Each device multiplies the shares that an Explicit mesh has given it, so that nothing is gathered."""

        def share(x: jax.Array, kernel: Kernel, *arrays: jax.Array) -> jax.Array:
            epilogue = Epilogue(dict(zip(layer.epilogue.arrays, arrays)), layer.epilogue.activation)
            if depth is None:
                return on_auto_axes(self.evaluate, Layer(x, kernel, epilogue, layer.compute, layer.out_dtype), jax.P())
            product = Layer(x, kernel, Epilogue({}, None), layer.compute, arguments.sum_type(layer.compute))
            return epilogue(jax.lax.psum(on_auto_axes(self.evaluate, product, jax.P()), depth)).astype(layer.out_dtype)

        specs = [jax.P(*rows, depth), jax.P(depth, columns) if depth or columns else jax.P()]
        specs += [jax.P(*rows, columns) if name in LIKE_Y else jax.P(columns) for name in layer.epilogue.arrays]
        return on_shards(share, (layer.x, layer.kernel, *layer.epilogue.arrays.values()), specs, jax.P(*rows, columns))
