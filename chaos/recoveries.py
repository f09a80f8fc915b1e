"""Timing recoveries: from the end of a fault until every table reflects every event sent by then.

Events keep flowing meanwhile, and a frozen worker stays frozen. Rebuilds and BigQuery's queue are not waited for.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from statistics import median
from time import monotonic, sleep

from chaos.feed import Feed
from chaos.rig import Rig
from tasks.db.errors import Outage
from tasks.journal import entries
from tasks.queries import read_your_writes

_POLL_SECONDS = 0.2


@dataclass
class Recovery:
    kind: str
    sent: list[str]  # The ids sent since the previous recovery began that are not yet in the journal.
    began: float = field(default_factory=monotonic)
    head: int | None = None
    applied_by: datetime | None = None
    obstacle: str = "nothing"  # What it waits for, or last waited for.
    ended: float | None = None

    @property
    def seconds(self) -> float:
        return (self.ended or monotonic()) - self.began


class Recoveries:
    """One thread times all recoveries, while later faults are injected. It only polls, and wakes no worker."""

    def __init__(self, rig: Rig, feed: Feed) -> None:
        self._rig, self._feed = rig, feed
        self._all: list[Recovery] = []
        rig.in_background(self._watch)

    def begin(self, kind: str = "") -> Recovery:
        self._all.append(Recovery(kind, self._feed.take_sent()))
        return self._all[-1]

    def wait(self) -> None:
        self._rig.wait_out(lambda: next((one.obstacle for one in self._all if not one.ended), None))

    def by_kind(self) -> Iterator[str]:
        """The lines of a table, with the slowest kind first."""
        times = defaultdict(list)
        for one in filter(lambda one: one.kind, self._all):
            times[one.kind].append(one.seconds)
        yield f"{'recovery after':20} faults  median  longest"
        for kind, seconds in sorted(times.items(), key=lambda item: -median(item[1])):
            yield f"{kind:20} {len(seconds):6} {median(seconds):5.1f} s {max(seconds):6.1f} s"

    def _watch(self) -> None:
        """Each recovery covers the events of the earlier ones, so they end in order."""
        while not self._rig.over:
            if oldest := next((one for one in self._all if not one.ended), None):
                if not (obstacle := self._obstacle(oldest)):
                    oldest.ended = monotonic()
                    continue
                for one in self._all:
                    one.obstacle = one.obstacle if one.ended else obstacle
            sleep(_POLL_SECONDS)

    def _obstacle(self, recovery: Recovery) -> str:
        service = self._rig.service
        try:
            for one in [one for one in self._all if one.head is None]:
                one.sent = self._feed.missing(one.sent)
                if one.sent:
                    break
                one.head = entries.head(service.database)
            if recovery.head is None:
                return f"{len(recovery.sent)} events are not in the journal, such as {recovery.sent[0]}"
            write = read_your_writes.Write(recovery.head, rows_only=False)
            look = read_your_writes.look(service, write, applied_by=recovery.applied_by)
            recovery.applied_by = look.applied_by
            return "; ".join(holdup.reason for holdup in look.holdups)
        except Outage as outage:
            return str(outage)
