"""The layers of some well-known image classifiers, for their programs and their twins alike."""

from typing import NamedTuple


class Block(NamedTuple):
    """An inverted residual: a 1 x 1 convolution that widens, a depthwise one, and a 1 x 1 one that narrows."""

    side: int
    hidden: int
    outputs: int
    stride: int
    activation: str
    squeezed: int = 0  # The width of its squeeze-and-excite step, if it has one.


class Mobile(NamedTuple):
    stem: int
    blocks: tuple[Block, ...]
    head: tuple[int, ...]  # A convolution's width, and then those of any dense layers.
    activation: str  # Of the stem and the head.
    excite: tuple[str, str] = ("relu", "hard_sigmoid")


def _stages(activation: str, squeezes: bool, *stages: tuple[int, int, int, int, int]) -> tuple[Block, ...]:
    blocks, inputs = [], 32
    for side, expansion, outputs, repeats, first_stride in stages:
        for stride in [first_stride] + [1] * (repeats - 1):
            blocks.append(Block(side, expansion * inputs, outputs, stride, activation, squeezes * (inputs // 4)))
            inputs = outputs
    return tuple(blocks)


_V2 = _stages(
    "relu6",
    False,
    *[(3, 1, 16, 1, 1), (3, 6, 24, 2, 2), (3, 6, 32, 3, 2), (3, 6, 64, 4, 2)],
    *[(3, 6, 96, 3, 1), (3, 6, 160, 3, 2), (3, 6, 320, 1, 1)],
)
_B0 = _stages(
    "silu",
    True,
    *[(3, 1, 16, 1, 1), (3, 6, 24, 2, 2), (5, 6, 40, 2, 2), (3, 6, 80, 3, 2)],
    *[(5, 6, 112, 3, 1), (5, 6, 192, 4, 2), (3, 6, 320, 1, 1)],
)
_V3 = (
    Block(3, 16, 16, 1, "relu"),
    Block(3, 64, 24, 2, "relu"),
    Block(3, 72, 24, 1, "relu"),
    Block(5, 72, 40, 2, "relu", 24),
    *[Block(5, 120, 40, 1, "relu", 32)] * 2,
    Block(3, 240, 80, 2, "hard_swish"),
    Block(3, 200, 80, 1, "hard_swish"),
    *[Block(3, 184, 80, 1, "hard_swish")] * 2,
    Block(3, 480, 112, 1, "hard_swish", 120),
    Block(3, 672, 112, 1, "hard_swish", 168),
    Block(5, 672, 160, 2, "hard_swish", 168),
    *[Block(5, 960, 160, 1, "hard_swish", 240)] * 2,
)
MOBILE = {
    "mobilenet_v2": Mobile(32, _V2, (1280,), "relu6"),
    "mobilenet_v3": Mobile(16, _V3, (960, 1280), "hard_swish"),
    "efficientnet_b0": Mobile(32, _B0, (1280,), "silu", ("silu", "sigmoid")),
}
# The blocks of each stage, and whether they are bottlenecks.
RESIDUAL = {"resnet18": ((2, 2, 2, 2), False), "resnet50": ((3, 4, 6, 3), True)}
CLASSES = 1000
