"""Convolutional models."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.contenders.pytorch import own_kernel
from benchmarks.twins.layers import Layers


def normalised(layers: Layers, numbers: Iterator[int], x: Tensor, stride: int = 1) -> Tensor:
    number = next(numbers)
    return layers.batch_norm(f"BatchNorm_{number}", layers.conv(f"Conv_{number}", x, stride))


def resnet(stages: int, blocks: int, layers: Layers, x: Tensor) -> Tensor:
    block = functools.partial(normalised, layers, itertools.count())
    x = block(x).relu_()
    for stage, index in itertools.product(range(stages), range(blocks)):
        stride = 2 if stage and not index else 1
        x = block(block(x, stride).relu_()).add_(x if stride == 1 else block(x, stride)).relu_()
    return layers.linear("Dense_0", x.mean((2, 3)))


def mobilenet(layers: Layers, x: Tensor) -> Tensor:
    block = functools.partial(normalised, layers, itertools.count())
    x = block(x).relu_()
    for stride in 1, 2, 1, 2, 1, 2:
        x = block(block(x, stride).relu_()).relu_()
    return layers.linear("Dense_0", x.mean((2, 3)))


def flat_head(layers: Layers, x: Tensor, scope: str = "", member: Any = ()) -> Tensor:
    hidden = layers.linear(f"{scope}Dense_1", x.movedim(1, -1).flatten(1), member).relu_()
    return layers.linear(f"{scope}Dense_0", hidden, member)


def digits(layers: Layers, x: Tensor) -> Tensor:
    x = functional.max_pool2d(layers.conv("Conv_0", x).relu_(), 2)
    return flat_head(layers, functional.avg_pool2d(layers.conv("Conv_1", x).relu_(), 2))


def atari(layers: Layers, x: Tensor, scope: str = "", member: Any = ()) -> Tensor:
    for index, stride in enumerate((4, 2, 1)):
        x = layers.conv(f"{scope}Conv_{index}", x, stride, 0, member).relu_()
    return flat_head(layers, x, scope, member)


def decoder(layers: Layers, x: Tensor) -> Tensor:
    for index in range(3):
        kernel = layers.weight(f"ConvTranspose_{index}/kernel", lambda kernel: own_kernel(kernel, True))
        x = functional.conv_transpose2d(x, kernel, layers.weight(f"ConvTranspose_{index}/bias"), 2, 1)
        x = functional.group_norm(x, 8, *layers.affine(f"GroupNorm_{index}")).relu_()
    return layers.conv("Conv_0", x)


def _loss(model: Callable[..., Tensor], layers: Layers, *arrays: Tensor) -> Tensor:
    return (model(layers, arrays[-1].movedim(-1, 1)) - 1).square().mean()


_MODELS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(["resnet20", "resnet20_digits"], functools.partial(resnet, 3, 3)),
    **dict.fromkeys(["resnet18", "resnet18_digits"], functools.partial(resnet, 4, 2)),
    "digits": digits,
    "atari": atari,
    "atari_in_scan": lambda layers, x: torch.stack([atari(layers, one, "Atari_0/") for one in x.chunk(4)]),
    "atari_ensemble": lambda layers, x: torch.stack([atari(layers, x, member=member) for member in range(3)]),
    "mobilenet": mobilenet,
    "decoder": decoder,
}
TWINS: dict[str, Callable[..., Tensor]] = {name: functools.partial(_loss, model) for name, model in _MODELS.items()}
