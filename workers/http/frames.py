"""Encode journal entries and live updates as server-sent events."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import Any

import msgspec

from models.errors import Invalid, storable
from models.events.documents import fields_of
from models.events.message import Entry
from tasks.projection.live_runner import Update

JOURNAL = "journal"
OWN_NAMES = {JOURNAL, "ready", "missed", "dropped"}
_FRAME = re.compile(rb"(?:id: ([0-9]+)\n)?event: (.*)\ndata: (.*)\n\n")
# CR and LF occur only between JSON tokens, and the other three only in strings. JSON escapes all other line breaks.
_LINE_BREAKS = {b"\n": b" ", b"\r": b" "} | {char.encode(): b"\\u%04x" % ord(char) for char in "\x85\u2028\u2029"}
_encode = msgspec.json.encode
_check_json = msgspec.json.Decoder(msgspec.Raw).decode


def frame(name: str, data: Any, position: int | None = None) -> bytes:
    """Encode one event. Its data stays on one line, even for clients that split at every Unicode line break."""
    line = _encode(data)
    for line_break, replacement in _LINE_BREAKS.items():
        if line_break[0] in line:  # Searching for a single byte is much faster.
            line = line.replace(line_break, replacement)
    return b"%bevent: %b\ndata: %b\n\n" % (b"" if position is None else b"id: %d\n" % position, name.encode(), line)


def dropped(reason: str) -> bytes:
    return frame("dropped", {"reason": reason})


def missed(source: str, through: int) -> bytes:
    return frame("missed", {"source": source, "through": through})


def as_messages(chunk: bytes) -> Iterator[str]:
    """Convert server-sent events to WebSocket messages."""
    for found in _FRAME.finditer(chunk):
        position, name, data = found.groups(b"")
        yield (b'{"event":"%b",%b"data":%b}' % (name, position and b'"id":%b,' % position, data)).decode()


def of_journal(entries: Iterable[Entry]) -> bytes:
    return b"".join(frame(JOURNAL, _about(one) | _event(one.text), one.position) for one in entries)


def _event(text: str) -> dict[str, Any]:
    """A stored event that is not valid JSON would make the whole frame unreadable, so send the reason instead."""
    try:
        _check_json(text)
    except msgspec.DecodeError:
        try:
            fields_of(text)  # The append accepts more than msgspec does, such as an escaped lone surrogate.
        except Invalid as invalid:
            return {"event": None, "unreadable": storable(str(invalid))}
    return {"event": msgspec.Raw(text)}


def of_updates(name: str, updates: Iterable[Update], *, with_ids: bool) -> bytes:
    """Only an event's last update carries the id, so that a client that disconnects midway does not skip the rest."""
    parts = []
    for position, of_event in groupby(updates, attrgetter("position")):
        *earlier, last = (_about(one) | {"update": one.value} for one in of_event)
        parts += [*(frame(name, data) for data in earlier), frame(name, last, position if with_ids else None)]
    return b"".join(parts)


def _about(one: Entry | Update) -> dict[str, Any]:
    return {"position": one.position, "ordering_key": one.ordering_key, "event_type": one.event_type}
