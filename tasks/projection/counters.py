"""Counters for the metrics. They are stored in rows that each transaction writes anyway, so they cover a whole fleet.

A counter's name is its parts joined by `|`:

    journal|TYPE|STATUS     accepted, skipped (accepted, but of an undeclared type), duplicate, rejected or erased
    events|TYPE|STATUS      a projector's success or error
    seconds|TYPE|BOUND      events whose share of their batch's time fell in the bucket with that upper bound
    seconds_sum|TYPE
    batch|BOUND, batch_sum  transactions, by their number of events
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterable
from math import inf
from typing import Any

OTHER = "other"  # Replaces every undeclared type, so that publishers cannot grow the set of names.
SECONDS_BOUNDS = (0.00001, 0.0001, 0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, inf)
BATCH_BOUNDS = (1, 10, 100, 1000, 10_000, inf)


def _bound(bounds: tuple[float, ...], value: float) -> float:
    return bounds[bisect_left(bounds, value)]


def count_batch(counters: Any, event_types: Iterable[str], known: frozenset[str], seconds: float) -> None:
    counts = Counter(event_types)
    if not (total := counts.total()):
        return
    for event_type, count in counts.items():
        name = event_type if event_type in known else OTHER
        counters[f"events|{name}|success"] += count
        counters[f"seconds|{name}|{_bound(SECONDS_BOUNDS, seconds / total)}"] += count
        counters[f"seconds_sum|{name}"] += seconds * count / total
    counters[f"batch|{_bound(BATCH_BOUNDS, total)}"] += 1
    counters["batch_sum"] += total


def count_error(counters: Counter[str], event_type: str, known: Collection[str]) -> None:
    counters[f"events|{event_type if event_type in known else OTHER}|error"] += 1
