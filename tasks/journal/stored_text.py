"""A stored event's row, and its bytes as text.

PostgreSQL's `convert_from` would fail a whole page if one event were not UTF-8, so queries return the bytes escaped.
"""

import json
from contextlib import suppress
from datetime import datetime
from sys import intern
from typing import Any, NamedTuple

from models.events.devices import FROM_DEVICE, SentAs, mark_in
from models.events.message import Entry, Message
from models.events.parsed import ALREADY_READ, VERBATIM

ESCAPED = "encode(data, 'escape')"
PAGE_BYTES = 8 * 2**20
_NOT_TEXT = "(not UTF-8 text) "


class JournalRow(NamedTuple):
    """All that is stored of an event."""

    position: int
    ordering_key: str
    event_type: str
    text: str
    event_id: str
    received_at: datetime
    attributes: str | None  # As JSON.
    original: bytes | memoryview | None = None
    refolds: bool | None = None
    history: bool | None = None

    @property
    def entry(self) -> Entry:
        return Entry(self.position, self.ordering_key, self.event_type, self.text, self.refolds, self.history)

    @property
    def message(self) -> Message:
        """The message as it was received."""
        sent = dict(one for one in json.loads(self.attributes or "{}").items() if one != (ALREADY_READ, VERBATIM))
        return Message(self.text.encode() if self.original is None else bytes(self.original), sent or None)

    @property
    def sent_as(self) -> SentAs:
        return SentAs(self.event_type, device_mark(self.attributes) is not None)


def device_mark(attributes: str | None) -> str | None:
    return mark_in(json.loads(attributes)) if attributes and FROM_DEVICE in attributes else None


def row_of(row: tuple[Any, ...]) -> JournalRow:
    """A `JournalRow` from a query's columns, in which the text is escaped."""
    return JournalRow(row[0], row[1], row[2], unescaped(row[3]), *row[4:])


def text_of(data: bytes) -> str:
    with suppress(UnicodeDecodeError):
        if b"\0" not in data:
            return data.decode()
    return _NOT_TEXT + ascii(data)


def unescaped(escaped: str) -> str:
    """Decode `ESCAPED`. Bytes that are not text stay escaped behind a label, so only that event fails to decode."""
    if "\\" not in escaped:
        return escaped
    with suppress(UnicodeDecodeError):
        if "\0" not in (text := escaped.encode().decode("unicode_escape").encode("latin-1").decode()):
            return text
    return _NOT_TEXT + escaped


def entry_of(
    position: int,
    ordering_key: str,
    event_type: str,
    escaped: str,
    refolds: bool | None = None,
    history: bool | None = None,
) -> Entry:
    """The key and type are interned, since each projector looks them up again and again."""
    text = unescaped(escaped) if "\\" in escaped else escaped
    return Entry(position, intern(ordering_key), intern(event_type), text, refolds, history)
