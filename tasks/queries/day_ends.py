"""When a date ended for one user or other key, whose events may be in several zones."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta

from models.errors import Invalid
from models.events.calendar import Calendar
from models.events.codec import Codec
from models.events.envelope import RESERVED, Event
from models.events.message import Entry

Zones = list[tuple[datetime, str]]  # Each zone with the instant from which it applies, in order.

_ALWAYS, _NEVER = datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)


def zones_of(codec: Codec, calendar: Calendar, own: Iterable[Entry], zone_types: Collection[str]) -> Zones:
    """The zones that a key has been in.

    Events of the types in `zone_types` decide the zone. If the key has no such event, every event that names a zone
    does.
    """
    events = sorted(_envelopes(codec, own), key=lambda one: one[1].time_stamp)
    marks = [event for kind, event in events if kind in zone_types] or [event for _, event in events if event.timezone]
    zones = [(event.occurred_at, event.timezone or calendar.timezone) for event in marks]
    return [(_ALWAYS, zones[0][1] if zones else calendar.timezone), *zones]


def _envelopes(codec: Codec, own: Iterable[Entry]) -> Iterator[tuple[str, Event]]:
    for entry in (entry for entry in own if not entry.event_type.startswith(RESERVED)):
        with suppress(Invalid):
            yield entry.event_type, codec.envelope(entry.event_type, entry.text)


def zone_at(zones: Zones, instant: datetime) -> str:
    return next(zone for since, zone in reversed(zones) if since <= instant)


def end_of(calendar: Calendar, zones: Zones, day: date) -> datetime:
    """The last instant at which the key's date was `day` or earlier. A flight can cut a day short, or reopen it."""
    ends = {zone: calendar.start_of(day + timedelta(days=1), zone).astimezone(UTC) for _, zone in zones}
    spans = zip(zones, [*(since for since, _ in zones[1:]), _NEVER], strict=True)
    return max(end for (since, zone), until in spans if since < (end := min(until, ends[zone]))) - timedelta.resolution
