"""Transformers, with fused attention."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.twins.layers import Layers
from benchmarks.twins.recurrent import clipped_objective, cross_entropy


def attend(
    heads: int, size: int, *operands: Tensor, turn: Callable[[Tensor], Tensor] | None = None, **options: Any
) -> Tensor:
    q, k, v = (one.unflatten(-1, (-1, size)).transpose(1, 2) for one in operands)
    q, k = (turn(q), turn(k)) if turn else (q, k)
    y = functional.scaled_dot_product_attention(q, k, v, enable_gqa=k.shape[1] != heads, **options)
    return y.transpose(1, 2).flatten(2)


def gpt(rate: float, layers: Layers, tokens: Tensor) -> Tensor:
    drop = functools.partial(layers.dropout, rate=rate)
    x = drop(layers.embed("words", tokens[:, :-1]) + layers.weight("places/embedding"))
    for index in range(4):
        parts = layers.linear(f"attention{index}/qkv", layers.layer_norm(f"first{index}", x)).chunk(3, -1)
        x = x + drop(layers.linear(f"attention{index}/out", attend(6, 64, *parts, is_causal=True, dropout_p=rate)))
        y = layers.linear(f"up{index}", layers.layer_norm(f"second{index}", x))
        x = x + drop(layers.linear(f"down{index}", functional.gelu(y, approximate="tanh")))
    return cross_entropy(
        functional.linear(layers.layer_norm("last", x), layers.weight("words/embedding")), tokens[:, 1:]
    )


def llama(layers: Layers, tokens: Tensor) -> Tensor:
    def norm(name: str, x: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], layers.weight(f"{name}/scale"), 1e-6)

    def tables() -> tuple[Tensor, Tensor]:
        angles = torch.arange(tokens.shape[1] - 1)[:, None] * 10_000 ** (-torch.arange(32) / 32)
        return angles.cos(), angles.sin()

    def rotated(x: Tensor) -> Tensor:
        (first, second), (cos, sin) = x.chunk(2, -1), layers.once("angles", tables)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    x = layers.embed("words", tokens[:, :-1])
    for index in range(4):
        y = norm(f"first{index}", x)
        parts = (layers.linear(f"{name}{index}", y) for name in ("query", "key", "value"))
        x = x + layers.linear(f"out{index}", attend(6, 64, *parts, turn=rotated, is_causal=True))
        y = norm(f"second{index}", x)
        y = functional.silu(layers.linear(f"gate{index}", y)) * layers.linear(f"up{index}", y)
        x = x + layers.linear(f"down{index}", y)
    return cross_entropy(layers.linear("head", norm("last", x)), tokens[:, 1:])


def encoder(layers: Layers, x: Tensor, blocks: int, labels: Tensor, mask: Tensor | None = None) -> Tensor:
    for name in (f"block{index}" for index in range(blocks)):
        y = layers.layer_norm(f"{name}/first", x)
        parts = (layers.linear(f"{name}/attention/{one}", y) for one in ("query", "key", "value"))
        x = x + layers.linear(f"{name}/attention/out", attend(x.shape[-1] // 64, 64, *parts, attn_mask=mask))
        y = functional.gelu(layers.linear(f"{name}/up", layers.layer_norm(f"{name}/second", x)))
        x = x + layers.linear(f"{name}/down", y)
    return cross_entropy(layers.linear("head", layers.layer_norm("last", x[:, 0])), labels)


def vit_tiny(layers: Layers, images: Tensor, labels: Tensor) -> Tensor:
    x = layers.conv("patches", images.movedim(-1, 1), 16, 0).flatten(2).transpose(1, 2)
    x = torch.cat([layers.weight("token").expand(len(x), 1, -1), x], 1) + layers.weight("places")
    return encoder(layers, x, 12, labels)


def padded_encoder(layers: Layers, tokens: Tensor, labels: Tensor) -> Tensor:
    return encoder(layers, layers.embed("words", tokens), 4, labels, tokens[:, None, None] > 0)


def haiku_policy(layers: Layers, x: Tensor, *targets: Tensor) -> Tensor:
    linear = functools.partial(layers.linear, names=("/w", "/b"))
    x = linear("first", x)
    for index in range(2):
        y = functional.layer_norm(x, [64], *(layers.weight(f"norm{index}/{one}") for one in ("scale", "offset")), 1e-6)
        parts = (linear(f"attention{index}/{one}", y) for one in ("query", "key", "value"))
        x = x + linear(f"attention{index}/linear", attend(4, 16, *parts, is_causal=True))
        x = x + linear(f"down{index}", linear(f"up{index}", x).relu_())
    return clipped_objective(linear("logits", x), linear("value", x), *targets)


def equinox_policy(layers: Layers, x: Tensor, *targets: Tensor) -> Tensor:
    def linear(name: str, x: Tensor) -> Tensor:
        return functional.linear(x, layers.weight(f"{name}/weight"), layers.weight(f"{name}/bias"))

    x = linear("first", x)
    for name in "attention0", "attention1":
        parts = (linear(f"{name}/{one}_proj", x) for one in ("query", "key", "value"))
        x = (x + linear(f"{name}/output_proj", attend(4, 32, *parts, is_causal=True))).tanh_()
    return clipped_objective(linear("logits", x), linear("value", x), *targets)


MODELS: dict[str, Callable[..., Tensor]] = {
    "gpt": functools.partial(gpt, 0.0),
    "gpt_dropout": functools.partial(gpt, 0.1),
    "llama": llama,
}
TWINS = {f"{name}_{size}": model for name, model in MODELS.items() for size in ("4x256", "1x1024")}
TWINS |= {one.__name__: one for one in (vit_tiny, padded_encoder, haiku_policy, equinox_policy)}
