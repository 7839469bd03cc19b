"""Recurrent models. Whole sequences go to `nn.LSTM` and `nn.GRU` wherever those can take them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.twins.layers import Layers


def cross_entropy(logits: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
    return functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction=reduction)


def clipped_objective(logits: Tensor, value: Tensor, actions: Tensor, advantages: Tensor) -> Tensor:
    ratio = torch.exp(-cross_entropy(logits, actions, "none")).view_as(actions) * logits.shape[-1]
    gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    return 0.5 * (value[..., 0] - advantages).square().mean() - gain.mean()


def ppo_gru(layers: Layers, state: Tensor, observations: Tensor, ended: Tensor, *targets: Tensor) -> Tensor:
    def make() -> nn.Module:
        name, parts = "EpisodicGRU_0/GRUCell_0", {"weight": "kernel", "bias": "bias"}
        weights = {f"{own}_{side}h": layers.gates(name, "rzn", side, parts[own]) for own in parts for side in "ih"}
        return layers.recurrent(nn.GRUCell(128, 128), **weights)

    cell, states = layers.once("cell", make), []
    for x, going_on in zip(layers.linear("Dense_0", observations).relu_(), ~ended[..., None]):
        states.append(state := cell(x, state * going_on))
    memory = torch.stack(states)
    logits, value = (layers.linear(f"Dense_{i}", layers.linear(f"Dense_{i + 1}", memory).relu_()) for i in (1, 3))
    return clipped_objective(logits, value, *targets)


def lstm(layers: Layers, kernel: Tensor, recurrent_kernel: Tensor, bias: Tensor) -> nn.Module:
    module = nn.LSTM(len(kernel), len(recurrent_kernel))
    return layers.recurrent(module, weight_ih_l0=kernel.T, weight_hh_l0=recurrent_kernel.T, bias_ih_l0=bias)


def haiku_lstms(layers: Layers, x: Tensor, labels: Tensor) -> Tensor:
    def run(name: str, x: Tensor) -> Tensor:
        def make() -> nn.Module:
            i, g, f, o = torch.cat([layers[f"{name}/linear/w"], layers[f"{name}/linear/b"][None]]).chunk(4, 1)
            f[-1] += 1
            weights = torch.cat([i, f, g, o], 1)
            return lstm(layers, weights[: x.shape[-1]], weights[x.shape[-1] : -1], weights[-1])

        return layers.once(name, make)(x)[0]

    return cross_entropy(layers.linear("linear", run("lstm_1", run("lstm", x).relu()), names=("/w", "/b")), labels)


def equinox_gru(layers: Layers, x: Tensor, labels: Tensor) -> Tensor:
    def make() -> nn.Module:
        weights = {f"{name}_l0": layers[f"cell/{name}"] for name in ("weight_ih", "weight_hh")}
        biases = {"bias_ih_l0": layers["cell/bias"], "bias_hh_l0": functional.pad(layers["cell/bias_n"], (256, 0))}
        return layers.recurrent(nn.GRU(16, 128, batch_first=True), **weights, **biases)

    state = layers.once("cell", make)(x)[1][0]
    return cross_entropy(functional.linear(state, layers.weight("head/weight"), layers.weight("head/bias")), labels)


def keras_lstms(layers: Layers, *arrays: Tensor) -> Tensor:
    *_, x, y = arrays
    first, second = layers.once("cells", lambda: [lstm(layers, *(layers[i] for i in own)) for own in ("012", "345")])
    return (layers.linear("", second(first(x.transpose(0, 1))[0])[0][-1], names="67") - y).square().mean()


def bidirectional(layers: Layers, tokens: Tensor, lengths: Tensor) -> Tensor:
    """Two padded passes, the second over rows that are flipped within their lengths: packed rows miss oneDNN."""

    def make(name: str) -> nn.Module:
        kernels = (layers.gates(name, "ifgo", side).T for side in "ih")
        return lstm(layers, next(kernels), next(kernels), layers.gates(name, "ifgo", "h", "bias"))

    ahead, back = layers.once("cells", lambda: [make(f"OptimizedLSTMCell_{index}") for index in (0, 1)])
    steps, x = torch.arange(tokens.shape[1])[:, None], layers.embed("Embed_0", tokens.T)
    flipped = ((lengths - 1 - steps) % len(steps))[..., None].expand_as(x)
    features = torch.cat([ahead(x)[0], back(x.gather(0, flipped))[0].gather(0, flipped)], -1)
    return cross_entropy(layers.linear("Dense_0", features), torch.where(steps < lengths, tokens.T % 8, -100))


TWINS: dict[str, Callable[..., Tensor]] = {
    **{f"ppo_gru_{rows}": ppo_gru for rows in (1, 4, 16, 64)},
    **{one.__name__: one for one in (haiku_lstms, equinox_gru, keras_lstms, bidirectional)},
}
