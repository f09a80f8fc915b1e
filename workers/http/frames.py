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
# JSON has the first two only between tokens, and the others only in strings. It escapes every other line break itself.
_LINE_BREAKS = {b"\n": b" ", b"\r": b" "} | {char.encode(): b"\\u%04x" % ord(char) for char in "\x85\u2028\u2029"}
_encode = msgspec.json.encode
_check_json = msgspec.json.Decoder(msgspec.Raw).decode


def frame(name: str, data: Any, position: int | None = None) -> bytes:
    """The data must be one line, also for clients that split lines wherever Unicode allows."""
    line = _encode(data)
    for line_break, replacement in _LINE_BREAKS.items():
        if line_break[0] in line:  # The search for one byte is much the quicker.
            line = line.replace(line_break, replacement)
    return b"%bevent: %b\ndata: %b\n\n" % (b"" if position is None else b"id: %d\n" % position, name.encode(), line)


def dropped(reason: str) -> bytes:
    return frame("dropped", {"reason": reason})


def as_messages(chunk: bytes) -> Iterator[str]:
    """Frames as a WebSocket's messages."""
    for found in _FRAME.finditer(chunk):
        position, name, data = found.groups(b"")
        yield (b'{"event":"%b",%b"data":%b}' % (name, position and b'"id":%b,' % position, data)).decode()


def of_journal(entries: Iterable[Entry]) -> bytes:
    return b"".join(frame(JOURNAL, _about(one) | _event(one.text), one.position) for one in entries)


def _event(text: str) -> dict[str, Any]:
    """A stored event that is not JSON would make the whole frame unreadable, so the reason goes in its place."""
    try:
        _check_json(text)
    except msgspec.DecodeError:
        try:
            fields_of(text)  # The append takes a little more than msgspec does, such as a lone surrogate's escape.
        except Invalid as invalid:
            return {"event": None, "unreadable": storable(str(invalid))}
    return {"event": msgspec.Raw(text)}


def of_updates(name: str, updates: Iterable[Update], *, with_ids: bool) -> bytes:
    """Only an event's last update has the id, so that a client that disconnects midway does not skip the rest."""
    parts = []
    for position, of_event in groupby(updates, attrgetter("position")):
        *earlier, last = (_about(one) | {"update": one.value} for one in of_event)
        parts += [*(frame(name, data) for data in earlier), frame(name, last, position if with_ids else None)]
    return b"".join(parts)


def _about(one: Entry | Update) -> dict[str, Any]:
    return {"position": one.position, "ordering_key": one.ordering_key, "event_type": one.event_type}
