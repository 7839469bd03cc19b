"""A user's module. The pickles in data/ name it and what it holds, so nothing here may move."""

import jax.numpy as jnp
import numpy as np
from flax import nnx


def ramp(key, shape, dtype=jnp.float32):
    """Most of Flax's initialisers are closures, which cannot be pickled."""
    return jnp.linspace(-1, 1, np.prod(shape), dtype=dtype).reshape(shape)


class Doubled(nnx.Linear):
    def __call__(self, inputs):
        return 2 * super().__call__(inputs)
