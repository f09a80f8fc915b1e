"""Claiming queued rows, and settling them. A claim lasts as long as its flush holds the lock of that name."""

from collections.abc import Collection, Mapping

from models.exports_built_in import EVENTS
from tasks import arrays
from tasks.bigquery.encoding import Queued
from tasks.database import Database, Statements, Transaction

CLAIM_BYTES = 16 * 2**20

# The status is bounded from both sides because, given equality, the planner may walk the whole queue by id.
_PENDING = "sync_status BETWEEN 'pending' AND 'pending' ORDER BY sync_status, id"
_GIVEN_UP = "sync_status = 'failed' AND NOT invalid ORDER BY attempted_at"
_CLAIM = f"""
    WITH due AS MATERIALIZED (
        SELECT id, coalesce({{size}}, 0) AS size FROM projection_engine.bq_sync_queue
        WHERE table_name = %(table)s AND {{which}} LIMIT %(limit)s FOR UPDATE SKIP LOCKED
    ), sized AS (SELECT id, sum(size) OVER (ORDER BY id) - size AS ahead FROM due)
    UPDATE projection_engine.bq_sync_queue SET sync_status = 'syncing', claim = %(claim)s, attempted_at = now()
    WHERE id = ANY(ARRAY(SELECT id FROM sized WHERE ahead < {CLAIM_BYTES})) RETURNING id, stamp, operation, {{payload}}
"""
_FROM_QUEUE = {"size": "octet_length(payload)", "payload": "payload"}
_FROM_JOURNAL = {
    "size": "(SELECT octet_length(data) FROM projection_engine.journal WHERE event_id = record_id)",
    "payload": """(
        SELECT json_build_object('event_id', event_id, 'event_type', event_type, 'user_id', user_id,
                                 'position', position, 'received_at', received_at, 'data', convert_from(data, 'UTF8'))
        FROM projection_engine.journal WHERE event_id = record_id
    )::text""",
}
_COMPLETE = """
    UPDATE projection_engine.bq_sync_queue
    SET sync_status = 'completed', synced_at = now(), payload = NULL, last_error = NULL, claim = NULL
    WHERE id = ANY(%s::bigint[]) AND claim = %s
"""
_RETURN = """
    UPDATE projection_engine.bq_sync_queue queued
    SET sync_status = CASE WHEN %(invalid)s OR retry_count + %(used)s >= max_retries THEN 'failed' ELSE 'pending' END,
        retry_count = least(retry_count + %(used)s, max_retries), invalid = %(invalid)s,
        last_error = coalesce(told.error, last_error), claim = NULL
    FROM unnest(%(ids)s::bigint[], %(errors)s::text[]) told (id, error) WHERE queued.id = told.id AND claim = %(claim)s
"""
_SYNCING = """
    SELECT claim, array_agg(id) FROM projection_engine.bq_sync_queue
    WHERE table_name = ANY(ARRAY(SELECT table_name FROM projection_engine.bq_tables)) AND sync_status = 'syncing'
    GROUP BY claim
"""


def hold(tx: Transaction, claim: int) -> bool:
    return tx.claim(f"bigquery claim {claim}")


def take(database: Database, table: str, claim: int, limit: int) -> list[Queued]:
    """Pending rows; or else one that an outage failed, alone, in case it was the cause."""
    content = _FROM_JOURNAL if table == EVENTS.source else _FROM_QUEUE
    for which, most in ((_PENDING, limit), (_GIVEN_UP, 1)):
        asked = {"table": table, "claim": claim, "limit": most}
        if rows := database.rows(_CLAIM.format(which=which, **content), asked):
            return sorted(map(Queued._make, rows))
    return []


def complete(tx: Statements, claim: int, ids: Collection[int]) -> int:
    return int(tx.run(_COMPLETE, [arrays.array(ids), claim]).rowcount) if ids else 0


def give_back(
    tx: Statements, claim: int, errors: Mapping[int, str | None], *, use_retry: bool = False, invalid: bool = False
) -> None:
    if errors:
        told = {
            "ids": arrays.array(errors),
            "errors": arrays.array(text and storable(text) for text in errors.values()),
        }
        tx.run(_RETURN, told | {"claim": claim, "used": int(use_retry), "invalid": invalid})


def storable(error: str) -> str:
    """An error can quote the value that it is about."""
    return error[:1000].replace("\0", "\\x00").encode(errors="backslashreplace").decode()


def recover(database: Database) -> None:
    """Bring back the rows of flushes that died."""
    for claim, ids in database.rows(_SYNCING):
        with database.transaction() as tx:
            if hold(tx, claim):
                give_back(tx, claim, dict.fromkeys(ids, "the worker that was sending it died"), use_retry=True)
