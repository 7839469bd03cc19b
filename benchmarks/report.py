"""Results as text: rows while the run goes on, and a Markdown page at its end."""

import platform
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.ceiling import Ceiling, core_count
from benchmarks.race import FLAX, OURS, Result

TARGETS = {
    "dense": 1.5,
    "batch_norm": 1.6,
    "layer_norm": 1.5,
    "rms_norm": 1.5,
    "group_norm": 1.5,
    "conv": 1.4,
    "conv_3x3": 1.5,
    "max_pool": 2.0,
    "avg_pool": 2.0,
    "lstm": 1.8,
    "lstm_projected": 2.0,
    "gru": 3.0,
    "rnn": 2.5,
    "train_mlp": 1.3,
    "train_lstm": 2.0,
    "train_gru": 2.0,
}
LEGEND = (
    "A step is the forward pass and every gradient. Times are the best of several rounds' medians. The ratio is the "
    "fastest peer's time over ours. The ceiling is a register-only multiply-add loop on all cores, and for norms "
    "and pools a copy of the same bytes; skipped zeros and Winograd's algorithm can pass it. "
    "For `brgemm`, the flax column is XLA's integer `dot_general`."
)


def describe_machine() -> dict[str, str]:
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", text, re.MULTILINE))
    cpu = "{model name} (family {cpu family}, model {model})".format_map(fields) if len(fields) == 3 else None
    return {"CPU": cpu or platform.machine(), "cores": str(core_count()), "Python": platform.python_version()}


def header(contenders: Sequence[str]) -> list[str]:
    return ["case", *(f"{name} ms" for name in contenders), "ratio", "ceiling"]


def row(result: Result, contenders: Sequence[str], ceiling: Ceiling) -> list[str]:
    times = ["FAILED" if name in result.failures else milliseconds(result.seconds.get(name)) for name in contenders]
    share = ceiling.share(result.case, result.seconds[OURS]) if OURS in result.seconds else None
    return [result.case.name, *times, f"{result.ratio:.2f}" if result.ratio else "-", f"{share:.0%}" if share else "-"]


def aligned(cells: Sequence[str], name_width: int) -> str:
    return cells[0].ljust(name_width) + "".join(cell.rjust(10) for cell in cells[1:])


def milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1e3:.3g}" if seconds < 0.1 else f"{seconds * 1e3:.0f}"


def mebibytes(size: float | None) -> str:
    return "-" if size is None else f"{size / 2**20:.1f}"


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(head) - 1)]
    return "\n".join(map(table_row, [head, rule, *rows]))


def table_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def setup_list(setup: dict[str, str]) -> str:
    return "\n".join(f"- {name}: {value}" for name, value in setup.items())


def summary(results: Sequence[Result]) -> str:
    """Geometric means, peak memory and failures."""
    sections = ["## Geometric means", _means(results)]
    if memory := [_memory_row(result) for result in results if result.memory.keys() == {OURS, FLAX}]:
        head = ["case", "ours, resident growth", "flax, resident growth", "ours, XLA's plan", "flax, XLA's plan"]
        sections += ["## Peak memory in MiB", table(head, memory)]
    if failures := [f"- {r.case.name}: {name} {failure}" for r in results for name, failure in r.failures.items()]:
        sections += ["## Failures", "\n".join(failures)]
    return "\n\n".join(sections)


def page(results: Sequence[Result], setup: dict[str, str]) -> str:
    return "\n\n".join(["# Benchmarks", setup_list(setup), LEGEND, summary(results)]) + "\n"


def _means(results: Sequence[Result]) -> str:
    groups: dict[tuple[str, str], list[float]] = {}
    for result in results:
        if result.ratio:
            case = result.case
            works = [case.kind if case.is_training or case.kind == "conv" else case.work]
            for work in works + [case.work] * (case.work == "conv_3x3" and case.dtype == "float32"):
                groups.setdefault((work, case.mode), []).append(result.ratio)
    rows = []
    for (work, mode), ratios in groups.items():
        target = f"{TARGETS[work]:.1f}" if mode == "step" and work in TARGETS else "-"
        mean = statistics.geometric_mean(ratios)
        rows.append([f"{work}, {mode}", str(len(ratios)), f"{mean:.2f}", target, f"{min(ratios):.2f}"])
    return table(["work", "cases", "mean ratio", "target", "lowest ratio"], rows)


def _memory_row(result: Result) -> list[str]:
    ours, flax = result.memory[OURS], result.memory[FLAX]
    return [result.case.name, *map(mebibytes, (ours.resident, flax.resident, ours.planned, flax.planned))]
