"""`profile`: where a step's time goes."""

import collections
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jax_xsmm._rewrite.entry.nnx_models import as_pytree
from jax_xsmm._rewrite.report.compiled import ProgramKey, Work, works_of
from jax_xsmm._rewrite.report.timeline import Span, shares

_RUN = "jax_xsmm_profiled_run"
_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 0.5, 3, 30
_MOST_LINES = 12
_UNKNOWN = Work("XLA programs that were not kept", "")
_BETWEEN = Work("Python, dispatch and loop control", "")


class Cost(NamedTuple):
    """The wall time that one kind of work from one source line takes in one step, and its share of the step."""

    kind: str
    source: str
    seconds: float
    share: float


class Profile(tuple[Cost, ...]):
    """The costs, largest first. It prints as a table by kind, and one by source line."""

    def __repr__(self) -> str:
        total = sum(cost.seconds for cost in self)
        kinds, sources = _grouped(self, "kind"), _grouped([cost for cost in self if cost.source], "source")

        def row(costs: list[Cost], text: str) -> str:
            seconds = sum(cost.seconds for cost in costs)
            return f"{seconds / total:6.1%} {seconds * 1e3:9.3f} ms  {text}"

        def kinds_of(costs: list[Cost]) -> str:
            return ", ".join(cost.kind for cost in costs[:3]) + ", ..." * (len(costs) > 3)

        others = [cost for cost in self if cost.kind.startswith("XLA") or cost.kind == _BETWEEN.kind]
        ours = 1 - sum(cost.share for cost in others)
        lines = [f"A step takes {total * 1e3:.3f} ms, {abs(ours):.0%} of it on the kernels.", "By kind:"]
        lines += [*(row(costs, kind) for kind, costs in kinds), "By source line:"]
        lines += [row(costs, f"{source}  ({kinds_of(costs)})") for source, costs in sources[:_MOST_LINES]]
        return "\n".join(lines)


def _grouped(costs: Iterable[Cost], field: str) -> list[tuple[str, list[Cost]]]:
    groups = collections.defaultdict(list)
    for cost in costs:
        groups[getattr(cost, field)].append(cost)
    return sorted(groups.items(), key=lambda item: -sum(cost.seconds for cost in item[1]))


def _events(run: Callable[[], float], runs: int) -> list[tuple[str, float, float, dict[str, Any]]]:
    """The name, start, end and details of each, in nanoseconds."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(runs):
                run()
        (file,) = Path(folder).rglob("*.xplane.pb")
        data = jax.profiler.ProfileData.from_file(str(file))
    events = (event for plane in data.planes for line in plane.lines for event in line.events)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Python's, of jaxlib's iterators.
        return [(event.name, event.start_ns, event.end_ns, dict(event.stats)) for event in events]


def _spans(events: list[tuple[str, float, float, dict[str, Any]]], runs: list[tuple[float, float]]) -> Iterator[Span]:
    """Of the instructions that start within the runs. Between those, the arguments are copied."""
    done = {details["_c"]: start for name, start, _, details in events if name.startswith("end: ") and "_c" in details}
    ran = [
        ((details["hlo_module"], details.get("program_id", 0)), details["hlo_op"], start, end, details.get("_p"))
        for _, start, end, details in events
        if "hlo_op" in details and any(first <= start <= last for first, last in runs)
    ]
    names: dict[ProgramKey, set[str]] = collections.defaultdict(set)
    for program, instruction, *_ in ran:
        names[program].add(instruction)
    works = works_of(names)
    for program, instruction, start, end, link in ran:
        if work := works.get((program, instruction), _UNKNOWN):
            yield Span(work, start, end, done.get(link, end))


def profile(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Runs `step(*args, **kwargs)` several times, and says where its time goes. Print the result for a table.

    `step` runs as it is, so pass the jitted function, or one that calls it. Each run gets copies of the arguments,
    which therefore stay usable even if they are donated. The step's other side effects happen at each run.

    Returns:
        A sequence of `(kind, source, seconds, share)`, largest first. `kind` is an operation of ours or a kind of XLA's
        work, `source` is `file:line` or empty, and `seconds` is wall time in one step. The shares add up to 1.
    """
    if not callable(step):
        raise TypeError(f"step must be a function, got {type(step).__name__}")
    if any(isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct) for leaf in jax.tree.leaves((args, kwargs))):
        raise TypeError("profile runs the step, and so needs real arrays, outside any transformation")

    arguments, restored = as_pytree((args, kwargs))

    def run() -> float:
        copies = jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, jax.Array) else leaf, arguments)
        own, named = restored(jax.block_until_ready(copies))
        start = time.perf_counter()
        with jax.profiler.TraceAnnotation(_RUN):
            results = step(*own, **named)
            # A step may update its arguments in place, as `nnx.jit` does, and return nothing.
            arrays = [leaf for leaf in jax.tree.leaves((results, own, named)) if isinstance(leaf, jax.Array)]
            jax.block_until_ready([array for array in arrays if not array.is_deleted()])
        return time.perf_counter() - start

    run()  # It compiles.
    events = _events(run, min(max(round(_SECONDS / run()), _FEWEST_RUNS), _MOST_RUNS))
    runs = [(start, end) for name, start, end, _ in events if name == _RUN]
    spent: dict[Any, float] = shares(_spans(events, runs))
    spent[_BETWEEN] = max(0, sum(end - start for start, end in runs) - sum(spent.values()))
    total = sum(spent.values())
    costs = [Cost(work.kind, work.source, own / len(runs) / 1e9, own / total) for work, own in spent.items()]
    return Profile(sorted(costs, key=lambda cost: -cost.seconds))
