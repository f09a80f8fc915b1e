"""What the inbox adds to health, the metrics and the state of an erasure."""

from collections.abc import Collection, Iterator

from models.quantities import counted
from tasks.broker import troubles
from tasks.db.errors import Outage
from tasks.inbox import entries
from tasks.runtime.extension import Extension, Finding, Holder, Report, Sample
from tasks.runtime.service import Service
from tasks.runtime.waiting import MOST_COUNTED, Waiting

_METRICS = {
    "inbox_pending_events": ((), "Events that an app has recorded and committed, and that are not in the journal yet."),
    "inbox_latency_seconds": ((), "How long ago the oldest pending event in the inbox was recorded."),
}


class Inbox(Extension):
    def __init__(self) -> None:
        super().__init__(metrics=_METRICS)

    def holding(self, service: Service, ordering_keys: Collection[str]) -> Iterator[Holder]:
        if held := entries.erased_keys(service.database).intersection(ordering_keys):
            yield Holder(held, "the inbox has yet to move an entry that also concerns someone else")

    def report(self, service: Service) -> Report:
        waiting = Waiting.read(service.database, entries.SINCE)
        figures = zip(_METRICS, (waiting.count, waiting.seconds), strict=True)
        samples: list[Sample] = [(name, (), figure) for name, figure in figures]
        if waiting.seconds < service.timing.lag_degraded:
            return Report(samples=samples)
        count = ("at least " if waiting.count == MOST_COUNTED else "") + counted(waiting.count, "event")
        advice = "unless a note gives the cause, check that a worker of this release serves a projector"
        words = f"the inbox holds {count}, the oldest recorded {waiting.seconds:,.0f} s ago; {advice}"
        return Report([Finding("degraded", words)], samples=samples)


def obstacle(service: Service) -> str | None:
    """Why entries are not being moved, if that is known."""
    try:
        if not service.heartbeats.served(service.registry.projectors):
            return "no worker serves a projector"
    except Outage:
        return "Redis is not available, so it is not known whether a worker runs"
    return next((one.cause for one in troubles.current(service.broker) if one.task == troubles.INBOX), None)
