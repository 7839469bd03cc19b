"""ResNet-18 in plain JAX, with frozen batch norm, on weights as timm saves them.

The default ones are `timm/resnet18.a1_in1k` (Apache 2.0), trained on ImageNet-1k by Ross Wightman, Hugo Touvron and
Hervé Jégou.
"""

from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import safetensors.numpy

Weights = dict[str, jax.Array]

REPOSITORY, FILE = "timm/resnet18.a1_in1k", "model.safetensors"
STAGES = 4
FEATURES = 512
MEAN, DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)  # Of ImageNet's pixels.


def shapes() -> dict[str, tuple[int, ...]]:
    """Of all the weights but the classifier's, as they are saved."""
    layers: dict[tuple[str, str], tuple[int, ...]] = {("conv1", "bn1"): (64, 3, 7, 7)}
    for stage in range(STAGES):
        width, first, second = 64 << stage, f"layer{stage + 1}.0", f"layer{stage + 1}.1"
        for block in first, second:
            layers |= {(f"{block}.conv{n}", f"{block}.bn{n}"): (width, width, 3, 3) for n in (1, 2)}
        if stage:
            layers[f"{first}.conv1", f"{first}.bn1"] = width, width // 2, 3, 3
            layers[f"{first}.downsample.0", f"{first}.downsample.1"] = width, width // 2, 1, 1
    parts = "weight", "bias", "running_mean", "running_var"
    norms = {f"{norm}.{part}": shape[:1] for (_, norm), shape in layers.items() for part in parts}
    return {f"{conv}.weight": shape for (conv, _), shape in layers.items()} | norms


def load(folder: Path | None) -> Weights:
    """From a folder that holds `model.safetensors`, or else from huggingface.co. Kernels get their channels last."""
    path = folder / FILE if folder else huggingface_hub.hf_hub_download(REPOSITORY, FILE)
    try:
        saved = safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} cannot be read: {error}") from error
    expected, ignored = shapes(), ("num_batches_tracked", "fc.weight", "fc.bias")
    found = {name: array.shape for name, array in saved.items() if not name.endswith(ignored)}
    if wrong := sorted(name for name in expected | found if expected.get(name) != found.get(name)):
        raise ValueError(
            f"{path} holds no ResNet-18: {wrong[0]} is {found.get(wrong[0])}, not {expected.get(wrong[0])}"
        )
    own = {name: array.astype(np.float32) for name, array in saved.items() if not name.endswith(ignored[0])}
    return {
        name: jax.device_put(array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T) for name, array in own.items()
    }


def logits(weights: Weights, images: jax.Array) -> jax.Array:
    """`images` are `[N, height, width, 3]`, from 0 to 255."""

    def layer(conv: str, norm: str, x: jax.Array, stride: int = 1) -> jax.Array:
        kernel = weights[f"{conv}.weight"]
        padding, axes = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=axes)
        scale = weights[f"{norm}.weight"] * jax.lax.rsqrt(weights[f"{norm}.running_var"] + 1e-5)
        return (x - weights[f"{norm}.running_mean"]) * scale + weights[f"{norm}.bias"]

    x = jax.nn.relu(layer("conv1", "bn1", (images / np.float32(255) - MEAN) / DEVIATION, 2))
    x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), [(0, 0), (1, 1), (1, 1), (0, 0)])
    for stage in range(STAGES):
        for index in range(2):
            block, stride = f"layer{stage + 1}.{index}", 2 if stage and not index else 1
            y = jax.nn.relu(layer(f"{block}.conv1", f"{block}.bn1", x, stride))
            y = layer(f"{block}.conv2", f"{block}.bn2", y)
            x = jax.nn.relu(
                y + (x if stride == 1 else layer(f"{block}.downsample.0", f"{block}.downsample.1", x, stride))
            )
    return x.mean((1, 2)) @ weights["fc.weight"] + weights["fc.bias"]
