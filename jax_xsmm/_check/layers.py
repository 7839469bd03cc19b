"""The layers that are checked and timed. Each takes `jax_xsmm` or its reference, and then its operands."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Shape = tuple[int, ...]


class Layer(NamedTuple):
    function: Callable[..., jax.Array]
    shapes: tuple[Shape, ...]
    dtypes: tuple[str, ...] = "float32", "bfloat16"

    def operands(self, dtype: str) -> list[np.ndarray]:
        """The same numbers in every floating-point type. Those after the first are scaled as weights are."""
        rng = np.random.default_rng(0)
        if "int8" in self.dtypes:
            return [rng.integers(-128, 128, shape, np.int8) for shape in self.shapes]
        scales = [1, *(np.prod(shape[:-1]) ** -0.5 for shape in self.shapes[1:])]
        numbers = (scale * rng.standard_normal(shape) for scale, shape in zip(scales, self.shapes))
        return [one.astype(jnp.bfloat16).astype(dtype) for one in numbers]

    def step(self, ops: Any) -> Any:
        """Gives the result and, unless it is whole numbers, every gradient."""

        def value_and_gradients(*operands: jax.Array) -> list[jax.Array]:
            if "int8" in self.dtypes:
                return [self.function(ops, *operands)]
            y, pullback = jax.vjp(lambda *operands: self.function(ops, *operands), *operands)
            return [y, *pullback((jnp.arange(y.size) % 7 - 3).astype(y.dtype).reshape(y.shape))]

        return jax.jit(value_and_gradients)


def _dense(ops: Any, *operands: jax.Array) -> jax.Array:
    return ops.dense(*operands, activation="gelu")


def _conv(ops: Any, x: jax.Array, kernel: jax.Array) -> jax.Array:
    return ops.conv(x, kernel, groups=x.shape[-1] // kernel.shape[-2], activation="silu")


def _attention(ops: Any, x: jax.Array) -> jax.Array:
    return ops.dot_product_attention(*x, is_causal=True)


def _lstm(ops: Any, *operands: jax.Array) -> jax.Array:
    return ops.lstm(*operands)[0]


# Sizes that leave partly filled tiles, and are large enough for several threads.
CHECKED = {
    "dense": Layer(_dense, ((301, 259), (259, 203), (203,))),
    "dense after ReLU": Layer(lambda ops, x, w: ops.dense(jax.nn.relu(x - 1), w), ((96, 300), (300, 260))),
    "dense, three rows": Layer(_dense, ((3, 515), (515, 1030))),
    "conv": Layer(_conv, ((4, 19, 21, 35), (3, 3, 35, 50))),
    "depthwise conv": Layer(_conv, ((4, 19, 21, 35), (5, 5, 1, 35))),
    "max pool": Layer(lambda ops, x: ops.max_pool(x, (3, 3), 2), ((4, 19, 21, 35),)),
    "attention": Layer(_attention, ((3, 2, 150, 3, 40),)),
    "batch norm": Layer(lambda ops, *operands: ops.batch_norm(*operands)[0], ((1000, 75), (75,), (75,))),
    "layer norm": Layer(lambda ops, *operands: ops.layer_norm(*operands), ((500, 203), (203,), (203,))),
    "lstm": Layer(_lstm, ((37, 12, 45), (45, 280), (70, 280), (280,))),
    "gru": Layer(lambda ops, *operands: ops.gru(*operands)[0], ((5, 12, 45), (45, 600), (200, 600))),
    "linear scan": Layer(lambda ops, b, a: ops.linear_scan(jnp.tanh(a), b), ((100, 4, 75), (4, 75))),
    "brgemm": Layer(lambda ops, a, b: ops.brgemm(a, b, out_dtype=jnp.int32), ((3, 70, 133), (3, 133, 90)), ("int8",)),
}

TIMED = {
    "dense 1024 x 1024 x 1024": Layer(_dense, ((1024, 1024), (1024, 1024), (1024,))),
    "attention 4 x 256 x 6 x 64": Layer(_attention, ((3, 4, 256, 6, 64),)),
    "conv 16 x 32 x 32 x 64": Layer(_conv, ((16, 32, 32, 64), (3, 3, 64, 64))),
    "lstm 64 x 32 x 256": Layer(_lstm, ((64, 32, 256), (256, 1024), (256, 1024), (1024,))),
}
