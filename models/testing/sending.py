"""What a notify would send, worked out in memory."""

from collections.abc import Iterator, Sequence
from datetime import datetime

import msgspec

from models.events.calendar import Calendar
from models.events.corrections import Aliases, Merged
from models.events.keys import user_key
from models.events.parsed import Parsed
from models.projection.changes import owned_by
from models.projection.projector import writer_of
from models.projection.reactions import Delivery, Message, Notify
from models.testing.in_memory import Tables
from models.testing.settling import has_corrections


def sent(notify: Notify, journal: Sequence[Parsed], by: datetime | None, calendar: Calendar) -> Iterator[Delivery]:
    """Each event arrives the moment it occurs, and the receiver takes each message the moment it is due."""
    tables, aliases = Tables(writer_of(notify.source), [], calendar), Aliases()
    arrivals = sorted(journal, key=lambda parsed: parsed.event.occurred_at)
    arrivals = [parsed for parsed in arrivals if by is None or parsed.event.occurred_at <= by]
    tables.corrects = has_corrections(arrivals)
    planned: dict[str, list[Message]] = {}
    done: set[tuple[str, str]] = set()
    for parsed, following in zip(arrivals, [*arrivals[1:], None], strict=False):
        tables.arrive(parsed)
        if isinstance(parsed.event, Merged):
            aliases.merge(parsed.ordering_key, user_key(parsed.event.into_user_id))
            done = {(aliases.resolved(key), name) for key, name in done}
        for key in {parsed.ordering_key, aliases.resolved(parsed.ordering_key)}:
            rows = owned_by(tables.state, [key])[notify.source].values()
            planned[key] = [message for row in rows for message in notify.called_for(row, calendar).values()]
        now = parsed.event.occurred_at
        due = [(max(message.at or now, now), key, message) for key, own in planned.items() for message in own]
        for at, key, message in sorted(due, key=lambda one: one[0]):
            in_time = at < following.event.occurred_at if following else at <= (by or now)
            if in_time and (key, message.name) not in done and at <= (message.until or at):
                done.add((key, message.name))
                yield Delivery(notify.id_of(key, message.name), key, message.name, msgspec.json.decode(message.json))
