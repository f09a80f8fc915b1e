"""The filter by which an operator chooses stored events."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from datetime import date, datetime
from functools import partial
from typing import Any

from models.errors import Invalid
from models.events.calendar import Calendar
from models.events.codec import Codec
from models.events.documents import fields_of
from models.events.message import Entry
from tasks.db.arguments import checked_id, checked_serial, checked_time, checked_time_or_day, key_of
from tasks.db.errors import BadRequest
from tasks.journal.stored_text import JournalRow


class DayStart:
    """The start of a study day, which is a different instant in each event's zone. The audit log stores its `str`."""

    def __init__(self, calendar: Calendar, day: date) -> None:
        self._calendar, self._day = calendar, day

    def is_reached(self, at: datetime, zone: str | None) -> bool:
        return self._calendar.study_day(at, zone) >= self._day

    def __str__(self) -> str:
        return str(self._day)


def _bound(calendar: Calendar, what: str, given: Any) -> datetime | DayStart:
    return found if isinstance(found := checked_time_or_day(what, given), datetime) else DayStart(calendar, found)


def _has_reached(bound: datetime | DayStart, at: datetime, zone: str | None) -> bool:
    return at >= bound if isinstance(bound, datetime) else bound.is_reached(at, zone)


@dataclass(frozen=True)
class Filter:
    """Every part that is given must match the event as it was sent. A range of times excludes its end."""

    event_ids: Sequence[str] = ()
    ordering_key: str | None = None
    event_type: str | None = None
    item_id: str | None = None
    from_position: int | None = None
    to_position: int | None = None
    since: datetime | DayStart | None = None
    until: datetime | DayStart | None = None
    received_since: datetime | None = None
    received_until: datetime | None = None

    @classmethod
    def of(cls, calendar: Calendar, user_id: Any = None, ordering_key: Any = None, **parts: Any) -> "Filter":
        """Check and convert an operator's arguments, in which times are text."""
        if unknown := parts.keys() - cls.__dataclass_fields__.keys():
            raise BadRequest(f"there is no filter {min(unknown)!r}")
        if not isinstance(ids := parts.pop("event_ids", ()), list | tuple):
            raise BadRequest("event_ids must be a list")
        checks: dict[str, Callable[[str, Any], Any]] = {
            **dict.fromkeys(("event_type", "item_id"), checked_id),
            **dict.fromkeys(("from_position", "to_position"), checked_serial),
            **dict.fromkeys(("since", "until"), partial(_bound, calendar)),
            **dict.fromkeys(("received_since", "received_until"), partial(checked_time, calendar)),
        }
        checked = {name: checks[name](name, value) for name, value in parts.items() if value is not None}
        return cls(tuple(checked_id("an event_id", one) for one in ids), key_of(user_id, ordering_key), **checked)

    @property
    def is_everything(self) -> bool:
        return all(part in (None, ()) for part in astuple(self))

    def matches_content(self, codec: Codec, event: Entry | JournalRow) -> bool:
        """An event that cannot be read matches no item or time."""
        try:
            if self.item_id is not None and str(fields_of(event.text).get("item_id")) != self.item_id:
                return False
            if self.since is None and self.until is None:
                return True
            envelope = codec.envelope(event.event_type, event.text)
        except Invalid:
            return False
        return self.matches_time(envelope.occurred_at, envelope.timezone)

    def matches_time(self, at: datetime, zone: str | None) -> bool:
        has_begun = self.since is None or _has_reached(self.since, at, zone)
        return has_begun and not (self.until and _has_reached(self.until, at, zone))
