"""Convolutional models in Flax."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.cases import Shape
from benchmarks.programs import images
from benchmarks.programs.recurrent import KEY, normal


def normalised(x: jax.Array, features: int, side: int, stride: int = 1, groups: int = 1) -> jax.Array:
    x = nn.Conv(features, (side, side), stride, side // 2, feature_group_count=groups, use_bias=False)(x)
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
        return nn.Dense(10)(x.mean((1, 2)))


class MobileNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(normalised(x, 32, 3))
        for width, stride in (64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2):
            x = nn.relu(normalised(x, x.shape[-1], 3, stride, x.shape[-1]))
            x = nn.relu(normalised(x, width, 1))
        return nn.Dense(10)(x.mean((1, 2)))


class Digits(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.max_pool(nn.relu(nn.Conv(32, (3, 3))(x)), (2, 2), (2, 2))
        x = nn.avg_pool(nn.relu(nn.Conv(64, (3, 3))(x)), (2, 2), (2, 2))
        return nn.Dense(10)(nn.relu(nn.Dense(256)(x.reshape(len(x), -1))))


class Atari(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for features, side, stride in (32, 8, 4), (64, 4, 2), (64, 3, 1):
            x = nn.relu(nn.Conv(features, (side, side), stride, "VALID")(x))
        return nn.Dense(6)(nn.relu(nn.Dense(512)(x.reshape(len(x), -1))))


class AtariInScan(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scan = nn.scan(lambda net, _, x: (None, net(x)), variable_broadcast="params", split_rngs={"params": False})
        return scan(Atari(), None, x.reshape(4, -1, *x.shape[1:]))[1]


class Decoder(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for features in 128, 64, 32:
            x = nn.relu(nn.GroupNorm(8, epsilon=1e-5)(nn.ConvTranspose(features, (4, 4), (2, 2))(x)))
        return nn.Conv(3, (3, 3))(x)


def _program(model: nn.Module, draw: Callable[[Shape], Any], shape: Shape) -> Any:
    def loss(params: Any, statistics: Any, x: jax.Array) -> Any:
        y, updated = model.apply({"params": params} | statistics, x, mutable=["batch_stats"])
        return jnp.mean((y - 1) ** 2), updated

    x = jnp.asarray(draw(shape))
    variables = dict(jax.jit(model.init)(KEY(), x))
    return loss, variables.pop("params"), (variables, x)


_ENSEMBLE: Any = nn.vmap(Atari, variable_axes={"params": 0}, split_rngs={"params": True}, in_axes=None, axis_size=3)
_RESNET20, _RESNET18 = ResNet((16, 32, 64), 3), ResNet((64, 128, 256, 512), 2)
_SMALL, _FRAMES = (32, 32, 32, 3), (32, 84, 84, 4)
_MODELS: dict[str, Any] = {
    "resnet20": (_RESNET20, images.photographs, _SMALL),
    "resnet18": (_RESNET18, images.photographs, _SMALL),
    "resnet20_digits": (_RESNET20, images.digits, _SMALL),
    "resnet18_digits": (_RESNET18, images.digits, _SMALL),
    "digits": (Digits(), images.digits, (64, 28, 28, 1)),
    "atari": (Atari(), images.photographs, _FRAMES),
    "atari_in_scan": (AtariInScan(), images.photographs, _FRAMES),
    "atari_ensemble": (_ENSEMBLE(), images.photographs, _FRAMES),
    "mobilenet": (MobileNet(), images.photographs, _SMALL),
    "decoder": (Decoder(), lambda shape: normal(*shape), (32, 4, 4, 256)),
}
PROGRAMS = {name: functools.partial(_program, *row) for name, row in _MODELS.items()}
