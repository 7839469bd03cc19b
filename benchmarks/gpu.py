"""Times a step of each Flax layer beside Flax's own, on a GPU: `python -m benchmarks.gpu`."""

import functools
import sys
import timeit
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import jax_xsmm.linen as jx_nn

# Each takes a library and a compute type. Beside it is the shape of its input.
LAYERS: dict[str, tuple[Callable[[Any, Any], nn.Module], tuple[int, ...]]] = {
    "Dense": (lambda layers, dtype: layers.Dense(4096, dtype=dtype), (8192, 4096)),
    "Conv": (lambda layers, dtype: layers.Conv(128, (3, 3), dtype=dtype), (128, 56, 56, 128)),
    "BatchNorm": (lambda layers, dtype: layers.BatchNorm(False, dtype=dtype), (128, 56, 56, 128)),
    "LayerNorm": (lambda layers, dtype: layers.LayerNorm(dtype=dtype), (65536, 1024)),
    "LSTM": (lambda layers, dtype: layers.RNN(nn.OptimizedLSTMCell(1024, dtype=dtype)), (256, 100, 1024)),
    "GRU": (lambda layers, dtype: layers.RNN(nn.GRUCell(256, dtype=dtype)), (64, 100, 256)),
}


def step_of(layer: nn.Module, x: jax.Array) -> Callable[[], Any]:
    def loss(variables: Any, x: jax.Array) -> jax.Array:
        y, _ = layer.apply(variables, x, mutable="batch_stats")
        return jnp.square(y).sum()

    step = functools.partial(jax.jit(jax.grad(loss, (0, 1))), layer.init(jax.random.key(0), x), x)
    return lambda: jax.block_until_ready(step())


def main() -> None:
    if jax.default_backend() != "gpu":
        sys.exit("JAX finds no GPU")
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}")
    for name, (layer, shape) in LAYERS.items():
        for dtype in "float32", "bfloat16":
            x = jax.random.normal(jax.random.key(1), shape, dtype)
            steps = [step_of(layer(layers, dtype), x) for layers in (nn, jx_nn)]
            stock, ours = map(min, zip(*([timeit.timeit(step, number=5) / 5 for step in steps] for _ in range(6))))
            print(f"{name:10} {dtype:9} Flax {stock * 1e3:6.2f} ms, ours {ours * 1e3:6.2f} ms: {stock / ours:.2f}")


if __name__ == "__main__":
    main()
