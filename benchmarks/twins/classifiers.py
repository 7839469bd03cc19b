"""Image classifiers with frozen batch norm."""

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.networks import MOBILE, RESIDUAL, Mobile
from benchmarks.twins.layers import Layers

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"sigmoid": torch.sigmoid_} | {
    name: functools.partial(getattr(functional, name.replace("_", "")), inplace=True)
    for name in ("relu", "relu6", "silu", "hard_swish", "hard_sigmoid")
}


class _Numbered:
    """Flax numbers the layers of each kind as it meets them."""

    def __init__(self, layers: Layers) -> None:
        self._layers, self._convolutions, self._norms = layers, itertools.count(), itertools.count()

    def conv(self, x: Tensor, stride: int = 1) -> Tensor:
        return self._layers.conv(f"Conv_{next(self._convolutions)}", x, stride)

    def normalised(self, x: Tensor, stride: int = 1) -> Tensor:
        return self._layers.frozen_norm(f"BatchNorm_{next(self._norms)}", self.conv(x, stride))


def mobilenet(plan: Mobile, layers: Layers, x: Tensor) -> Tensor:
    net, outer, (squeeze, excite) = _Numbered(layers), _ACTIVATIONS[plan.activation], plan.excite
    x, inputs = outer(net.normalised(x, 2)), plan.stem
    for block in plan.blocks:
        activation = _ACTIVATIONS[block.activation]
        y = activation(net.normalised(x if block.hidden == inputs else activation(net.normalised(x)), block.stride))
        if block.squeezed:
            y = y * _ACTIVATIONS[excite](
                net.conv(_ACTIVATIONS[squeeze](net.conv(functional.adaptive_avg_pool2d(y, 1))))
            )
        y = net.normalised(y)
        x, inputs = y.add_(x) if (block.stride, block.outputs) == (1, inputs) else y, block.outputs
    x = functional.adaptive_avg_pool2d(outer(net.normalised(x)), 1).flatten(1)
    for index in range(len(plan.head) - 1):
        x = outer(layers.linear(f"Dense_{index}", x))
    return layers.linear(f"Dense_{len(plan.head) - 1}", x)


def resnet(stages: tuple[int, ...], bottleneck: bool, layers: Layers, x: Tensor) -> Tensor:
    layer = _Numbered(layers).normalised
    x = functional.max_pool2d(layer(x, 2).relu_(), 3, 2, 1)
    for stage, blocks in enumerate(stages):
        for index in range(blocks):
            stride = 2 if stage and not index else 1
            y = layer(layer(layer(x).relu_() if bottleneck else x, stride).relu_())
            x = y.add_(x if index or not (stage or bottleneck) else layer(x, stride)).relu_()
    return layers.linear("Dense_0", functional.adaptive_avg_pool2d(x, 1).flatten(1))


MODELS = {name: functools.partial(mobilenet, plan) for name, plan in MOBILE.items()} | {
    name: functools.partial(resnet, *plan) for name, plan in RESIDUAL.items()
}


def _loss(name: str, layers: Layers, x: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(MODELS[name](layers, x.movedim(-1, 1)), labels)


TWINS = {
    **dict.fromkeys(["resnet18_frozen_norms", "resnet18_last_stage"], functools.partial(_loss, "resnet18")),
    "mobilenet_v2_frozen_norms": functools.partial(_loss, "mobilenet_v2"),
}
