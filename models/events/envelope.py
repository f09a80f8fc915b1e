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
"""Text of 1 to 200 characters. An integer is accepted as its digits."""
Count = Annotated[int, Meta(ge=0, le=MAX_NUMBER)]
"""A whole number from 0 to 2,147,483,647."""
RoundedCount = Annotated[int, Meta(ge=0, le=MAX_NUMBER, extra={"rounded": True})]
"""A `Count` that may be sent with a fraction, which is rounded to the nearest whole number."""
Amount = Annotated[float, Meta(ge=0, le=MAX_NUMBER)]
"""A float from 0 to 2,147,483,647."""
Int64 = Annotated[int, Meta(ge=-MAX_INT64 - 1, le=MAX_INT64)]
"""A signed whole number of 64 bits, which may also be sent as a string."""
Money = Annotated[Decimal, Meta(extra={"money": True})]
"""A `Decimal` with up to 18 digits before the point and 9 after it, sent as a number or a string.

It may be negative. 1.5 and 1.50 count as the same event content, so use `quantize` for a fixed number of places. Python
computes with 28 digits, so a longer sum is rounded and can depend on the order.
"""
Instant = Annotated[datetime, Meta(tz=True)]
"""A time with a UTC offset. A fold gets it in UTC."""
DueTime = Annotated[datetime, Meta(tz=True, extra={"day": True})]
"""An `Instant`, or a bare date, which means the start of that study day."""
AnyText = Annotated[str, Meta(extra={"any_value": True})]
"""Text. Any other JSON value is accepted and kept as its JSON text."""


def named_numbers(*names: str) -> Meta:
    """Use `Annotated[int, named_numbers("Low", "High")]` for a number that may also be sent as its name.

    The `names` count from 0, and match in any letter case, with or without underscores.
    """
    return Meta(ge=0, le=len(names) - 1, extra={"names": names})


def known_names(*names: str) -> Meta:
    """Use `Annotated[AnyText, known_names("FirstTime")]` for free text that has some well-known values.

    One of the `names` that arrives with hyphens or with protobuf's prefix is stored as that name. Other spellings are
    kept, so compare without regard to case and underscores.
    """
    return Meta(extra={"names": names})


class Event(Struct, frozen=True, kw_only=True, gc=False, tag_field="event_type", tag=lambda name: name.split(".")[-1]):
    """Subclass it, with `frozen=True`, to declare an event type. A field with a default is optional.

    The `event_type` is the class's name, unless the class sets one: `class Placed(Event, frozen=True,
    tag="order.placed")`. msgspec's `rename=` and `field(name=...)` set a field's name in messages.

    A field can have any type that msgspec reads. The rules of `Id`, `Count` and the other field types also apply inside
    structs, lists and dicts. A `Decimal` must be finite, with up to 100 digits on each side of the point. Every
    `datetime` reaches a fold in UTC, and one without an offset is rejected unless its type has `Meta(tz=False)`.

    A field `user_id: Id` is the event's ordering key. The class can also define the following, with no annotation:

    - `keyed_by = "order_id"` makes that field, a required `Id`, the ordering key.
    - `from_devices = True` lets a user's own token send the type.
    - A static method `upcast(fields: dict) -> dict` converts the fields of any older version to the present ones. It
      runs on every read, must be pure, and may not change the envelope.
    - `__post_init__` can raise `ValueError` to reject the event. Unlike `check`, it also runs on every read, and before
      times are converted to UTC.

    An event that was stored before its class existed parks its key if it does not fit the class. `projections events
    reread` gives such events the class's key and spellings.

    Attributes:
        event_id: The sender's id for the event, by which duplicates are dropped.
        occurred_at: When the event happened.
        aggregate_id: The optional id of the sender's aggregate.
        aggregate_version: The event's optional sequence number within that aggregate.
        timezone: The user's optional IANA time zone, for study days.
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
        """Override it and raise `ValueError` to reject an event. The error's text is the reason that the sender gets.

        It runs once, at the append, so it may compare the event with `received_at`.
        """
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
