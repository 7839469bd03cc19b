"""Measures the one-off claims about speed and memory. A missed bound is reported; only an error fails the run."""

import sys
import traceback
from collections.abc import Callable, Iterator

import jax

from benchmarks import report
from benchmarks.cases import GATES, Case, Shape
from benchmarks.contenders import ours, stock_flax
from benchmarks.options import make_parser
from benchmarks.properties.comparison import Comparison
from benchmarks.properties.crowding import busy_cores, many_callers, one_core
from benchmarks.properties.layouts import kernel_layouts, uncached_case
from benchmarks.properties.modules import module_overhead
from benchmarks.properties.scaling import growth, many_threads, two_threads
from benchmarks.properties.sequences import denormals, half_padded, single_steps, variants

Claim = Callable[[Case, int], Iterator[Comparison]]

HEADER = ["claim", "comparison", "value", "baseline", "ratio", "at most", "verdict"]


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

CLAIMS: dict[Claim, list[Case]] = {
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


def main() -> int:
    parser = make_parser("python -m benchmarks.properties", __doc__, example="half_padded/lstm")
    options = parser.parse_args()
    named = {f"{claim.__name__}/{case.name}": (claim, case) for claim, cases in CLAIMS.items() for case in cases}
    chosen = {name: entry for name, entry in named.items() if options.only.search(name)}
    if not chosen:
        parser.error(f"no claim matches {options.only.pattern!r}; --list prints their names")
    if options.list:
        print("\n".join(chosen))
        return 0

    jax.config.update("jax_platforms", "cpu")
    setup = report.setup_list(report.describe_machine() | ours.describe() | stock_flax.describe())
    print(setup, report.table(HEADER, []), sep="\n\n", flush=True)
    rows = []
    for name, (claim, case) in chosen.items():
        for row in _rows(name, claim(case, options.rounds)):
            rows.append(row)
            print(report.table_row(row), flush=True)

    options.output.mkdir(parents=True, exist_ok=True)
    page = options.output / "properties.md"
    page.write_text(f"# Properties\n\n{setup}\n\n{report.table(HEADER, rows)}\n")
    print(f"\nWrote {page}")
    return int(any(row[-1] == "FAILED" for row in rows))


def _rows(name: str, comparisons: Iterator[Comparison]) -> Iterator[list[str]]:
    try:
        for found in comparisons:
            amounts = [f"{amount:.4g} {found.unit}" for amount in (found.value, found.baseline)]
            judgement = ["-", "-"]
            if found.at_most is not None:
                judgement = [f"{found.at_most:.2f}", "holds" if found.ratio <= found.at_most else "MISSED"]
            yield [name, found.what, *amounts, f"{found.ratio:.2f}", *judgement]
    except Exception as error:  # noqa: BLE001 (one broken claim should not hide the others)
        traceback.print_exc()
        yield [name, f"{type(error).__name__}: {error}".splitlines()[0], "-", "-", "-", "-", "FAILED"]


if __name__ == "__main__":
    sys.exit(main())
