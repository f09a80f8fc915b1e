"""Running totals for the metrics. They ride on rows that each transaction writes anyway, so they cover a whole fleet.

A tally's name is its parts joined by `|`:

    journal|TYPE|STATUS     accepted, skipped (accepted, but of an undeclared type), duplicate, rejected or erased
    events|TYPE|STATUS      a projector's success or error
    seconds|TYPE|BOUND      events whose share of their batch's time fell in the bucket with that upper bound
    seconds_sum|TYPE
    batch|BOUND, batch_sum  transactions, by their number of events
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from math import inf
from typing import Any

from tasks.checkpoints import Lane
from tasks.database import Statements

OTHER = "other"  # Stands for every undeclared type, so that publishers cannot grow the set of names.
SECONDS_BOUNDS = (0.00001, 0.0001, 0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, inf)
BATCH_BOUNDS = (1, 10, 100, 1000, 10_000, inf)

_ALL = """
    SELECT NULL, tallies FROM projection_engine.head
    UNION ALL SELECT projector, tallies FROM projection_engine.checkpoints
"""


def _bound(bounds: tuple[float, ...], value: float) -> float:
    return bounds[bisect_left(bounds, value)]


def count_batch(lane: Lane, event_types: Iterable[str], known: frozenset[str], seconds: float) -> None:
    counts = Counter(event_types)
    if not (total := counts.total()):
        return
    tallies: Any = lane.tallies
    for event_type, count in counts.items():
        name = event_type if event_type in known else OTHER
        tallies[f"events|{name}|success"] += count
        tallies[f"seconds|{name}|{_bound(SECONDS_BOUNDS, seconds / total)}"] += count
        tallies[f"seconds_sum|{name}"] += seconds * count / total
    tallies[f"batch|{_bound(BATCH_BOUNDS, total)}"] += 1
    tallies["batch_sum"] += total


def count_error(lane: Lane, event_type: str) -> None:
    lane.tallies[f"events|{event_type if event_type in (lane.projector.event_types or ()) else OTHER}|error"] += 1


def totals(tx: Statements) -> dict[str | None, Counter[str]]:
    """By projector; the journal's own are under None."""
    summed: dict[str | None, Counter[str]] = {}
    for projector, tallies in tx.rows(_ALL):
        summed.setdefault(projector, Counter()).update(tallies)
    return summed
