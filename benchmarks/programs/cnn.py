"""Convolutional models in Flax. `cnn_twins` has them in PyTorch, with the same weights and images."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.inputs import seeded_kernel
from benchmarks.programs import images
from benchmarks.programs.cnn_sizes import INPUTS, MEMBERS, MOBILE_BLOCKS, RESNETS, STEPS
from benchmarks.programs.recurrent import KEY


def _seeded(key: jax.Array, shape: Any, dtype: Any = None) -> jax.Array:
    return jnp.asarray(seeded_kernel(tuple(shape)))


Conv = functools.partial(nn.Conv, kernel_init=_seeded)
ConvTranspose = functools.partial(nn.ConvTranspose, kernel_init=_seeded)
Dense = functools.partial(nn.Dense, kernel_init=_seeded)


def normalised(x: jax.Array, features: int, side: int, stride: int = 1, groups: int = 1) -> jax.Array:
    x = Conv(features, (side, side), stride, side // 2, feature_group_count=groups, use_bias=False)(x)
    return nn.BatchNorm(use_running_average=False)(x)


class ResNet(nn.Module):
    widths: tuple[int, ...]
    blocks: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(normalised(x, self.widths[0], 3))
        for width in self.widths:
            for _ in range(self.blocks):
                stride = width // x.shape[-1]
                y = normalised(nn.relu(normalised(x, width, 3, stride)), width, 3)
                x = nn.relu(y + (x if stride == 1 else normalised(x, width, 1, stride)))
        return Dense(10)(x.mean((1, 2)))


class MobileNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(normalised(x, 32, 3))
        for width, stride in MOBILE_BLOCKS:
            x = nn.relu(normalised(x, x.shape[-1], 3, stride, x.shape[-1]))
            x = nn.relu(normalised(x, width, 1))
        return Dense(10)(x.mean((1, 2)))


class Digits(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.max_pool(nn.relu(Conv(32, (3, 3))(x)), (2, 2), (2, 2))
        x = nn.avg_pool(nn.relu(Conv(64, (3, 3))(x)), (2, 2), (2, 2))
        return Dense(10)(nn.relu(Dense(256)(x.reshape(len(x), -1))))


class Atari(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for features, side, stride in (32, 8, 4), (64, 4, 2), (64, 3, 1):
            x = nn.relu(Conv(features, (side, side), stride, "VALID")(x))
        return Dense(6)(nn.relu(Dense(512)(x.reshape(len(x), -1))))


class AtariInScan(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scan = nn.scan(lambda net, _, x: (None, net(x)), variable_broadcast="params", split_rngs={"params": False})
        return scan(Atari(), None, x.reshape(STEPS, -1, *x.shape[1:]))[1]


class Decoder(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for features in 128, 64, 32:
            x = nn.relu(nn.GroupNorm(8, epsilon=1e-5)(ConvTranspose(features, (4, 4), (2, 2))(x)))
        return Conv(3, (3, 3))(x)


def _program(name: str, model: nn.Module) -> Any:
    def loss(params: Any, statistics: Any, x: jax.Array) -> Any:
        y, updated = model.apply({"params": params} | statistics, x, mutable=["batch_stats"])
        return jnp.mean((y - 1) ** 2), updated

    x = jnp.asarray(images.batch(name))
    variables = dict(jax.jit(model.init)(KEY(), x))
    return loss, variables.pop("params"), (variables, x)


_ENSEMBLE: Any = nn.vmap(
    Atari, variable_axes={"params": 0}, split_rngs={"params": True}, in_axes=None, axis_size=MEMBERS
)
_MODELS = {name: ResNet(*sizes) for name, sizes in RESNETS.items()} | {
    "digits": Digits(),
    "atari": Atari(),
    "atari_in_scan": AtariInScan(),
    "atari_ensemble": _ENSEMBLE(),
    "mobilenet": MobileNet(),
    "decoder": Decoder(),
}
PROGRAMS = {name: functools.partial(_program, name, _MODELS[name]) for name in INPUTS}
