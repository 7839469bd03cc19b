"""Train the model of train_mlp.py, fold its batch norms away, and run it in int8 with jx.brgemm.

Weights become int8 with one scale per output unit. Pixels and ReLU outputs are never negative, so they become uint8
with one scale per layer. Each layer is one native call: integer product, bias, rescaling, ReLU and rounding.
"""

import timeit
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

import digits
import jax_xsmm as jx
import train_mlp
from training import PyTree

INT8_MAX = 127
UINT8_MAX = 255


class FloatLayer(NamedTuple):
    kernel: jax.Array
    bias: jax.Array


class Int8Layer(NamedTuple):
    kernel: jax.Array
    bias: jax.Array  # in units of the integer sums, because jx.brgemm adds it before scaling
    scale: jax.Array  # from those units to the output's


@jax.jit
def fold_batch_norm(params: PyTree, running: list[jx.Statistics]) -> list[FloatLayer]:
    """With fixed statistics batch norm is affine, so the dense layer before it can absorb it."""
    layers = []
    for layer, statistics in zip(params["hidden"], running, strict=True):
        gain = layer["scale"] * jax.lax.rsqrt(statistics.var + train_mlp.EPSILON)
        layers.append(FloatLayer(layer["kernel"] * gain, layer["bias"] - statistics.mean * gain))
    return [*layers, FloatLayer(**params["output"])]


def step_size(magnitude: jax.Array, largest_integer: int) -> jax.Array:
    """The real value of one integer step. A unit that is always zero gets an arbitrary one, not a division by zero."""
    return jnp.where(magnitude > 0, magnitude, 1) / largest_integer


def quantize_layer(layer: FloatLayer, input_step: jax.Array | float, output_step: jax.Array | float) -> Int8Layer:
    kernel_step = step_size(jnp.abs(layer.kernel).max(axis=0), INT8_MAX)
    sum_step = input_step * kernel_step
    kernel = jnp.round(layer.kernel / kernel_step).astype(jnp.int8)
    return Int8Layer(kernel, layer.bias / sum_step, sum_step / output_step)


@jax.jit
def quantize(layers: list[FloatLayer], calibration_images: jax.Array) -> list[Int8Layer]:
    """Fit each layer's range to the largest activation that `calibration_images` cause in it."""
    *hidden, output = layers
    x, input_step = calibration_images, jnp.float32(1 / UINT8_MAX)
    quantized = []
    for layer in hidden:
        x = jx.dense(x, layer.kernel, layer.bias, activation="relu")
        output_step = step_size(x.max(), UINT8_MAX)
        quantized.append(quantize_layer(layer, input_step, output_step))
        input_step = output_step
    return [*quantized, quantize_layer(output, input_step, output_step=1.0)]


@jax.jit
def predict_float32(layers: list[FloatLayer], x: jax.Array) -> jax.Array:
    *hidden, output = layers
    for layer in hidden:
        x = jx.dense(x, layer.kernel, layer.bias, activation="relu")
    return jx.dense(x, output.kernel, output.bias)


@jax.jit
def predict_int8(layers: list[Int8Layer], images: jax.Array) -> jax.Array:
    *hidden, output = layers
    x = jnp.round(images * UINT8_MAX).astype(jnp.uint8)
    # jx.brgemm sums a batch of products; a dense layer is a batch of one.
    for kernel, bias, scale in hidden:
        x = jx.brgemm(x[None], kernel[None], bias=bias, scale=scale, post_ops=["relu"], out_dtype=jnp.uint8)
    return jx.brgemm(x[None], output.kernel[None], bias=output.bias, scale=output.scale)


def measure(predict: Callable[..., jax.Array], layers: PyTree, data: digits.Digits) -> str:
    images = jnp.asarray(data.images)
    score = digits.accuracy(predict(layers, images), data.labels)  # This call also compiles.
    seconds = min(timeit.repeat(lambda: predict(layers, images).block_until_ready(), number=1, repeat=30))
    return f"accuracy {score:.1%}, {len(images) / seconds:,.0f} digits/s"


def main() -> None:
    args = train_mlp.make_parser(__doc__).parse_args()
    training_digits, held_out = digits.load()
    run = train_mlp.train(args, training_digits)

    float_layers = fold_batch_norm(run.params, run.state)
    int8_layers = quantize(float_layers, training_digits.images)
    print(f"float32: held-out {measure(predict_float32, float_layers, held_out)}")
    print(f"int8:    held-out {measure(predict_int8, int8_layers, held_out)}")


if __name__ == "__main__":
    main()
