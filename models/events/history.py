"""Marking arriving events as history. Such events are folded as usual, but trigger no outgoing messages."""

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
    """Mark one line of an export as history. Every line is marked, so that any part of the file is history too."""
    return line[:-1] + _ENDING


def without_marks(messages: Iterable[Message]) -> Iterator[Message]:
    """Move an export's mark from each message's bytes to its `history` flag, since the mark is not content."""
    for message in messages:
        if message.data.find(_NAME) >= 0 and (data := _unmarked(message.data)):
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
    """Set each event's `history` flag. A Pub/Sub event's age is measured at its publish time, not at the append."""
    age = timedelta(days=days)
    for parsed in events:
        message = parsed.message
        parsed.history = (
            message.history
            or (min(message.published_at, now) if message.published_at else now) - parsed.event.occurred_at > age
            or (HISTORY in (message.attributes or ()) and is_declared(message))
        )


def is_declared(message: Message) -> bool:
    """Whether the sender marked the message as history, whatever its age."""
    attributes = message.attributes or {}
    return message.history or (HISTORY in attributes and values_of(attributes)[HISTORY] in _TRUE)
