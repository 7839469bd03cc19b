"""A script that needs only JAX, and knows nothing of jax_xsmm. It prints the loss of each step."""

import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(0)
x = rng.standard_normal((64, 8, 32), np.float32)
weights = [rng.standard_normal(shape, np.float32) / 8 for shape in [(3, 32, 32), (32, 64), (64, 64), (64, 32)]]


def loss(weights):
    window, kernel, recurrent_kernel, head = weights

    def cell(h, x):
        return jnp.tanh(x @ kernel + h @ recurrent_kernel), None

    features = jax.lax.conv_general_dilated(x, window, (1,), "SAME", dimension_numbers=("NWC", "WIO", "WNC"))
    h, _ = jax.lax.scan(cell, jnp.zeros((len(x), 64)), features)
    return ((h @ head - x[:, -1]) ** 2).mean()


@jax.jit
def step(weights):
    value, gradients = jax.value_and_grad(loss)(weights)
    return value, [weight - 0.3 * gradient for weight, gradient in zip(weights, gradients)]


for _ in range(200):
    value, weights = step(weights)
    print(value)
