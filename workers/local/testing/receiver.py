"""Takes the place of every reaction's sender. The service's processes append to one file, which the host reads."""

import pickle
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from io import BytesIO
from operator import itemgetter
from pathlib import Path
from typing import Any
from uuid import UUID

import msgspec

from models.projection.columns import sortable
from models.projection.reactions import Delivery, Mirror, RowChange
from tasks.runtime.registry import Registry

_KEPT_TYPES = (bytes, date, datetime, time, timedelta, Decimal, UUID)


class Receiver:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "received"
        self._received: list[dict[str, Any]] = []
        self._offset = 0

    def replace_senders(self, registry: Registry) -> None:
        for name, reaction in registry.reactions.items():
            reaction.send = partial(self._take_rows if isinstance(reaction, Mirror) else self._take_message, name)

    def _take_message(self, reaction: str, sent: Delivery) -> None:
        self._write(reaction=reaction, ordering_key=sent.ordering_key, name=sent.name, body=sent.body, id=sent.id)

    def _take_rows(self, reaction: str, changes: list[RowChange]) -> None:
        rows = {one.key: msgspec.to_builtins(one.row, builtin_types=_KEPT_TYPES) for one in changes}
        self._write(reaction=reaction, ordering_key="", rows=rows)

    def _write(self, **record: Any) -> None:
        with self._path.open("ab", buffering=0) as file:
            file.write(pickle.dumps(record))

    def clear(self) -> None:
        self._path.write_bytes(b"")
        self._received, self._offset = [], 0

    def collect(self) -> None:
        """Read the new deliveries. Keys are sent concurrently, so sort them to get the same order in every run."""
        data, found = self._path.read_bytes()[self._offset :], []
        stream = BytesIO(data)
        while stream.tell() < len(data):
            found.append(pickle.load(stream))
        self._received += sorted(found, key=itemgetter("reaction", "ordering_key"))
        self._offset += len(data)

    def messages(self, notify: str | None) -> list[dict[str, Any]]:
        return [one for one in self._received if "rows" not in one and notify in (None, one["reaction"])]

    def rows(self, mirror: str) -> list[dict[str, Any]]:
        rows = {key: row for one in self._received if one["reaction"] == mirror for key, row in one["rows"].items()}
        return [rows[key] for key in sorted(rows, key=sortable) if rows[key]]
