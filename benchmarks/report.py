"""Results as text: rows while the run goes on, and means at its end."""

import csv
import platform
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from benchmarks.ceiling import core_count
from benchmarks.race import JAX, ONNX, OURS, TORCH, Row
from benchmarks.targets import TARGETS

CONTENDERS = OURS, JAX, "scan", TORCH, ONNX
COLUMNS = "work", "case", "unit", *CONTENDERS, "ratio", "ceiling"


def describe_machine() -> dict[str, str]:
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", text, re.MULTILINE))
    cpu = "{model name} (family {cpu family}, model {model})".format_map(fields) if len(fields) == 3 else None
    return {"CPU": cpu or platform.machine(), "cores": str(core_count()), "Python": platform.python_version()}


def cells(case: str, row: Row, share_of_ceiling: float | None) -> list[str]:
    costs = [f"{cost:.{'3g' if cost < 100 else '0f'}}" if (cost := row.costs.get(name)) else "-" for name in CONTENDERS]
    return [
        row.work,
        case,
        row.unit,
        *costs,
        f"{row.ratio:.2f}",
        f"{share_of_ceiling:.0%}" if share_of_ceiling else "-",
    ]


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(map(table_row, [head, ["---", *["---:"] * (len(head) - 1)], *rows]))


def table_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def summary(setup: Mapping[str, str], ratios: Mapping[str, Mapping[str, float]]) -> str:
    """The machine, and each kind of work's geometric mean beside its target."""
    rows = []
    for work, own in ratios.items():
        mean, target = statistics.geometric_mean(max(ratio, 1e-3) for ratio in own.values()), TARGETS.get(work)
        verdict = "-" if target is None else f"{target:.2f}" + " MISSED" * (mean < target)
        rows.append([work, str(len(own)), f"{mean:.2f}", f"{min(own.values()):.2f}", verdict])
    means = table(["work", "cases", "mean ratio", "lowest", "target"], rows)
    return "\n".join([*(f"- {name}: {value}" for name, value in setup.items()), "", means])


def save(path: Path, rows: Iterable[Sequence[str]]) -> None:
    """Replaces the file's rows for these cases, and keeps the others."""
    earlier = list(csv.reader(path.read_text().splitlines())) if path.exists() else []
    by_case = {tuple(row[:2]): row for row in (COLUMNS, *earlier[1:], *rows)}
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(by_case.values())
