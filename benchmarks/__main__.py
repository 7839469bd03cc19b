"""Races jax_xsmm against stock Flax, a hoisted scan and PyTorch, and writes the figures."""

import argparse
import contextlib
import importlib.util
import os
import shutil
import sys

from benchmarks import report
from benchmarks.cases import GATES, Case, listed_cases, swept_cases
from benchmarks.ceiling import Ceiling
from benchmarks.options import make_parser, positive
from benchmarks.race import FLAX, OURS, race
from benchmarks.results import save
from benchmarks.worker import ContenderError, Worker


def main() -> int:
    parser = make_parser("python -m benchmarks", __doc__, example="^lstm/.*/f32/step")
    parser.add_argument("--sweep", type=positive, metavar="N", help="run N seeded random shapes of each kind instead")
    parser.add_argument(
        "--torch-python", type=_interpreter, metavar="PATH", help="the interpreter with PyTorch (default: this one)"
    )
    options = parser.parse_args()
    candidates = swept_cases(options.sweep) if options.sweep else listed_cases()
    cases = [case for case in candidates if options.only.search(case.name)]
    if not cases:
        parser.error(f"no case matches {options.only.pattern!r}; --list prints their names")
    if options.list:
        print("\n".join(case.name for case in cases))
        return 0

    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(worker) for name, worker in _workers(cases, options.torch_python).items()}
        return _run(cases, workers, options)


def _interpreter(text: str) -> str:
    if path := shutil.which(text):
        return os.path.abspath(path)  # Not resolved: a virtual environment's interpreter is a link.
    raise argparse.ArgumentTypeError(f"{text} is not an executable")


def _workers(cases: list[Case], torch_python: str | None) -> dict[str, Worker]:
    workers = {OURS: Worker("ours"), FLAX: Worker("stock_flax")}
    if any(case.kind in GATES for case in cases):
        workers["scan"] = Worker("hoisted_scan")
    if torch_python or importlib.util.find_spec("torch"):
        workers["torch"] = Worker("pytorch", torch_python or sys.executable)
    return workers


def _run(cases: list[Case], workers: dict[str, Worker], options: argparse.Namespace) -> int:
    setup = report.describe_machine()
    for name, worker in workers.items():
        try:
            setup |= worker.ask("describe")
        except ContenderError as error:
            print(f"{name} {error}", file=sys.stderr)
            return 1
    setup.setdefault("torch", "not installed, so the ratios leave it out (see --torch-python)")
    print(report.setup_list(setup), end="\n\n")

    options.output.mkdir(parents=True, exist_ok=True)
    ceiling = Ceiling(setup["backend"], options.output)
    contenders, name_width = list(workers), max(len(case.name) for case in cases)
    print(report.aligned(report.header(contenders), name_width), flush=True)
    results = []
    for case in cases:
        result = race(case, workers, options.rounds)
        results.append(result)
        ceiling.sample(case)
        print(report.aligned(report.row(result, contenders, ceiling), name_width), flush=True)
        for name, failure in result.failures.items():
            print(f"  {name} {failure}", flush=True)

    page = options.output / "layers.md"
    page.write_text(report.page(results, setup | ceiling.describe()))
    rows = [
        dict(zip(report.header(contenders), report.row(one, contenders, ceiling)), work=one.case.work)
        for one in results
    ]
    table = save(options.output, rows)
    print(report.setup_list(ceiling.describe()), report.summary(results), f"Wrote {page} and {table}", sep="\n\n")
    return int(any(result.failures for result in results))


if __name__ == "__main__":
    sys.exit(main())
