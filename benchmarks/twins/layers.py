"""PyTorch's layers, each made on first use from the weights of the JAX layer of that name."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.contenders.pytorch import own_kernel
from benchmarks.inputs import Arrays


class Layers:
    def __init__(self, trained: Arrays, fixed: Arrays) -> None:
        self._weights, self._unused, self._fixed = trained | fixed, set(trained), set(fixed)
        self._made: dict[Any, Any] = {}
        self._trained: list[nn.Parameter] = []
        self.drops = False

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def __getitem__(self, name: str) -> Tensor:
        self._unused.discard(name)
        return torch.tensor(self._weights[name])

    def trained(self) -> list[nn.Parameter]:
        if self._unused:
            raise ValueError(f"the twin leaves out {sorted(self._unused)}")
        return self._trained

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def parameter(self, value: Tensor) -> nn.Parameter:
        self._trained.append(nn.Parameter(value))
        return self._trained[-1]

    def weight(self, name: str, convert: Callable[[Tensor], Tensor] = Tensor.clone, member: Any = ()) -> Any:
        """None if there is no such weight. `member` picks one of an ensemble."""
        kind = Tensor.detach if name in self._fixed else self.parameter
        return self.once((name, member), lambda: kind(convert(self[name][member])) if name in self else None)

    def linear(self, name: str, x: Tensor, member: Any = (), names: Sequence[str] = ("/kernel", "/bias")) -> Tensor:
        kernel = self.weight(name + names[0], lambda kernel: kernel.reshape(x.shape[-1], -1).T.contiguous(), member)
        return functional.linear(x, kernel, self.weight(name + names[1], lambda bias: bias.flatten().clone(), member))

    def conv(self, name: str, x: Tensor, stride: int = 1, padding: Any = None, member: Any = ()) -> Tensor:
        """With channels last in memory. By default it pads to keep the size."""
        kernel = self.weight(f"{name}/kernel", lambda kernel: own_kernel(kernel, False), member)
        side, groups = self.once(name, lambda: (kernel.shape[-1], x.shape[1] // kernel.shape[1]))  # Never traced.
        padding = side // 2 if padding is None else padding
        return functional.conv2d(x, kernel, self.weight(f"{name}/bias", member=member), stride, padding, 1, groups)

    def batch_norm(self, name: str, x: Tensor, training: bool = True) -> Tensor:
        running = self.once(name, lambda: (torch.zeros(x.shape[1]), torch.ones(x.shape[1])))
        return functional.batch_norm(x, *running, *self.affine(name), training=training)

    def frozen_norm(self, name: str, x: Tensor) -> Tensor:
        return functional.batch_norm(x, self.weight(f"{name}/mean"), self.weight(f"{name}/var"), *self.affine(name))

    def layer_norm(self, name: str, x: Tensor, member: Any = ()) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], *self.affine(name, member), eps=1e-6)

    def affine(self, name: str, member: Any = ()) -> tuple[Tensor, Tensor]:
        return self.weight(f"{name}/scale", member=member), self.weight(f"{name}/bias", member=member)

    def embed(self, name: str, tokens: Tensor) -> Tensor:
        return functional.embedding(tokens, self.weight(f"{name}/embedding"))

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        self.drops |= rate > 0
        return functional.dropout(x, rate)

    def recurrent(self, module: nn.Module, **weights: Tensor) -> nn.Module:
        """The module with these weights. A bias that is not given is zero, and is not trained."""
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(name in weights).data.copy_(weights.get(name, torch.zeros(())))
            self._trained += [parameter] * (name in weights)
        return module

    def gates(self, name: str, gates: str, side: str, part: str = "kernel") -> Tensor:
        """A Flax cell's kernels or biases for its input ("i") or its state ("h"), joined as PyTorch has them."""
        paths = [f"{name}/{side}{gate}/{part}" for gate in gates]
        some = self[next(filter(self.__contains__, paths))]
        return torch.cat([self[path] if path in self else torch.zeros_like(some) for path in paths], -1).t()
