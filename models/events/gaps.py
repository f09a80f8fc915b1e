"""Which versions of an aggregate are still missing."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

Run = tuple[int, int]  # The first and last version, inclusive.


@dataclass(slots=True)
class Senders:
    """Who sent an aggregate's versions."""

    key: str | None  # None if its events name several keys.
    trusted: int = 0  # The highest version that did not come from a device.
    has_device: bool = False

    def add(self, key: str, version: int, from_device: bool) -> None:
        if key != self.key:
            self.key = None
        if from_device:
            self.has_device = True
        elif version > self.trusted:
            self.trusted = version

    def hides(self, gap: Run) -> bool:
        """Whether to ignore the gap. A device's version opens one only if the aggregate has a single key."""
        return self.key is None and self.has_device and gap[1] > self.trusted


def senders_of(sent: Iterable[tuple[str, str, int, bool]]) -> dict[str, Senders]:
    """Group events by aggregate. Each is given as (aggregate id, key as sent, version, is from a device)."""
    found = dict[str, Senders]()
    for aggregate_id, key, version, from_device in sent:
        (found.get(aggregate_id) or found.setdefault(aggregate_id, Senders(key))).add(key, version, from_device)
    return found


def still_missing(run: Run, received: Sequence[int]) -> Iterator[Run]:
    """What is left of a run of missing versions after `received`, which is sorted, has arrived."""
    first, last = run
    for version in received[bisect_left(received, first) : bisect_right(received, last)]:
        if version > first:
            yield first, version - 1
        first = version + 1
    if first <= last:
        yield first, last


def joined(runs: Iterable[Run]) -> list[Run]:
    """Sort the runs, and join those that overlap or touch."""
    found: list[Run] = []
    for first, last in sorted(runs):
        if found and first <= found[-1][1] + 1:
            found[-1] = found[-1][0], max(last, found[-1][1])
        else:
            found.append((first, last))
    return found


def outside(runs: Sequence[Run], highest: int) -> list[Run]:
    """The versions from 1 to `highest` that are in none of the runs, which must come from `joined`."""
    between = zip([0, *(last for _, last in runs)], [*(first for first, _ in runs), highest + 1], strict=True)
    return [(before + 1, after - 1) for before, after in between if after > before + 1]
