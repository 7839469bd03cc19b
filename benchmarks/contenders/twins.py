"""A whole program's twin in PyTorch, with fused Adam."""

import numpy as np
import torch

from benchmarks.contenders.pytorch import describe as describe
from benchmarks.contenders.pytorch import has_fast_bfloat16
from benchmarks.inputs import Arrays
from benchmarks.program import Program
from benchmarks.twins import classifiers, cnn, mlp, recurrent, transformers
from benchmarks.twins.layers import Layers

TWINS = recurrent.TWINS | mlp.TWINS | cnn.TWINS | classifiers.TWINS | transformers.TWINS


def supports(dtype: str) -> bool:
    return dtype == "float32" or has_fast_bfloat16()


def prepare(name: str, dtype: str, weights: Arrays, fixed: Arrays, arrays: list[np.ndarray]) -> Program:
    layers = Layers(weights, fixed)
    batch = [torch.tensor(array, dtype=torch.int64 if array.dtype.kind in "iu" else None) for array in arrays]

    def loss() -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bfloat16"):
            return TWINS[name](layers, *batch)

    loss()  # It makes the layers.
    optimizer = torch.optim.Adam(layers.trained(), fused=True)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        (value := loss()).backward()
        optimizer.step()
        return value

    return Program(step, lambda value: {"loss": value.detach().float().numpy(), "drops": np.array(layers.drops)})
