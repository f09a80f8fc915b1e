"""What a notify would send, worked out in memory."""

from collections.abc import Iterator, Sequence
from datetime import datetime

import msgspec

from models.events.calendar import Calendar
from models.events.corrections import CORRECTIONS
from models.events.parsed import Parsed
from models.projection.changes import owned_by
from models.projection.projector import writer_of
from models.projection.reactions import Delivery, Message, Notify
from models.testing.in_memory import Tables
from models.testing.settling import has_corrections, people_of


def sent(notify: Notify, journal: Sequence[Parsed], by: datetime | None, calendar: Calendar) -> Iterator[Delivery]:
    """Each event arrives the moment it occurs, and the receiver takes each message the moment it is due."""
    tables, people = Tables(writer_of(notify.source), [], calendar), people_of([])
    arrivals = sorted(journal, key=lambda parsed: parsed.event.occurred_at)
    arrivals = [parsed for parsed in arrivals if by is None or parsed.event.occurred_at <= by]
    tables.corrects = has_corrections(arrivals)
    planned: dict[str, list[Message]] = {}
    done: set[tuple[str, str]] = set()
    for count, (parsed, following) in enumerate(zip(arrivals, [*arrivals[1:], None], strict=False), 1):
        tables.arrive(parsed)
        changed = {people.resolved(parsed.ordering_key)}
        if type(parsed.event) in CORRECTIONS:
            people = people_of(arrivals[:count])
            done |= {(people.resolved(key), name) for key, name in done}
            changed = {*planned, *(people.resolved(one.ordering_key) for one in arrivals[:count])}
        for key in changed:
            rows = owned_by(tables.state, [key])[notify.source].values()
            planned[key] = [message for row in rows for message in notify.called_for(row, calendar).values()]
        now = parsed.event.occurred_at
        due = [(max(message.at or now, now), key, message) for key, own in planned.items() for message in own]
        for at, key, message in sorted(due, key=lambda one: one[0]):
            in_time = at < following.event.occurred_at if following else at <= (by or now)
            if in_time and (key, message.name) not in done and at <= (message.until or at):
                done.add((key, message.name))
                yield Delivery(notify.id_of(key, message.name), key, message.name, msgspec.json.decode(message.json))
