"""What an operator can do with the sync. The commands and the HTTP routes share these; each returns JSON values."""

from collections import defaultdict
from collections.abc import Callable, Collection
from math import inf
from time import monotonic
from typing import Any

from tasks.audit import actions
from tasks.bigquery import backfill as backfilling
from tasks.bigquery import deleting, flushing, redacting, redactions, switch
from tasks.bigquery.settings import BIGQUERY_QUEUE
from tasks.bigquery.status import oldest_unsent_seconds, status
from tasks.bigquery.synced_flags import changes_of
from tasks.db import arrays
from tasks.outbox import waking
from tasks.runtime.service import Service

__all__ = ["after_flush", "backfill", "clear_failed", "failed_rows", "flush", "retry", "status"]

_LARGEST_ID = 2**63 - 1
_OF_ANY_TABLE = "table_name = ANY(ARRAY(SELECT table_name FROM projection_engine.bq_tables))"
_RETRY = """
    UPDATE projection_engine.bq_sync_queue SET sync_status = 'pending', retry_count = 0, invalid = false
    WHERE sync_status = 'failed' AND {}
"""
# An earlier change that arrives after the last one was cleared must not set `synced_to_bq`.
_CLEAR = f"""
    WITH cleared AS (
        DELETE FROM projection_engine.bq_sync_queue
        WHERE {_OF_ANY_TABLE} AND sync_status = 'failed' AND (invalid OR %s)
        RETURNING id, record_id, flag_in
    ), superseded AS (
        UPDATE projection_engine.bq_sync_queue SET flag_in = NULL WHERE id = ANY(ARRAY(
            SELECT other.id FROM cleared, LATERAL ({changes_of("cleared.flag_in", "cleared.record_id")}) other
            WHERE other.id < cleared.id EXCEPT SELECT id FROM cleared
        ))
    )
    SELECT count(*) FROM cleared
"""
_FAILED = """
    SELECT failed.* FROM projection_engine.bq_tables tables, LATERAL (
        SELECT id, table_name AS "table", record_id AS "recordId", invalid, last_error AS error
        FROM projection_engine.bq_sync_queue
        WHERE table_name = tables.table_name AND sync_status BETWEEN 'failed' AND 'failed'
        ORDER BY sync_status, id LIMIT %(limit)s + %(offset)s
    ) failed ORDER BY id OFFSET %(offset)s LIMIT %(limit)s
"""


def flush(
    service: Service, seconds: float = inf, on_sent: Callable[[int], object] = lambda rows: None
) -> dict[str, Any]:
    """Sends queued rows from this process, for at most about `seconds`. Tables that are backing off are tried once."""
    began = monotonic()
    with actions.recording(service, "bq flush") as entry:
        switch.require_settings(service)
        service.database.run(f"{deleting.END_WAITS}; {redacting.END_WAITS}")
        rows = waking.flush(service, flushing.destination(service), wait=True, seconds=seconds, on_pass=on_sent)
        entry.count({"rows": rows})
        if not (result := after_flush(service, rows, began))["ok"]:
            entry.fail("some tables cannot be sent to; `projections bq status` says why")
        elif not result["drained"]:
            entry.leave_pending("earlier rows are still unsent")
    return result


def after_flush(service: Service, rows: int, began: float, *problems: str) -> dict[str, Any]:
    """A flush's result. `began` is its start by `monotonic`; rows queued after that do not count against `drained`."""
    found, stuck = status(service), defaultdict[str, list[str]](list)
    for name, table in found["tableStats"].items():
        if table["problem"]:
            stuck[table["problem"]].append(name)
    problems += tuple(f"{', '.join(names)}: {problem}" for problem, names in stuck.items())
    oldest = oldest_unsent_seconds(service)
    return {
        "ok": not problems,
        "flushedCount": rows,
        "left": found["queueStats"],
        "drained": oldest is None or oldest < monotonic() - began,
        "oldestSeconds": oldest,
        "retryAt": min(filter(None, (table["retryAt"] for table in found["tableStats"].values())), default=None),
    } | ({"problems": list(problems)} if problems else {})


def backfill(
    service: Service, tables: Collection[str] = (), on_queued: Callable[[dict[str, int]], object] = lambda table: None
) -> dict[str, int]:
    """Queues existing rows. If a table cannot be read, this raises after it has done the others."""
    with actions.recording(service, "bq backfill", tables=tables) as entry:
        for table, rows in backfilling.backfill(service, tables):
            entry.counts[table] = rows
            on_queued({table: rows})
    return entry.counts


@actions.recorded("bq retry")
def retry(service: Service, ids: Collection[int] | None = None) -> dict[str, Any]:
    """Make these failed rows pending again; with None, all of them."""
    with service.database.transaction() as tx:
        if ids is None:
            count = tx.run(_RETRY.format(_OF_ANY_TABLE)).rowcount
        else:
            possible = arrays.array(one for one in ids if 0 < one <= _LARGEST_ID)
            count = tx.run(_RETRY.format("id = ANY(%s::bigint[])"), [possible]).rowcount
    if count:
        service.wake([waking.wake_up(BIGQUERY_QUEUE, BIGQUERY_QUEUE)])
    return {"ok": True, "retriedCount": count}


@actions.recorded("bq clear-failed")
def clear_failed(service: Service, everything: bool = False) -> dict[str, Any]:
    """Delete the invalid rows. Rows that failed in an outage are retried, so only `everything` deletes those.

    `everything` also forgets the redactions that an operator had to carry out.
    """
    if everything:
        redactions.give_up(service.database)
    cleared = service.database.value(_CLEAR, [everything])
    return {"ok": True, "clearedCount": cleared, "keptCount": status(service)["queueStats"]["failed"]}


def failed_rows(service: Service, limit: int = 10, offset: int = 0) -> list[dict[str, Any]]:
    return service.database.records(_FAILED, {"limit": limit, "offset": offset})
