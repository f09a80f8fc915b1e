"""What goes over a stream of server-sent events."""

from collections.abc import Iterable
from typing import Any

import msgspec

from models.folding import Entry
from tasks.live import Update

JOURNAL = "journal"
OWN_NAMES = {JOURNAL, "ready", "dropped"}
_encode = msgspec.json.encode


def frame(name: str, data: Any, position: int | None = None) -> bytes:
    """JSON has line breaks only between its tokens, where a space does as well."""
    line = _encode(data).replace(b"\n", b" ").replace(b"\r", b" ")
    return b"%bevent: %b\ndata: %b\n\n" % (b"" if position is None else b"id: %d\n" % position, name.encode(), line)


def of_journal(entries: Iterable[Entry]) -> bytes:
    return b"".join(frame(JOURNAL, _about(one) | {"event": msgspec.Raw(one.text)}, one.position) for one in entries)


def of_updates(name: str, updates: Iterable[Update], *, with_ids: bool) -> bytes:
    return b"".join(
        frame(name, _about(one) | {"update": one.value}, one.position if with_ids else None) for one in updates
    )


def _about(one: Entry | Update) -> dict[str, Any]:
    return {"position": one.position, "ordering_key": one.ordering_key, "event_type": one.event_type}
