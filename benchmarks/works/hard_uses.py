"""The operations against plain JAX, on the uses that a foreign call finds hard."""

import functools
from collections.abc import Iterator

from benchmarks.hard_uses.uses import LISTED, swept
from benchmarks.race import JAX, OURS, Bench, Job, Row, answer, check

TOLERANCE = 1e-3


def jobs(sweep: int | None) -> dict[str, Job]:
    names = [swept(seed)[0] for seed in range(sweep)] if sweep else LISTED
    return {name: functools.partial(_race, name) for name in names}


def _race(use: str, bench: Bench) -> Iterator[Row]:
    workers = {name: bench.worker(name, "hard_uses") for name in (OURS, JAX)}
    check(OURS, answer(workers[OURS], use, "ours"), answer(workers[JAX], use, "plain"), TOLERANCE)
    yield Row("hard uses", bench.race(workers))
