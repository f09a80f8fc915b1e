"""The rows that reached the BigQuery double. They are drained as they arrive, keeping only what the checks need."""

import json
from collections import defaultdict
from collections.abc import Iterator
from threading import Lock
from time import sleep
from typing import Any

from chaos.reference import stored_events
from chaos.rig import Rig
from models.projection.exports import Export
from tasks.bigquery.encoding import Encoder, Queued
from tasks.bigquery.journal_export import EVENTS
from tasks.bigquery.status import status

_PAGE = 50_000

_QUEUED = """
    SELECT id, table_name, record_id, stamp FROM projection_engine.bq_sync_queue WHERE id > %s ORDER BY id LIMIT %s
"""
_ROWS = "SELECT to_json(it)::text FROM {} it"

_Key = tuple[Any, ...]


class Warehouse:
    def __init__(self, rig: Rig) -> None:
        self.changes: set[int] = set()  # Hashes of source, key and stamp.
        self._events: set[int] = set()
        self._latest: dict[str, dict[_Key, dict[str, Any]]] = defaultdict(dict)
        self._rig = rig
        self._lock = Lock()
        rig.in_background(self._run)

    def unsent(self) -> str | None:
        counts = status(self._rig.service)["queueStats"]
        return f"BigQuery's queue has {counts}" if sum(counts.values()) > counts["completed"] else None

    def differences(self) -> Iterator[str]:
        self._collect()
        if lost := sum(hash(event.event_id) not in self._events for event in stored_events(self._rig.service)):
            yield f"BigQuery lacks {lost} of the journal's events"
        queued = (hash((source, _key(source, record), stamp)) for _, source, record, stamp in self._paged(_QUEUED))
        if lost := sum(change not in self.changes for change in queued):
            yield f"BigQuery lacks {lost} of the changes that were queued"
        for export in self._rig.service.registry.exports.values():
            if export is not EVENTS and (wrong := self._wrong_keys(export)):
                yield f"{len(wrong)} rows of {export.view} differ from {export.source}, such as {wrong[0]}"

    def _wrong_keys(self, export: Export) -> list[_Key]:
        with self._rig.service.database.transaction(snapshot=True, by_key=False) as tx:
            stored = tx.values(_ROWS.format(export.source))
        encode = Encoder(export)
        rows = (encoded.values for text in stored if (encoded := encode(Queued(0, 0, "UPDATE", text))))
        expected = {tuple(row[name] for name in export.key): _fields(export, row) for row in rows}
        latest = self._latest[export.source].items()
        found = {key: _fields(export, row) for key, row in latest if row["change_operation"] != "DELETE"}
        return [key for key in expected.keys() | found.keys() if expected.get(key) != found.get(key)]

    def _paged(self, sql: str) -> Iterator[tuple[Any, ...]]:
        after = 0
        while page := self._rig.service.database.rows(sql, [after, _PAGE]):
            yield from page
            after = page[-1][0]

    def _run(self) -> None:
        while not self._rig.over:
            self._collect()
            sleep(0.5)

    def _collect(self) -> None:
        with self._lock:
            self._rig.bigquery.requests.clear()
            for export in self._rig.service.registry.exports.values():
                arrived = self._rig.bigquery.rows[export.table]
                taken = arrived[:]
                del arrived[: len(taken)]
                for row in taken:
                    self._note(export, row)

    def _note(self, export: Export, row: dict[str, Any]) -> None:
        key, stamp, latest = (
            tuple(row[name] for name in export.key),
            int(row["change_stamp"]),
            self._latest[export.source],
        )
        self.changes.add(hash((export.source, key, stamp)))
        if export is EVENTS:
            self._events.add(hash(row["event_id"]))
        elif key not in latest or stamp > int(latest[key]["change_stamp"]):
            latest[key] = row


def _key(source: str, record_id: str) -> _Key:
    return (record_id,) if source == EVENTS.source else tuple(json.loads(record_id))


def _fields(export: Export, row: dict[str, Any]) -> list[Any]:
    return [json.loads(row.get(one.name, "null")) if one.type == "JSON" else row.get(one.name) for one in export.fields]
