"""Every event type that the journal holds, with what handles it and its notices."""

from datetime import datetime

from typing_extensions import TypedDict

from models.events.envelope import RESERVED, Event
from tasks.ingest import notices
from tasks.journal import lookup, survey
from tasks.journal.segments import DAMAGED
from tasks.runtime.service import Service


class Notice(TypedDict):
    event_type: str
    kind: str
    count: int
    text: str
    position: int
    event_id: str | None
    noticed_at: datetime


class EventType(TypedDict):
    event_type: str
    events: int
    last_received_at: datetime | None
    handled_by: list[str]
    notices: list[Notice]


def noticed(service: Service) -> list[Notice]:
    """The notices, the latest first. Each has the id of its latest event, unless that event is erased or damaged."""
    found = notices.latest(service.database)
    events = lookup.identities(service.database, [one["position"] for one in found], placeholders=True)
    examples = {one.position: one.event_id for one in events}
    return [one | {"event_id": examples.get(one["position"]) or None} for one in found]


def received(service: Service) -> list[EventType]:
    by_type: dict[str, list[Notice]] = {}
    for one in noticed(service):
        by_type.setdefault(one["event_type"], []).append(one)
    return [
        row | {"handled_by": _handlers(service, row["event_type"]), "notices": by_type.get(row["event_type"], [])}
        for row in survey.types(service.database)
    ]


def _handlers(service: Service, event_type: str) -> list[str]:
    registry = service.registry
    if event_type == DAMAGED:
        return []
    if event_type.startswith(RESERVED):
        return [one.name for one in registry.with_rows()]
    event_class = registry.parser.codec.classes.get(event_type)
    stored = [name for name, one in registry.projectors.items() if event_class in one.folds]
    return stored + [name for name, one in registry.live.items() if event_class in one.folds or Event in one.folds]
