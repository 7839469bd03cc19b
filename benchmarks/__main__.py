"""Measures jax_xsmm beside its peers, and writes the figures. A missed target is reported; an error fails the run."""

import argparse
import importlib
import os
import re
import shutil
import sys
from pathlib import Path

from benchmarks import report
from benchmarks.chart import draw_chart
from benchmarks.race import OURS, Bench, Job, Row
from benchmarks.worker import ContenderError

WORKS = "programs", "inference", "scripts", "layers", "hard_uses", "properties"
# glibc keeps what every contender frees, so that page faults do not decide the race.
KEEP_MEMORY = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("works", nargs="+", choices=WORKS)
    parser.add_argument(
        "--only", type=_pattern, default="", metavar="REGEX", help="cases to run, as in '^lstm/.*/step'"
    )
    parser.add_argument("--list", action="store_true", help="print the cases' names and run nothing")
    parser.add_argument("--rounds", type=_positive, default=3, metavar="N", help="turns for each (default: 3)")
    parser.add_argument(
        "--sweep", type=_positive, metavar="N", help="for layers and hard uses, N random shapes instead"
    )
    parser.add_argument("--profile", action="store_true", help="also print where each program's time goes")
    parser.add_argument(
        "--default-allocator", action="store_true", help="let glibc return freed memory, as it usually does"
    )
    parser.add_argument("--torch-python", type=_interpreter, default=sys.executable, help="the one that has the peers")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"), help="default: %(default)s")
    options = parser.parse_args()
    jobs = {
        name: job
        for work in options.works
        for name, job in importlib.import_module(f"benchmarks.works.{work}").jobs(options.sweep).items()
        if options.only.search(name)
    }
    if not jobs:
        parser.error(f"no case matches {options.only.pattern!r}; --list prints their names")
    if options.list:
        print("\n".join(jobs))
        return 0
    if not options.default_allocator:
        os.environ.update(KEEP_MEMORY)
    options.output.mkdir(parents=True, exist_ok=True)
    with Bench(options.rounds, options.torch_python, options.profile, options.output) as bench:
        return _run(jobs, bench)


def _run(jobs: dict[str, Job], bench: Bench) -> int:
    ceiling, folder, rows, failures = bench.ceiling, bench.folder, list[tuple[str, Row]](), 0

    def cells(name: str, row: Row) -> list[str]:
        return report.cells(name, row, ceiling.share(row.layer, row.costs[OURS] / 1e3) if row.layer else None)

    print(report.table(report.COLUMNS, []), flush=True)
    for name, job in jobs.items():
        try:
            for row in job(bench):
                if row.layer:
                    ceiling.sample(row.layer)
                rows.append((name, row))
                print(report.table_row(cells(name, row)), flush=True)
        except ContenderError as error:
            failures += 1
            print(report.table_row(["FAILED", name, str(error)]), flush=True)

    ratios: dict[str, dict[str, float]] = {}
    for name, row in rows:
        ratios.setdefault(row.work, {})[name] = row.ratio
    summary = report.summary(report.describe_machine() | bench.versions | ceiling.describe(), ratios)
    (folder / "summary.md").write_text(summary + "\n")
    report.save(folder / "cases.csv", (cells(*one) for one in rows))
    draw_chart([row for _, row in rows], folder / "programs.png")
    print(f"\n{summary}\n\n{failures} failed. The figures are in {folder}.")
    return int(failures > 0)


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, got {text}")
    return int(text)


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"not a regular expression: {error}") from error


def _interpreter(text: str) -> str:
    if path := shutil.which(text):
        return os.path.abspath(path)  # Not resolved: a virtual environment's interpreter is a link.
    raise argparse.ArgumentTypeError(f"{text} is not an executable")


if __name__ == "__main__":
    sys.exit(main())
