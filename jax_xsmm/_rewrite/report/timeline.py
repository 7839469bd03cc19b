"""Wall time, shared out among instructions that overlap."""

import collections
from collections.abc import Hashable, Iterable
from typing import NamedTuple


class Span(NamedTuple):
    """An instruction's own thread is busy from `start` to `end`. Others may work on for it until it is `done`."""

    what: Hashable
    start: float
    end: float
    done: float


def shares(spans: Iterable[Span]) -> dict[Hashable, float]:
    """Each instant is divided equally among the spans that are busy then. If none is, it goes to the last to end.

    That one gets it only until it is done. `done` cannot serve as the end, as XLA notes it after running what follows.
    """
    edges = sorted(
        (time, change, index, span)
        for index, span in enumerate(spans)
        for time, change in ((span.start, 1), (max(span.end, span.start + 1), -1))
    )
    spent: dict[Hashable, float] = collections.defaultdict(float)
    busy: dict[int, Span] = {}
    before, last = 0.0, None
    for now, change, index, span in edges:
        for one in busy.values():
            spent[one.what] += (now - before) / len(busy)
        if not busy and last:
            spent[last.what] += max(0, min(now, last.done) - before)
        if change > 0:
            busy[index] = span
        else:
            last = busy.pop(index)
        before = now
    if last:
        spent[last.what] += max(0, last.done - before)
    return spent
