"""Work that is divided for more threads than this machine has gives the same results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, normal

import jax_xsmm as jx
from jax_xsmm import _extension

LENGTHS, RESETS = np.arange(150) * 7 % 10, np.arange(150 * 9).reshape(150, 9) % 11 == 0
LAYERS = {
    "dense": (lambda x, kernel, bias: jx.dense(x, kernel, bias, activation="tanh"), [(5000, 130), (130, 150), (150,)]),
    "narrow": (lambda x, kernel, bias: jx.dense(x, kernel, bias, activation="tanh"), [(3000, 3000), (3000, 20), (20,)]),
    "conv": (lambda x, kernel: jx.conv(x, kernel, strides=2), [(6, 40, 40, 32), (3, 3, 32, 64)]),
    "winograd": (jx.conv, [(8, 24, 24, 48), (3, 3, 48, 48)]),
    "layer_norm": (jx.layer_norm, [(20, 70_000), (70_000,)]),
    "group_norm": (lambda x, scale: jx.group_norm(x, scale, groups=4), [(5, 6000, 40), (40,)]),
    "lstm": (
        lambda x, kernel, recurrent, projection: jx.lstm(
            x, kernel, recurrent, projection=projection, lengths=LENGTHS, resets=RESETS
        )[0],
        [(150, 9, 120), (120, 512), (40, 512), (128, 40)],
    ),
    "gru": (
        lambda x, kernel, recurrent, bias: jx.gru(x, kernel, recurrent, bias, reset_after=False, mask=~RESETS)[0],
        [(150, 9, 120), (120, 390), (130, 390), (390,)],
    ),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", LAYERS)
def test_plans_for_many_threads(name):
    layer, shapes = LAYERS[name]
    arrays = [normal(seed, *shape, scale=0.1 if seed else 1) for seed, shape in enumerate(shapes)]
    step = jax.jit(jax.grad(lambda arrays: jnp.sin(layer(*arrays)).sum()))
    expected = jax.block_until_ready(step(arrays))
    try:
        for threads in 7, 64:
            _extension.plan_for(threads)
            assert_close(step(arrays), expected, 2e-5)
            assert _extension.last_call()[1] > min(threads - 1, 16)
    finally:
        _extension.plan_for(0)
