"""Which versions of an aggregate are still missing."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence

Run = tuple[int, int]  # The first and last version, inclusive.


def still_missing(run: Run, received: Sequence[int]) -> Iterator[Run]:
    """What is left of a run of missing versions once these, in ascending order, have arrived."""
    first, last = run
    for version in received[bisect_left(received, first) : bisect_right(received, last)]:
        if version > first:
            yield first, version - 1
        first = version + 1
    if first <= last:
        yield first, last
