"""Image classifiers in Flax, with frozen batch norm: forward passes, and fine-tuning."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from benchmarks.networks import CLASSES, MOBILE, RESIDUAL, Mobile
from benchmarks.programs import images
from benchmarks.programs.recurrent import KEY


def normalised(frozen: bool, x: jax.Array, features: int, side: int = 1, stride: int = 1, groups: int = 1) -> jax.Array:
    """A strided layer pads its image first, as Keras's applications do."""
    margin = side // 2
    if stride > 1 and margin:
        x, margin = jnp.pad(x, [(0, 0), (margin, margin), (margin, margin), (0, 0)]), 0
    x = nn.Conv(features, (side, side), stride, margin, feature_group_count=groups, use_bias=False)(x)
    return nn.BatchNorm(frozen, momentum=0.0)(x)


class MobileNet(nn.Module):
    plan: Mobile

    @nn.compact
    def __call__(self, x: jax.Array, frozen: bool = True) -> jax.Array:
        layer, outer = functools.partial(normalised, frozen), getattr(nn, self.plan.activation)
        squeeze, excite = (getattr(nn, name) for name in self.plan.excite)
        x = outer(layer(x, self.plan.stem, 3, 2))
        for block in self.plan.blocks:
            activation = getattr(nn, block.activation)
            y = x if block.hidden == x.shape[-1] else activation(layer(x, block.hidden))
            y = activation(layer(y, block.hidden, block.side, block.stride, block.hidden))
            if block.squeezed:
                squeezed = squeeze(nn.Conv(block.squeezed, (1, 1))(y.mean((1, 2), keepdims=True)))
                y = y * excite(nn.Conv(block.hidden, (1, 1))(squeezed))
            y = layer(y, block.outputs)
            x = x + y if x.shape == y.shape else y
        x = outer(layer(x, self.plan.head[0])).mean((1, 2))
        for width in self.plan.head[1:]:
            x = outer(nn.Dense(width)(x))
        return nn.Dense(CLASSES)(x)


class ResNet(nn.Module):
    stages: tuple[int, ...]
    bottleneck: bool

    @nn.compact
    def __call__(self, x: jax.Array, frozen: bool = True) -> jax.Array:
        layer = functools.partial(normalised, frozen)
        x = nn.max_pool(nn.relu(layer(x, 64, 7, 2)), (3, 3), (2, 2), [(1, 1), (1, 1)])
        for stage, blocks in enumerate(self.stages):
            for index in range(blocks):
                width, stride = 64 << stage, 2 if stage and not index else 1
                y = nn.relu(layer(nn.relu(layer(x, width)) if self.bottleneck else x, width, 3, stride))
                y = layer(y, 4 * width) if self.bottleneck else layer(y, width, 3)
                x = nn.relu(y + (x if x.shape == y.shape else layer(x, y.shape[-1], 1, stride)))
        return nn.Dense(CLASSES)(x.mean((1, 2)))


MODELS = {name: MobileNet(plan) for name, plan in MOBILE.items()} | {
    name: ResNet(*plan) for name, plan in RESIDUAL.items()
}


@functools.cache
def calibrated(name: str) -> Any:
    """Random weights, with the statistics that they give on photographs, so that no layer dies or saturates."""
    x = images.photographs((4, 224, 224, 3))
    return jax.jit(lambda x: (variables := MODELS[name].init(KEY(), x)) | _statistics(name, variables, x))(x)


def _statistics(name: str, variables: Any, x: jax.Array) -> Any:
    return MODELS[name].apply(variables, x, frozen=False, mutable=["batch_stats"])[1]


def _fine_tuning(name: str, trained: slice) -> Any:
    """Some of the layers learn, counted in the order that they run."""
    variables, x = calibrated(name), jnp.asarray(images.photographs((8, 224, 224, 3)))
    numbers = range(len(variables["batch_stats"]))[trained]
    names = {"Dense_0", *(f"{kind}_{number}" for kind in ("Conv", "BatchNorm") for number in numbers)}
    params, others = ({key: one for key, one in variables["params"].items() if (key in names) == own} for own in (1, 0))

    def loss(params: Any, fixed: Any, x: jax.Array, labels: jax.Array) -> jax.Array:
        logits = MODELS[name].apply(fixed | {"params": fixed["params"] | params}, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return loss, params, (variables | {"params": others}, x, jnp.arange(len(x)))


PROGRAMS = {
    "resnet18_frozen_norms": functools.partial(_fine_tuning, "resnet18", slice(None)),
    "resnet18_last_stage": functools.partial(_fine_tuning, "resnet18", slice(-5, None)),
    "mobilenet_v2_frozen_norms": functools.partial(_fine_tuning, "mobilenet_v2", slice(None)),
}
