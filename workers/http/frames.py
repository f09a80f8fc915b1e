"""What goes over a stream of server-sent events."""

from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter
from typing import Any

import msgspec

from models.folding import Entry
from tasks.live import Update

JOURNAL = "journal"
OWN_NAMES = {JOURNAL, "ready", "missed", "dropped"}
_encode = msgspec.json.encode


def frame(name: str, data: Any, position: int | None = None) -> bytes:
    """JSON has line breaks only between its tokens, where a space does as well."""
    line = _encode(data).replace(b"\n", b" ").replace(b"\r", b" ")
    return b"%bevent: %b\ndata: %b\n\n" % (b"" if position is None else b"id: %d\n" % position, name.encode(), line)


def of_journal(entries: Iterable[Entry]) -> bytes:
    return b"".join(frame(JOURNAL, _about(one) | {"event": msgspec.Raw(one.text)}, one.position) for one in entries)


def of_updates(name: str, updates: Iterable[Update], *, with_ids: bool) -> bytes:
    """Of one event's updates only the last has the id, or a client cut off between them would skip the rest."""
    parts = []
    for position, of_event in groupby(updates, attrgetter("position")):
        *earlier, last = (_about(one) | {"update": one.value} for one in of_event)
        parts += [*(frame(name, data) for data in earlier), frame(name, last, position if with_ids else None)]
    return b"".join(parts)


def _about(one: Entry | Update) -> dict[str, Any]:
    return {"position": one.position, "ordering_key": one.ordering_key, "event_type": one.event_type}
