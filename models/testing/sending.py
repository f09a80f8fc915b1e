"""What a notify would send, worked out in memory."""

from collections.abc import Iterator, Sequence
from datetime import datetime

import msgspec

from models.events.calendar import Calendar
from models.events.corrections import CORRECTIONS
from models.events.parsed import Parsed
from models.events.parsing import NO_CLOCK
from models.projection.lineage import declared_maker
from models.projection.reactions import Delivery, Notify
from models.testing.chains import Chain
from models.testing.settling import has_corrections, people_of


def sent(
    notify: Notify, history: Sequence[Parsed], news: Sequence[Parsed], by: datetime | None, calendar: Calendar
) -> Iterator[Delivery]:
    """Yield the deliveries, assuming that each event arrives when it occurs and each message is sent when due.

    `history` is imported just before the first event of `news`. If there is none, it is imported at the time of its own
    last event.
    """
    chain, people = Chain(declared_maker(table := notify.source), [], calendar), people_of([])
    news = sorted((one for one in news if by is None or one.event.occurred_at <= by), key=_time_of)
    imported_at = _time_of(news[0]) if news else max(map(_time_of, history), default=NO_CLOCK)
    arrivals, times = [*history, *news], [*[imported_at] * len(history), *map(_time_of, news)]
    for one in chain.folded.values():
        one.corrects = has_corrections(arrivals)
    done: set[tuple[str, str]] = set()
    for count, (parsed, now, following) in enumerate(zip(arrivals, times, [*times[1:], None], strict=False), 1):
        chain.arrive(parsed)
        if type(parsed.event) in CORRECTIONS:
            people = people_of(arrivals[:count])
            done |= {(people.resolved(key), name) for key, name in done}
        due = [
            (max(message.at or now, now), table.ordering_key(key), message)
            for key, row in chain.state[table].items()
            for message in notify.called_for(row, calendar).values()
        ]
        for at, key, message in sorted(due, key=lambda one: one[0]):
            if (key, message.name) in done or at > (message.until or at):
                continue
            if count <= len(history) and at == now:
                done.add((key, message.name))
            elif at < following if following else at <= (by or now):
                merged = (one.ordering_key for one in arrivals[:count] if people.resolved(one.ordering_key) == key)
                done |= {(one, message.name) for one in (key, *merged)}
                yield Delivery(notify.id_of(key, message.name), key, message.name, msgspec.json.decode(message.json))


def _time_of(parsed: Parsed) -> datetime:
    return parsed.event.occurred_at
