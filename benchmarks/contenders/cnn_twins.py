"""The convolutional programs in PyTorch, with channels last and fused Adam. Nothing here may import JAX."""

from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.contenders.pytorch import describe as describe
from benchmarks.contenders.pytorch import own_kernel
from benchmarks.inputs import Arrays, seeded_kernel
from benchmarks.program import Program
from benchmarks.programs import images
from benchmarks.programs.cnn_sizes import MEMBERS, MOBILE_BLOCKS, RESNETS, STEPS


class Function(nn.Module):
    def __init__(self, function: Any, *parts: nn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x, *self.parts)


def relu() -> nn.Module:
    return nn.ReLU(inplace=True)


def normalised(inputs: int, outputs: int, side: int, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, side, stride, side // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def pooled_head(inputs: int) -> list[nn.Module]:
    return [Function(lambda x: x.mean((2, 3))), nn.Linear(inputs, 10)]


def flat_head(inputs: int, hidden: int, outputs: int) -> list[nn.Module]:
    return [
        Function(lambda x: x.movedim(1, -1).flatten(1)),
        nn.Linear(inputs, hidden),
        relu(),
        nn.Linear(hidden, outputs),
    ]


def resnet(widths: tuple[int, ...], blocks: int) -> nn.Module:
    layers, inputs = [normalised(3, widths[0], 3), relu()], widths[0]
    for width in widths:
        for _ in range(blocks):
            stride = width // inputs
            branch = nn.Sequential(normalised(inputs, width, 3, stride), relu(), normalised(width, width, 3))
            skip = nn.Identity() if stride == 1 else normalised(inputs, width, 1, stride)
            layers.append(Function(lambda x, branch, skip: branch(x).add_(skip(x)).relu_(), branch, skip))
            inputs = width
    return nn.Sequential(*layers, *pooled_head(inputs))


def mobilenet() -> nn.Module:
    layers, inputs = [normalised(3, 32, 3), relu()], 32
    for width, stride in MOBILE_BLOCKS:
        layers += [normalised(inputs, inputs, 3, stride, inputs), relu(), normalised(inputs, width, 1), relu()]
        inputs = width
    return nn.Sequential(*layers, *pooled_head(inputs))


def digits() -> nn.Module:
    first, second = nn.Conv2d(1, 32, 3, padding=1), nn.Conv2d(32, 64, 3, padding=1)
    return nn.Sequential(first, relu(), nn.MaxPool2d(2), second, relu(), nn.AvgPool2d(2), *flat_head(3136, 256, 10))


def atari() -> nn.Module:
    layers = [(nn.Conv2d(*sizes), relu()) for sizes in ((4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1))]
    return nn.Sequential(*sum(layers, ()), *flat_head(3136, 512, 6))


def decoder() -> nn.Module:
    layers = [
        (nn.ConvTranspose2d(2 * width, width, 4, 2, 1), nn.GroupNorm(8, width), relu()) for width in (128, 64, 32)
    ]
    return nn.Sequential(*sum(layers, ()), nn.Conv2d(32, 3, 3, padding=1))


MODELS = {
    "digits": digits,
    "atari": atari,
    "atari_in_scan": lambda: Function(lambda x, net: torch.stack([net(one) for one in x.chunk(STEPS)]), atari()),
    "atari_ensemble": lambda: Function(
        lambda x, *nets: torch.stack([net(x) for net in nets]), *(atari() for _ in range(MEMBERS))
    ),
    "mobilenet": mobilenet,
    "decoder": decoder,
}


def _seed(layer: nn.Module) -> None:
    if isinstance(layer, nn.Linear):
        layer.weight.data = torch.from_numpy(seeded_kernel((layer.in_features, layer.out_features))).T.contiguous()
    elif isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
        shape = (*layer.kernel_size, layer.in_channels // layer.groups, layer.out_channels)
        layer.weight.data = own_kernel(torch.from_numpy(seeded_kernel(shape)), layer.transposed)
    if isinstance(bias := getattr(layer, "bias", None), torch.Tensor):
        bias.data.zero_()


def prepare(name: str, form: str) -> Program:
    model = (resnet(*RESNETS[name]) if name in RESNETS else MODELS[name]()).apply(_seed)
    x, optimizer = torch.from_numpy(images.batch(name)).movedim(-1, 1), torch.optim.Adam(model.parameters(), fused=True)

    def step() -> None:
        optimizer.zero_grad()
        (model(x) - 1).square().mean().backward()
        optimizer.step()

    def to_arrays(_: None) -> Arrays:
        squares = sum(state["exp_avg"].double().square().sum().item() for state in optimizer.state.values())
        return {"norm": np.sqrt([squares])}

    return Program(step, to_arrays)
