"""Which versions of an aggregate are still missing."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence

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


def joined(runs: Iterable[Run]) -> list[Run]:
    """The same versions in ascending runs, of which no two overlap or touch."""
    found: list[Run] = []
    for first, last in sorted(runs):
        if found and first <= found[-1][1] + 1:
            found[-1] = found[-1][0], max(last, found[-1][1])
        else:
            found.append((first, last))
    return found


def outside(runs: Sequence[Run], highest: int) -> list[Run]:
    """The versions from 1 to `highest` that none of these joined runs has."""
    between = zip([0, *(last for _, last in runs)], [*(first for first, _ in runs), highest + 1], strict=True)
    return [(before + 1, after - 1) for before, after in between if after > before + 1]
