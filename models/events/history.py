"""Which arriving events are history. They are folded like any other, but what they call for is not sent."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta

import msgspec

from models.events.attributes import values_of
from models.events.message import HISTORY, Message
from models.events.parsed import Parsed

_NAME = HISTORY.encode()
_TRUE = ("true", True)
_ENDING = b',"%s":true}' % _NAME
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def as_exported(line: bytes) -> bytes:
    """Each line has the mark, so that a part of an export is history too."""
    return line[:-1] + _ENDING


def without_marks(messages: Iterable[Message]) -> Iterator[Message]:
    """An export's mark is moved from the bytes to the message, since it is no part of the event's content."""
    for message in messages:
        if _NAME in message.data and (data := _unmarked(message.data)):
            message.data, message.history = data, True
        yield message


def _unmarked(data: bytes) -> bytes | None:
    if data.endswith(_ENDING):
        return data.removesuffix(_ENDING) + b"}"
    with suppress(ValueError, RecursionError):  # The line may have been reformatted, as by jq.
        if bytes((fields := _decode_fields(data)).pop(HISTORY, b"")) == b"true":
            return msgspec.json.encode(fields)
    return None


def mark(events: Iterable[Parsed], now: datetime, days: float) -> None:
    """An event from Pub/Sub arrived when it was published, however long it then waited."""
    age = timedelta(days=days)
    for parsed in events:
        message = parsed.message
        parsed.history = (
            message.history
            or (min(message.published_at, now) if message.published_at else now) - parsed.event.occurred_at > age
            or (HISTORY in (message.attributes or ()) and is_declared(message))
        )


def is_declared(message: Message) -> bool:
    """Whether its sender calls it history, whatever its age."""
    attributes = message.attributes or {}
    return message.history or (HISTORY in attributes and values_of(attributes)[HISTORY] in _TRUE)
