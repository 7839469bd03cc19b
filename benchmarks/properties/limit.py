"""How near a step comes to the ceiling of the same moments. On a shared host that moves by a third within seconds."""

from collections.abc import Iterator

from benchmarks.cases import Case
from benchmarks.inputs import make_inputs
from benchmarks.race import JAX, OURS, Bench, Row

TURNS_IN_A_ROUND = 7


def share_of_ceiling(case: Case, bench: Bench) -> Iterator[Row]:
    """The turn with the median share."""
    worker = bench.worker(OURS, "ours")
    worker.ask("prepare", case, make_inputs(case))
    turns = [
        Row(
            f"{case.kind}, the ceiling's time / ours",
            {OURS: 1e3 * worker.ask("median_seconds"), JAX: 1e3 * bench.ceiling.seconds_now(case)},
        )
        for _ in range(TURNS_IN_A_ROUND * bench.rounds)
    ]
    yield sorted(turns, key=lambda row: row.ratio)[len(turns) // 2]
