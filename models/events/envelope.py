"""The envelope that every event has, and the kinds of value that its fields can hold."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

from msgspec import Meta, Struct

from models.calendar import ZONE_NAMES
from models.errors import Invalid

MAX_ID_LENGTH = 200
MAX_NUMBER = 2**31 - 1
MAX_CLOCK_SKEW = timedelta(hours=48)
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)

Id = Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH, extra={"id": True})]
Count = Annotated[int, Meta(ge=0, le=MAX_NUMBER)]
Amount = Annotated[float, Meta(ge=0, le=MAX_NUMBER)]
Instant = Annotated[datetime, Meta(tz=True)]


class Event(Struct, frozen=True, kw_only=True, gc=False, tag_field="event_type", tag=lambda name: name.split(".")[-1]):
    """Subclass it to declare an event type. The class's name is the `event_type`."""

    event_id: Id
    occurred_at: Instant
    aggregate_id: Id | None = None
    aggregate_version: Count | None = None
    timezone: str | None = None

    @property
    def stamp(self) -> str:
        """Text that is greatest for the latest event: by version, then time, then id."""
        return f"{self.aggregate_version or 0:010} {self.time_stamp}"

    @property
    def time_stamp(self) -> str:
        """Text that is greatest for the event that occurred last: by time, then id."""
        return f"{(self.occurred_at - EPOCH) // _MICROSECOND:017} {self.event_id}"

    def check(self, received_at: datetime) -> None:
        """Raise `Invalid` for what the field types cannot express. Runs once, before the event is journaled."""
        check_past("occurred_at", self.occurred_at, received_at)
        if self.timezone is not None and self.timezone not in ZONE_NAMES:
            raise Invalid(f"timezone {self.timezone[:80]!a} does not exist; use an IANA name such as Asia/Tokyo")


def check_past(field: str, instant: datetime, received_at: datetime) -> None:
    if instant < EPOCH:
        raise Invalid(f"{field} is before 1970")
    if instant - received_at > MAX_CLOCK_SKEW:
        raise Invalid(f"{field} is more than 48 hours in the future")
