"""What waits in the inbox and why, for an operator. It shows an entry's ids and types, and none of its other fields."""

from dataclasses import dataclass, field
from datetime import datetime

from models.events.message import Message
from models.events.parsing import NO_CLOCK
from tasks.inbox import entries
from tasks.inbox.extension import obstacle
from tasks.journal import tombstones
from tasks.projection import projector_state
from tasks.runtime.service import Service
from tasks.runtime.waiting import MOST_COUNTED, Waiting

MOST_EVENTS = 10  # The most events shown per entry. A reader can turn one entry into any number.


@dataclass
class InboxEvent:
    event_id: str
    event_type: str
    ordering_key: str
    checked_by: list[str]  # The strict projectors that it must wait for, if they cannot run.
    erased: bool  # Its key is erased, so it will be dropped.


@dataclass
class InboxEntry:
    id: int
    recorded_at: datetime | None
    events: list[InboxEvent] = field(default_factory=list)
    more_events: int = 0
    invalid: str | None = None  # Why the entry, or one of its events, will be rejected.


@dataclass
class InboxPage:
    items: list[InboxEntry]
    next_cursor: str | None


@dataclass
class InboxState:
    waiting: int
    waiting_exact: bool
    oldest_seconds: float
    is_late: bool  # Whether the wait is long enough to degrade health.
    ever_used: bool
    cause: str | None  # Why entries are not being moved, if any waits and that is known.
    paused: list[str]  # The strict projectors that are paused, whose events must wait.


def state(service: Service) -> InboxState:
    waiting = Waiting.read(service.database, entries.SINCE)
    _, cursor = entries.read(service.database, entries.Cursor(), most=0)
    stored = projector_state.of_all(service.database)
    return InboxState(
        waiting=waiting.count,
        waiting_exact=waiting.count < MOST_COUNTED,
        oldest_seconds=round(waiting.seconds, 3),
        is_late=waiting.seconds >= service.timing.lag_degraded,
        ever_used=cursor.ever_used,
        cause=obstacle(service) if waiting.count else None,
        paused=[name for name in _strict_projectors(service) if name in stored and stored[name].paused],
    )


def page(service: Service, start: int, limit: int) -> InboxPage:
    """The oldest entries from the id `start` on."""
    messages, cursor = entries.read(service.database, entries.Cursor(unread=start), most=limit)
    return InboxPage(_described(service, messages), None if cursor.unread is None else str(cursor.unread))


def _described(service: Service, messages: list[Message]) -> list[InboxEntry]:
    found = {one.index: InboxEntry(one.index, one.published_at) for one in messages}
    batch, checkers = service.registry.parser.parse_all(messages, NO_CLOCK), _strict_projectors(service)
    erased = tombstones.erased(service.database, (one.ordering_key for one in batch.valid))
    for one in batch.valid:
        if len((entry := found[one.message.index]).events) == MOST_EVENTS:
            entry.more_events += 1
            continue
        checked_by = [name for name, types in checkers.items() if one.event_type in types]
        key = one.ordering_key
        entry.events.append(InboxEvent(one.event.event_id, one.event_type, key, checked_by, key in erased))
    for rejection in batch.invalid:
        found[rejection.message.index].invalid = rejection.reason
    return list(found.values())


def _strict_projectors(service: Service) -> dict[str, list[str]]:
    """The strict projectors, each with the event types that it checks."""
    return {name: one.event_types or [] for name, one in service.registry.projectors.items() if one.strict is True}
