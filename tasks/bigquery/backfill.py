"""Backfill: queueing the rows that existed before the sync was turned on, without stopping their writers."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from time import monotonic, sleep
from typing import Any

from models.projection.exports import Export
from tasks.bigquery import journal_export, source_tables, switch, synced_flags
from tasks.bigquery.changes import payload_of
from tasks.bigquery.journal_export import EVENTS
from tasks.bigquery.source_tables import Source
from tasks.db import arrays
from tasks.db.errors import Busy, NotFound, Problem
from tasks.journal import lookup
from tasks.journal.segments import OnDamaged
from tasks.runtime.service import Service

ROWS_AT_ONCE = 1000
OPEN_TRANSACTION_SECONDS = 10

# Selecting the stamp from the count makes PostgreSQL draw it only after every row is locked.
_QUEUE_NEXT = """
    WITH locked AS MATERIALIZED (
        SELECT {aliased}, {record_id} AS record_id, {user_id} AS user_id, {payload}::text AS payload, {wanted} AS wanted
        FROM {relation} source WHERE {after} AND {among} ORDER BY {key} LIMIT %(limit)s FOR SHARE {nowait}
    ), stamped AS MATERIALIZED (
        SELECT projection_engine.bq_stamp() AS stamp FROM (SELECT count(*) AS rows FROM locked) counted WHERE rows > 0
    ), queued AS (
        INSERT INTO projection_engine.bq_sync_queue (table_name, record_id, operation, user_id, payload, stamp, flag_in)
        SELECT %(table)s, record_id, 'INSERT', user_id, payload, stamp, %(flag_in)s FROM locked, stamped WHERE wanted
        RETURNING id
    )
    SELECT (SELECT count(*) FROM queued), ARRAY[{texts}] FROM locked ORDER BY ({aliases}) DESC LIMIT 1
"""
# A table that is not a change log would show a duplicate for each row that was already sent or queued.
_NEVER_QUEUED = f"synced_to_bq IS NOT true AND NOT EXISTS ({synced_flags.changes_of('%(table)s', '{}::text')})"
_NEEDED = "SELECT table_name FROM projection_engine.bq_tables WHERE needs_backfill"
_DONE = "UPDATE projection_engine.bq_tables SET needs_backfill = false WHERE table_name = %s"


def backfill(service: Service, names: Collection[str] = ()) -> Iterator[tuple[str, int]]:
    """Yields each source table with the number of its rows that were queued.

    Unless they are named, two kinds of table are skipped: the journal, which its projector exports from the start, and
    tables whose rows would only be sent twice.
    """
    switch.require_settings(service)
    exports = service.registry.exports
    if unknown := [name for name in names if name not in exports]:
        raise NotFound(f"no export has the source table {unknown[0]!r}; there are {', '.join(exports)}")
    switch.switch_on(service)
    needed = set(service.database.values(_NEEDED))
    problems, damaged = [], dict[int, str]()
    for export in [exports[name] for name in dict.fromkeys(names or exports)]:
        if export is EVENTS:
            yield from [(export.source, _queue_events(service, damaged.__setitem__))] if export.source in names else ()
        elif (source := source_tables.describe(service.database, export)) is None or not source.key:
            problems.append(f"{export.source} {'has no primary key' if source else 'is not in this database'}")
        elif export.source in {*names, *needed} or export.key or source.has_flag:
            if problem := _wait_for_application(service, export, source, is_first=export.source in needed):
                problems.append(problem)
                continue
            queued = sum(count for count, _ in pages(service, export, source))
            service.database.run(_DONE, [export.source])
            yield export.source, queued
    if problems := problems + [f"some events are left out, because {cause}" for cause in sorted(set(damaged.values()))]:
        raise Problem(f"some tables cannot be backfilled: {'; '.join(problems)}")


def _wait_for_application(service: Service, export: Export, source: Source, *, is_first: bool) -> str | None:
    """Waits for transactions whose `enqueue` may have seen the sync as off. Returns the problem if one stays open.

    The backfill cannot see their rows yet. Under REPEATABLE READ, they may not even have written them yet.
    """
    if export.source_among(service.registry.tables):  # The switch has waited for the service's own writers.
        return None
    find_open = partial(source_tables.open_transactions, service.database, source, readers=is_first)
    earlier, ends = find_open(), monotonic() + OPEN_TRANSACTION_SECONDS
    while still := earlier.keys() & find_open():
        if monotonic() > ends:
            holder = (
                f"the open transaction of session {pid}" if (pid := earlier[min(still)]) else "a prepared transaction"
            )
            return f"{export.source} may get rows that are not queued from {holder}; try again once that has ended"
        sleep(0.1)
    return None


def _queue_events(service: Service, on_damaged: OnDamaged) -> int:
    total, position = 0, 0
    while True:
        with service.database.transaction() as tx:
            journal_export.queue(tx, page := lookup.identities_after(tx, position, ROWS_AT_ONCE, on_damaged))
        if not page:
            return total
        total, position = total + len(page), page[-1].position


def pages(
    service: Service,
    export: Export,
    source: Source,
    last: Sequence[str] | None = None,
    among: tuple[str, Collection[str]] | None = None,
    *,
    wait_for_locks: bool = True,
) -> Iterator[tuple[int, list[str]]]:
    """Queues the rows after the key `last`. `among` limits them to those with given values in a column.

    Yields each page's count and last key. It waits for a lock only while it holds no other, so it cannot deadlock with
    a lane or an application.
    """
    limit, flag_in = ROWS_AT_ONCE, export.source if source.has_flag and len(source.key) == 1 else None
    asked: dict[str, Any] = {"table": export.source, "flag_in": flag_in, "among": among and arrays.array(among[1])}
    table = export.source_among(service.registry.tables)
    parts = {
        "payload": payload_of(table, "source"),
        "among": f'source."{among[0]}" = ANY(%(among)s::text[])' if among else "true",
    }
    while True:
        statement = _statement(export, source, parts, first=last is None, wait=limit == 1)
        try:
            found = service.database.row(statement, asked | {"limit": limit, "last": last and tuple(last)})
        except Busy:
            if limit == 1 and not wait_for_locks:
                raise
            limit = max(1, limit // 8)
            continue
        if found is None:
            return
        yield found
        limit, last = min(ROWS_AT_ONCE, limit * 2), found[1]


def _statement(export: Export, source: Source, parts: dict[str, str], *, first: bool, wait: bool) -> str:
    columns = source.key_columns
    key, aliases = ", ".join(columns), [f"key_{number}" for number in range(len(columns))]
    return _QUEUE_NEXT.format(
        record_id=f"{key}::text" if len(columns) == 1 else f"json_build_array({key})::text",
        user_id="source.user_id::text" if source.has_user else "NULL::text",
        wanted=_NEVER_QUEUED.format(key) if source.has_flag and not export.key and len(columns) == 1 else "true",
        relation=source.relation,
        key=key,
        aliased=", ".join(f"{column} AS {alias}" for column, alias in zip(columns, aliases, strict=True)),
        aliases=", ".join(aliases),
        texts=", ".join(f"{alias}::text" for alias in aliases),
        **parts,
        after="true" if first else f"({key}) > %(last)s",
        nowait="" if wait else "NOWAIT",
    )
