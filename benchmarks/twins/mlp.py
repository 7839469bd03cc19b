"""Models made of dense layers."""

from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.twins.layers import Layers
from benchmarks.twins.recurrent import clipped_objective, cross_entropy


def sac_critics(layers: Layers, x: Tensor, target: Tensor) -> Tensor:
    def critic(x: Tensor, member: int) -> Tensor:
        for index in range(2):
            x = layers.dropout(layers.linear(f"Dense_{index}", x, member), 0.01)
            x = layers.layer_norm(f"LayerNorm_{index}", x, member).relu_()
        return layers.linear("Dense_2", x, member)[:, 0]

    return (torch.stack([critic(x, member) for member in range(2)]) - target).square().mean()


def mlp(layers: Layers, x: Tensor, *names: str) -> Tensor:
    for name in names[:-1]:
        x = layers.linear(name, x).tanh_()
    return layers.linear(names[-1], x)


def ppo_policy(layers: Layers, x: Tensor, actions: Tensor, advantages: Tensor) -> Tensor:
    logits, value = (mlp(layers, x, *(f"Dense_{index}" for index in own)) for own in ("210", "543"))
    return clipped_objective(logits, value, actions, advantages)


def batch_norm_mlp(layers: Layers, *arrays: Tensor) -> Tensor:
    *_, x, labels = arrays
    for index in range(2):
        x = layers.batch_norm(f"BatchNorm_{index}", layers.linear(f"Dense_{index}", x)).relu_()
    return cross_entropy(layers.linear("Dense_2", x), labels)


def neural_ode(layers: Layers, x: Tensor, path: Tensor) -> Tensor:
    def slope(x: Tensor) -> Tensor:
        return mlp(layers, x, "layers_0", "layers_2", "layers_4")

    points = [x := x.add(slope(x.add(slope(x), alpha=0.01)), alpha=0.02) for _ in path]
    return (torch.stack(points) - path).square().mean()


TWINS: dict[str, Callable[..., Tensor]] = {
    one.__name__: one for one in (sac_critics, ppo_policy, batch_norm_mlp, neural_ode)
}
