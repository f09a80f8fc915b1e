"""Which stored events an operator means."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from datetime import datetime
from functools import partial
from typing import Any

from models.errors import Invalid
from models.events.calendar import Calendar
from models.events.codec import Codec
from models.events.documents import fields_of
from models.events.message import Entry
from tasks.db.arguments import checked_id, checked_serial, checked_time, key_of
from tasks.db.errors import BadRequest
from tasks.journal.stored_text import Whole


@dataclass(frozen=True)
class Filter:
    """Every part that is given must match the event as it was sent. A range of times excludes its end."""

    event_ids: Sequence[str] = ()
    ordering_key: str | None = None
    event_type: str | None = None
    item_id: str | None = None
    from_position: int | None = None
    to_position: int | None = None
    since: datetime | None = None
    until: datetime | None = None
    received_since: datetime | None = None
    received_until: datetime | None = None

    @classmethod
    def of(cls, calendar: Calendar, user_id: Any = None, ordering_key: Any = None, **parts: Any) -> "Filter":
        """From what an operator gave, with times as text."""
        if unknown := parts.keys() - cls.__dataclass_fields__.keys():
            raise BadRequest(f"there is no filter {min(unknown)!r}")
        if not isinstance(ids := parts.pop("event_ids", ()), list | tuple):
            raise BadRequest("event_ids must be a list")
        checks: dict[str, Callable[[str, Any], Any]] = {
            "type": checked_id,
            "id": checked_id,
            "position": checked_serial,
        }
        given = {name: value for name, value in parts.items() if value is not None}
        checked = {
            name: checks.get(name.split("_")[-1], partial(checked_time, calendar))(name, given[name]) for name in given
        }
        return cls(tuple(checked_id("an event_id", one) for one in ids), key_of(user_id, ordering_key), **checked)

    @property
    def is_everything(self) -> bool:
        return all(part in (None, ()) for part in astuple(self))

    def matches_content(self, codec: Codec, event: Entry | Whole) -> bool:
        """An event that cannot be read matches no item or time."""
        try:
            if self.item_id is not None and str(fields_of(event.text).get("item_id")) != self.item_id:
                return False
            if self.since is None and self.until is None:
                return True
            at = codec.envelope(event.event_type, event.text).occurred_at
        except Invalid:
            return False
        return (self.since is None or at >= self.since) and (self.until is None or at < self.until)
