"""The fully connected layer: its arguments and its equation."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_xsmm import _activations, _arguments
from jax_xsmm._activations import Activation
from jax_xsmm._arguments import static
from jax_xsmm._kernel_layouts import Kernel, KernelLike, checked_kernel, unpack
from jax_xsmm._sharding import on_auto_axes, product_spec, spec_of
from jax_xsmm.reference._arithmetic import product


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layer:
    x: jax.Array
    kernel: Kernel
    bias: jax.Array | None
    activation: str | None = static()
    compute: np.dtype = static()
    out_dtype: np.dtype = static()


def checked(
    x: ArrayLike,
    kernel: KernelLike,
    bias: ArrayLike | None,
    activation: Activation,
    dtype: DTypeLike | None,
    out_dtype: DTypeLike | None,
) -> Layer:
    x, kernel = _arguments.array("x", x), checked_kernel("kernel", kernel)
    if x.shape[-1:] != kernel.shape[:1]:
        raise ValueError(f"x must have shape [..., {kernel.shape[0]}] to match kernel {kernel.shape}, got {x.shape}")
    bias = _arguments.optional("bias", bias, kernel.shape[1:])
    compute, out_dtype = _arguments.layer_types(dtype, out_dtype, x=x, kernel=kernel)
    _arguments.require_real(compute, bias=bias)
    return Layer(x, kernel, bias, _activations.name_of(activation), compute, out_dtype)


def evaluate(layer: Layer) -> jax.Array:
    z = product(layer.x, unpack(layer.kernel), layer.compute)
    if layer.bias is not None:
        z += jax.lax.broadcast_to_rank(layer.bias.astype(z.dtype), z.ndim)
    return _activations.activate(layer.activation, z).astype(layer.out_dtype)


def run(implementation: Callable[[Layer], jax.Array], layer: Layer) -> jax.Array:
    columns = spec_of(layer.kernel)[1] if isinstance(layer.kernel, jax.Array) else None
    return on_auto_axes(implementation, layer, product_spec(spec_of(layer.x)[:-1], columns))


def dense(
    x: ArrayLike,
    kernel: KernelLike,
    bias: ArrayLike | None = None,
    *,
    activation: Activation = None,
    dtype: DTypeLike | None = None,
    out_dtype: DTypeLike | None = None,
) -> jax.Array:
    """`jax_xsmm.dense` in plain JAX: `[..., C]`, `[C, K]` and `[K]` give `[..., K]`."""
    return run(evaluate, checked(x, kernel, bias, activation, dtype, out_dtype))
