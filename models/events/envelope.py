"""The envelope that every event has, and the kinds of value that its fields can hold."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Annotated

from msgspec import Meta, Struct

from models.errors import BadDeclaration, Invalid
from models.events.calendar import ZONE_NAMES

RESERVED = "projections."  # The start of the names of the service's own event types.
MAX_ID_LENGTH = 200
MAX_NUMBER = 2**31 - 1
MAX_INT64 = 2**63 - 1
MAX_CLOCK_SKEW = timedelta(hours=48)
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)

Id = Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH, extra={"id": True})]
Count = Annotated[int, Meta(ge=0, le=MAX_NUMBER)]
RoundedCount = Annotated[int, Meta(ge=0, le=MAX_NUMBER, extra={"rounded": True})]  # It may be sent with a fraction.
Amount = Annotated[float, Meta(ge=0, le=MAX_NUMBER)]
Int64 = Annotated[int, Meta(ge=-MAX_INT64 - 1, le=MAX_INT64)]
Money = Annotated[Decimal, Meta(extra={"money": True})]  # Its limits are in `normalizing`.
Instant = Annotated[datetime, Meta(tz=True)]
DueTime = Annotated[datetime, Meta(tz=True, extra={"day": True})]  # A bare date means the start of that study day.
AnyText = Annotated[str, Meta(extra={"any_value": True})]  # Any other JSON value is kept as its JSON text.


def named_numbers(*names: str) -> Meta:
    """For `Annotated[int, ...]`: a number from 0 up, which may also be sent as its name."""
    return Meta(ge=0, le=len(names) - 1, extra={"names": names})


def known_names(*names: str) -> Meta:
    """For `Annotated[AnyText, ...]`: any text, of which these names may also be sent with hyphens or a prefix."""
    return Meta(extra={"names": names})


class Event(Struct, frozen=True, kw_only=True, gc=False, tag_field="event_type", tag=lambda name: name.split(".")[-1]):
    """Subclass it to declare an event type. The `event_type` is the class's name, or what it states with `tag=`.

    A class that says `from_devices = True` may be sent with a user's own token.
    """

    event_id: Id
    occurred_at: Instant
    aggregate_id: Id | None = None
    aggregate_version: Count | None = None
    timezone: str | None = None

    @property
    def stamp(self) -> str:
        """Text that sorts events by version, then time, then id. The latest event has the greatest stamp."""
        return f"{self.aggregate_version or 0:010} {self.time_stamp}"

    @property
    def time_stamp(self) -> str:
        """Text that sorts events by `occurred_at`, then id."""
        return f"{(self.occurred_at - EPOCH) // _MICROSECOND:017} {self.event_id}"

    def check(self, received_at: datetime) -> None:
        """Raise `ValueError` to reject the event. It runs once, at the append, so it may compare with the clock."""
        if (at := self.occurred_at) < EPOCH:
            raise Invalid("occurred_at is before 1970")
        if at > received_at and at - received_at > MAX_CLOCK_SKEW:
            raise Invalid("occurred_at is more than 48 hours in the future")
        if self.timezone is not None and self.timezone not in ZONE_NAMES:
            raise Invalid(f"timezone {self.timezone[:80]!a} does not exist; use an IANA name such as Asia/Tokyo")


def type_name(event_class: type[Event]) -> str:
    """The `event_type` of a class's events. An inherited tag names the parent, so it is ignored."""
    tag = event_class.__struct_config__.tag
    inherited = [parent.__struct_config__.tag for parent in event_class.__mro__[1:] if issubclass(parent, Event)]
    return event_class.__name__ if tag is None or tag in inherited else str(tag)


def by_type_name(event_classes: Iterable[type[Event]]) -> dict[str, type[Event]]:
    """Map each `event_type` to its class. A class with a tag also reads events that use its class name."""
    classes: dict[str, type[Event]] = {}
    for event_class in event_classes:
        reserved = type_name(event_class).startswith(RESERVED)
        if reserved and not event_class.__module__.startswith("models."):
            raise BadDeclaration(f"{event_class.__name__}: names that start with {RESERVED} are reserved")
        if "from_devices" in event_class.__struct_fields__:
            raise BadDeclaration(f"{event_class.__name__}: write `from_devices = True`; an annotation makes it a field")
        for name in (type_name(event_class), *([] if reserved else [event_class.__name__])):
            if not 0 < len(name) <= MAX_ID_LENGTH or not name.isprintable() or "|" in name:
                raise BadDeclaration(
                    f"{name!a} cannot name an event type; use 1 to {MAX_ID_LENGTH} printable characters other than |"
                )
            if classes.setdefault(name, event_class) is not event_class:
                raise BadDeclaration(f"two event types are named {name}; rename one")
    return classes


def sent_names(event_class: type[Event]) -> dict[str, str]:
    """Map each field's Python name to its name in messages."""
    return dict(zip(event_class.__struct_fields__, event_class.__struct_encode_fields__, strict=True))


def stated_key(event_class: type[Event]) -> str | None:
    """The field that the class names in `keyed_by`."""
    stated = getattr(event_class, "keyed_by", None)
    return stated if isinstance(stated, str) else None
