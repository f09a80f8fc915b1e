"""Setting `synced_to_bq` in an application's table, once a row's last change is in BigQuery."""

from models.projection.exports import Export
from tasks.bigquery import source_tables
from tasks.bigquery.source_tables import Source
from tasks.db import arrays
from tasks.db.database import Database, Transaction
from tasks.db.errors import Busy

ROWS_AT_ONCE = 2000


def changes_of(table: str, record_id: str) -> str:
    """A query for the ids of a row's changes that may yet set its flag.

    It goes status by status because, given a list of them, the planner may leave the rest of the index unused.
    """
    return f"""
        SELECT id FROM unnest(ARRAY['pending', 'syncing', 'completed', 'failed']) statuses (one), LATERAL (
            SELECT id FROM projection_engine.bq_sync_queue
            WHERE flag_in = {table} AND sync_status = statuses.one AND record_id = {record_id} OFFSET 0
        ) changes
    """


_SENT = """
    SELECT id, record_id FROM projection_engine.bq_sync_queue
    WHERE flag_in = %s AND sync_status = 'completed' ORDER BY record_id LIMIT %s FOR UPDATE SKIP LOCKED
"""
# `enqueue` does nothing under this setting, so that a trigger on the table does not queue the flag's own change.
_PREPARE = "SET LOCAL projection_engine.flagging = on; SET LOCAL lock_timeout = '200ms'"
_PRESENT = "SELECT {key}::text FROM {relation} source WHERE {key} = ANY(%s::{key_type}[])"
# This runs as a separate statement after the lock, so that it sees every change that was queued before the lock.
_SET_FLAG = f"""
    UPDATE {{relation}} source SET synced_to_bq = true WHERE synced_to_bq IS NOT true AND {{key}} = ANY(ARRAY(
        SELECT sent.record_id FROM unnest(%s::bigint[], %s::text[]) sent (id, record_id)
        WHERE sent.id >= ALL({changes_of("%s", "sent.record_id")})
    )::{{key_type}}[])
"""
_MARK_DONE = "UPDATE projection_engine.bq_sync_queue SET flag_in = NULL WHERE id = ANY(%s::bigint[])"


def set_flags(database: Database, export: Export) -> bool:
    """Returns whether it made progress. It skips a row that the application has locked, until the next flush."""
    try:
        with database.transaction() as tx:
            if not (sent := dict(tx.rows(_SENT, [export.source, ROWS_AT_ONCE]))):
                return False
            source = source_tables.describe(tx, export)
            done = _set(tx, export, source, sent) if source and source.has_flag and source.key else list(sent)
            tx.run(_MARK_DONE, [arrays.array(done)])
            return bool(done)
    except Busy:
        return False


def _set(tx: Transaction, export: Export, source: Source, sent: dict[int, str]) -> list[int]:
    names = {"relation": source.relation, "key": source.key_columns[0], "key_type": source.key_type}
    present, records = _PRESENT.format(**names), [arrays.array(sent.values())]
    tx.run(_PREPARE)
    locked = tx.values(f"{present} FOR NO KEY UPDATE SKIP LOCKED", records)
    busy = set(tx.values(present, records)).difference(locked)
    free = {row: record for row, record in sent.items() if record not in busy}
    tx.run(_SET_FLAG.format(**names), [arrays.array(free), arrays.array(free.values()), export.source])
    return list(free)
