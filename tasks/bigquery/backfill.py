"""Queueing the rows that were there before the sync was, while their writers go on."""

from collections.abc import Collection, Iterator
from typing import Any

from models.exports import Export
from models.exports_built_in import EVENTS
from tasks.bigquery import changes, flags, sources, switch
from tasks.bigquery.sources import Source
from tasks.database import Busy
from tasks.errors import NotFound, Problem
from tasks.service import Service

ROWS_AT_ONCE = 1000

# The stamp depends on the count, so it is drawn once every row is locked.
_QUEUE_NEXT = """
    WITH locked AS MATERIALIZED (
        SELECT {aliased}, {record_id} AS record_id, {user_id} AS user_id, {payload} AS payload, {wanted} AS wanted
        FROM {relation} source WHERE {after} ORDER BY {key} LIMIT %(limit)s FOR SHARE {nowait}
    ), stamped AS MATERIALIZED (
        SELECT projection_engine.bq_stamp() AS stamp FROM (SELECT count(*) AS rows FROM locked) counted WHERE rows > 0
    ), queued AS (
        INSERT INTO projection_engine.bq_sync_queue (table_name, record_id, operation, user_id, payload, stamp, flag_in)
        SELECT %(table)s, record_id, 'INSERT', user_id, payload, stamp, %(flag_in)s FROM locked, stamped WHERE wanted
        RETURNING id
    )
    SELECT (SELECT count(*) FROM queued), {aliases} FROM locked ORDER BY ({aliases}) DESC LIMIT 1
"""
# A table that is no change log would show a second copy.
_NEVER_QUEUED = f"synced_to_bq IS NOT true AND NOT EXISTS ({flags.changes_of('%(table)s', '{}::text')})"
_NEEDED = "SELECT table_name FROM projection_engine.bq_tables WHERE needs_backfill"
_DONE = "UPDATE projection_engine.bq_tables SET needs_backfill = false WHERE table_name = %s"


def backfill(service: Service, names: Collection[str] = ()) -> Iterator[tuple[str, int]]:
    """Each source table and how many of its rows were queued.

    Unless they are named, it leaves out the events, which their projector exports from the start, and tables whose
    rows would only be sent twice.
    """
    switch.require_settings(service)
    exports = service.registry.exports
    if unknown := [name for name in names if name not in exports]:
        raise NotFound(f"no export has the source table {unknown[0]!r}; there are {', '.join(exports)}")
    switch.switch_on(service)
    needed = {*names, *service.database.values(_NEEDED)}
    unfit = []
    for export in [exports[name] for name in dict.fromkeys(names or exports)]:
        source = sources.describe(service.database, export)
        if source is None or not source.key:
            unfit.append(f"{export.source} {'has no primary key' if source else 'is not in this database'}")
        elif export.source in needed or (export is not EVENTS and (export.key or source.has_flag)):
            queued = _queue_all(service, export, source)
            service.database.run(_DONE, [export.source])
            yield export.source, queued
    if unfit:
        raise Problem(f"some tables cannot be backfilled: {'; '.join(unfit)}")


def _queue_all(service: Service, export: Export, source: Source) -> int:
    """It waits for a lock only while it holds no other, so it cannot deadlock with a lane or an application."""
    total, limit, last = 0, ROWS_AT_ONCE, None
    flag_in = export.source if source.has_flag and len(source.key) == 1 else None
    while True:
        asked: dict[str, Any] = {"table": export.source, "flag_in": flag_in, "limit": limit, "last": last}
        try:
            found = service.database.row(_statement(export, source, first=last is None, wait=limit == 1), asked)
        except Busy:
            limit = max(1, limit // 8)
            continue
        if found is None:
            return total
        total, limit, last = total + found[0], min(ROWS_AT_ONCE, limit * 2), found[1:]


def _statement(export: Export, source: Source, *, first: bool, wait: bool) -> str:
    columns = source.key_columns
    key, aliases = ", ".join(columns), [f"key_{number}" for number in range(len(columns))]
    parts = {
        "record_id": f"{key}::text" if len(columns) == 1 else f"json_build_array({key})::text",
        "user_id": "source.user_id::text" if source.has_user else "NULL::text",
        "payload": "to_json(source.*)::text",
        "wanted": _NEVER_QUEUED.format(key) if source.has_flag and not export.key and len(columns) == 1 else "true",
    }
    if export is EVENTS:
        parts |= {"record_id": "event_id", "user_id": changes.EVENT_USER, "payload": "NULL::text"}
    return _QUEUE_NEXT.format(
        **parts,
        relation=source.relation,
        key=key,
        aliased=", ".join(f"{column} AS {alias}" for column, alias in zip(columns, aliases, strict=True)),
        aliases=", ".join(aliases),
        after="true" if first else f"({key}) > %(last)s",
        nowait="" if wait else "NOWAIT",
    )
