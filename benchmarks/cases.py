"""What is measured: the listed cases, and random ones of the same kinds."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

Shape = tuple[int, ...]

POOLS = ("max_pool", "avg_pool")
ROW_NORMS = ("layer_norm", "rms_norm", "group_norm")
GROUPS = 8  # Of a group norm, and of a grouped convolution.
GATES = {"lstm": 4, "gru": 3, "rnn": 1}
SHORT_TYPE_NAMES = {"float32": "f32", "bfloat16": "bf16", "int8": "s8"}


class Window(NamedTuple):
    """Of a convolution or a pool, the same on each spatial axis. Padding is that of `lax`."""

    image: Shape
    outputs: int
    size: int
    stride: int
    dilation: int
    input_dilation: int
    groups: int

    @property
    def axes(self) -> int:
        return len(self.image) - 2

    @property
    def padding(self) -> int:
        return self.size // 2 if self.input_dilation > 1 else (self.size - 1) // 2 * self.dilation

    @property
    def kernel(self) -> Shape:
        return *[self.size] * self.axes, self.image[-1] // self.groups, self.outputs

    @property
    def result(self) -> Shape:
        slack = 2 * self.padding - (self.size - 1) * self.dilation
        space = (((side - 1) * self.input_dilation + slack) // self.stride + 1 for side in self.image[1:-1])
        return self.image[0], *space, self.outputs


@dataclass(frozen=True)
class Case:
    kind: str
    shape: Shape
    dtype: str = "float32"
    mode: str = "step"  # The forward pass with every gradient, or "forward" alone.
    variant: str = ""

    @property
    def work(self) -> str:
        return f"{self.kind}_{self.variant}" if self.variant else self.kind

    @property
    def name(self) -> str:
        return f"{self.work}/{'x'.join(map(str, self.shape))}/{SHORT_TYPE_NAMES[self.dtype]}/{self.mode}"

    @property
    def channel_axis(self) -> int:
        return 1 if self.variant.endswith("channels_first") else len(self.shape) - 1

    @property
    def h_size(self) -> int:
        return self.shape[-1] // (4 if self.variant == "projected" else 1)

    @property
    def window(self) -> Window:
        *image, outputs, size, step = self.shape
        steps = {"dilated": (1, step, 1), "transposed": (1, 1, step)}.get(self.variant, (step, 1, 1))
        groups = outputs if self.variant.startswith("depthwise") else GROUPS if self.variant == "grouped" else 1
        return Window(tuple(image), outputs, size, *steps, groups)


LISTED_SHAPES: dict[tuple[str, str], list[Shape]] = {
    # N, C, K
    ("dense", ""): [
        (1, 1024, 1024),
        (32, 256, 256),
        (256, 512, 512),
        (128, 2048, 1000),
        (1344, 100, 1024),
        (1344, 1024, 1024),
        (1000, 768, 3072),
        (1344, 1024, 1),
    ],
    # B, T, S, N, K, H
    ("attention", ""): [
        (8, 197, 197, 3, 3, 64),
        (2, 512, 512, 8, 8, 32),
        (8, 64, 448, 4, 4, 48),
        (256, 16, 16, 4, 4, 16),
    ],
    ("attention", "causal"): [
        (4, 256, 256, 6, 6, 64),
        (1, 1024, 1024, 6, 2, 64),
        (1, 4096, 4096, 1, 1, 32),
        (2, 300, 300, 2, 2, 128),
        (32, 32, 32, 4, 4, 32),
    ],
    ("attention", "padded"): [(8, 256, 256, 4, 4, 64), (4, 1, 2048, 8, 2, 64)],
    ("attention", "biased"): [(8, 128, 128, 4, 4, 32)],
    ("batch_norm", ""): [(256, 1024), (32, 14, 14, 256), (16, 28, 28, 512), (32, 56, 56, 64)],
    ("batch_norm", "3_channels"): [(32, 64, 64, 3)],
    ("batch_norm", "channels_first"): [(32, 256, 14, 14), (8, 64, 56, 56), (32, 3, 64, 64)],
    ("batch_norm", "inference"): [(256, 1024), (32, 14, 14, 256)],
    ("layer_norm", ""): [(4096, 256), (65536, 16), (16384, 50), (256, 256), (512, 4096), (1, 1048576)],
    ("rms_norm", ""): [(4096, 256), (16384, 64)],
    ("group_norm", ""): [(32, 16, 16, 128), (64, 4, 4, 512), (1, 128, 128, 32)],
    ("group_norm", "channels_first"): [(32, 128, 16, 16)],
    # N, the spatial axes, C, K, the window's side, and the stride or the dilation
    ("conv", "3x3"): [
        (32, 32, 32, 64, 64, 3, 1),
        (32, 16, 16, 32, 32, 3, 1),
        (32, 8, 8, 256, 256, 3, 1),
        (32, 4, 4, 512, 512, 3, 1),
    ],
    ("conv", ""): [
        (32, 32, 32, 16, 16, 3, 1),
        (32, 16, 16, 128, 128, 1, 1),
        (32, 32, 32, 64, 128, 3, 2),
        (1, 28, 28, 64, 64, 3, 1),
    ],
    ("conv", "first"): [(4, 224, 224, 3, 64, 7, 2), (32, 84, 84, 4, 32, 8, 4)],  # With no gradient of the image.
    ("conv", "depthwise"): [
        (32, 16, 16, 128, 128, 3, 1),
        (8, 56, 56, 144, 144, 3, 2),
        (8, 14, 14, 384, 384, 7, 1),
        (2, 16, 28, 28, 64, 64, 3, 1),
    ],
    ("conv", "depthwise_channels_first"): [(8, 56, 56, 96, 96, 3, 1), (32, 14, 14, 256, 256, 5, 1)],
    ("conv", "grouped"): [
        (32, 56, 56, 32, 32, 3, 1),
        (32, 56, 56, 64, 64, 3, 2),
        (16, 14, 14, 128, 128, 3, 1),
        (32, 28, 28, 192, 192, 3, 1),
        (32, 7, 7, 256, 256, 3, 1),
    ],
    ("conv", "filter"): [(8, 128, 128, 1, 1, 29, 1)],
    ("conv", "dilated"): [(16, 1024, 64, 64, 3, 4)],
    ("conv", "transposed"): [
        (32, 8, 8, 128, 64, 4, 2),
        (32, 32, 32, 64, 3, 4, 2),
        (4, 64, 256, 1, 1024, 256),
        (2, 8, 8, 8, 64, 32, 4, 2),
        (2, 16, 16, 16, 32, 16, 2, 2),
    ],
    ("max_pool", ""): [(32, 32, 32, 64, 64, 3, 2)],
    ("avg_pool", ""): [(32, 32, 32, 64, 64, 2, 2)],
    # T, N, C, H
    ("lstm", ""): [
        (100, 1, 64, 64),
        (100, 32, 64, 64),
        (100, 32, 128, 128),
        (50, 64, 256, 256),
        (25, 32, 512, 512),
        (25, 64, 1024, 1024),
    ],
    ("lstm", "projected"): [(100, 16, 80, 256), (50, 32, 128, 512)],  # To a quarter of H.
    ("gru", ""): [(128, 1, 128, 128), (1, 32, 512, 512), (32, 64, 32, 128), (50, 64, 256, 256)],
    ("rnn", ""): [(100, 32, 128, 128), (50, 32, 512, 512)],
    # B, M, K, N
    ("brgemm", ""): [
        (1, 1, 1024, 1024),
        (1, 8, 1024, 1024),
        (16, 64, 64, 64),
        (1, 256, 512, 512),
        (1, 512, 1024, 1024),
    ],
}

# The smallest and largest size of each axis.
SWEEP_RANGES = {
    "dense": [(1, 2048), (8, 2048), (1, 2048)],
    "batch_norm": [(4, 64), (4, 64), (4, 64), (3, 1024)],
    "lstm": [(4, 128), (1, 128), (8, 512), (8, 512)],
    "gru": [(4, 128), (1, 128), (8, 512), (8, 512)],
    "rnn": [(4, 128), (1, 128), (8, 512), (8, 512)],
    "brgemm": [(1, 8), (1, 512), (8, 512), (8, 1024)],
}
LARGEST_SWEPT_BATCH_NORM = 2**23  # Elements.


def listed_cases() -> list[Case]:
    return [
        case
        for (kind, variant), shapes in LISTED_SHAPES.items()
        for shape in shapes
        for case in _types_and_modes(kind, shape, variant)
    ]


def swept_cases(count: int) -> list[Case]:
    """`count` random shapes of each kind. A longer sweep starts with the shapes of a shorter one."""
    cases: list[Case] = []
    for kind in SWEEP_RANGES:
        rng = random.Random(kind)
        for _ in range(count):
            cases += _types_and_modes(kind, _random_shape(kind, rng))
    return cases


def _types_and_modes(kind: str, shape: Shape, variant: str = "") -> Iterator[Case]:
    if kind == "brgemm":
        yield Case(kind, shape, "int8", "forward")
        return
    for dtype in ("float32", "bfloat16"):
        yield from (Case(kind, shape, dtype, mode, variant) for mode in ("step", "forward"))


def _random_shape(kind: str, rng: random.Random) -> Shape:
    while True:
        shape = tuple(_random_size(low, high, rng) for low, high in SWEEP_RANGES[kind])
        if kind != "batch_norm" or math.prod(shape) <= LARGEST_SWEPT_BATCH_NORM:
            return shape


def _random_size(low: int, high: int, rng: random.Random) -> int:
    """Half of the sizes are 2^n or 2^n + 1, where cache aliasing and tile tails make cliffs."""
    exponent = rng.uniform(math.log2(low), math.log2(high))
    anywhere, power = round(2**exponent), 2 ** round(exponent)
    return rng.choice([anywhere, anywhere, power, power + 1])
