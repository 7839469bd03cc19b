"""One-off claims about speed and memory, each a comparison with a baseline."""

import functools
from collections.abc import Callable, Iterator

from benchmarks.cases import GATES, Case, Shape
from benchmarks.programs.catalogue import PROGRAMS
from benchmarks.properties.crowding import busy_cores, many_callers, one_core
from benchmarks.properties.layouts import kernel_layouts, uncached_case
from benchmarks.properties.limit import share_of_ceiling
from benchmarks.properties.modules import module_overhead
from benchmarks.properties.scaling import growth, many_threads, program_memory, two_threads
from benchmarks.properties.sequences import denormals, half_padded, single_steps, variants
from benchmarks.race import Bench, Job, Row


def _both_types(kind: str, shape: Shape, mode: str = "step") -> list[Case]:
    return [Case(kind, shape, dtype, mode) for dtype in ("float32", "bfloat16")]


def _every_cell(shape: Shape, mode: str = "step") -> list[Case]:
    return [case for kind in GATES for case in _both_types(kind, shape, mode)]


# In the LSTM with few rows, threads meet after every step.
CROWDED = [
    Case("dense", (256, 512, 512)),
    Case("batch_norm", (32, 14, 14, 256)),
    Case("lstm", (100, 32, 128, 128)),
    Case("lstm", (100, 2, 512, 512)),
]

CLAIMS: dict[Callable[[Case, Bench], Iterator[Row]], list[Case]] = {
    share_of_ceiling: [
        *(Case("dense", shape) for shape in [(1344, 1024, 1024), (1024, 384, 1536), (1000, 3072, 768)]),
        *(Case("lstm", shape) for shape in [(50, 64, 256, 256), (25, 32, 512, 512), (25, 64, 1024, 1024)]),
    ],
    half_padded: _every_cell((100, 32, 128, 128)),
    variants: [
        case for kind in ("lstm", "gru") for hidden in (64, 256) for case in _both_types(kind, (50, 32, 128, hidden))
    ],
    single_steps: _every_cell((100, 1, 128, 128), "forward") + _every_cell((100, 16, 128, 128), "forward"),
    growth: [Case("lstm", (1000, 16, 64, 64)), Case("gru", (1000, 16, 64, 64)), Case("dense", (8192, 512, 512))],
    two_threads: [
        Case("dense", (1344, 1024, 1024)),
        Case("batch_norm", (32, 56, 56, 64)),
        Case("lstm", (25, 32, 512, 512)),
        Case("gru", (50, 64, 256, 256)),
    ],
    many_threads: [
        *(Case("dense", shape) for shape in [(256, 512, 512), (1344, 1024, 1024), (128, 2048, 1000), (8192, 128, 128)]),
        Case("batch_norm", (32, 56, 56, 64)),
        Case("layer_norm", (4096, 256)),
        Case("conv", (32, 32, 32, 64, 64, 3, 1)),
        Case("conv", (32, 32, 32, 64, 128, 3, 2)),
        *(Case("lstm", shape) for shape in [(50, 64, 256, 256), (20, 128, 2048, 128)]),
        Case("gru", (50, 64, 256, 256)),
    ],
    **dict.fromkeys([many_callers, one_core, busy_cores], CROWDED),
    module_overhead: [
        *_both_types("dense", (256, 512, 512)),
        *_both_types("batch_norm", (32, 14, 14, 256)),
        *_both_types("lstm", (100, 32, 128, 128)),
        *_both_types("gru", (32, 64, 32, 128)),
    ],
    kernel_layouts: [uncached_case()],
    denormals: _every_cell((100, 32, 128, 128)),
}


def jobs(sweep: int | None) -> dict[str, Job]:
    return {
        **{
            f"{claim.__name__}/{case.name}": functools.partial(claim, case)
            for claim in CLAIMS
            for case in CLAIMS[claim]
        },
        **{f"program_memory/{name}": functools.partial(program_memory, name) for name in PROGRAMS},
    }
