"""Claiming queued rows, and settling them. A claim lasts as long as its flush holds the lock of that name."""

from collections.abc import Collection, Mapping

from models.errors import storable
from tasks.bigquery import event_copies
from tasks.bigquery.encoding import Queued
from tasks.bigquery.journal_export import EVENTS
from tasks.db import arrays
from tasks.db.database import Database, Statements
from tasks.db.errors import Damaged
from tasks.runtime.service import Service

CLAIM_BYTES = 16 * 2**20

# The status is bounded from both sides because, given equality, the planner may walk the whole queue by id.
_PENDING = "sync_status BETWEEN 'pending' AND 'pending' ORDER BY sync_status, id"
_GIVEN_UP = "sync_status = 'failed' AND NOT invalid ORDER BY attempted_at"
# An event is read after its claim, so that is when it gets its stamp: a lane can queue it under its former user after a
# merge that is not yet committed has queued the delete.
_CLAIM = f"""
    WITH due AS MATERIALIZED (
        SELECT id, coalesce(octet_length(payload), 0) AS size FROM projection_engine.bq_sync_queue
        WHERE table_name = %(table)s AND {{which}} LIMIT %(limit)s FOR UPDATE SKIP LOCKED
    ), sized AS (SELECT id, sum(size) OVER (ORDER BY id) - size AS ahead FROM due)
    UPDATE projection_engine.bq_sync_queue
    SET sync_status = 'syncing', claim = %(claim)s, attempted_at = now(), stamp = CASE
        WHEN position IS NOT NULL AND attempted_at IS NULL THEN (SELECT projection_engine.bq_stamp()) ELSE stamp
    END
    WHERE id = ANY(ARRAY(SELECT id FROM sized WHERE ahead < {CLAIM_BYTES}))
    RETURNING id, stamp, operation, payload, record_id, user_id, position
"""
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


def lock_name(claim: int) -> str:
    return f"bigquery claim {claim}"


def take(service: Service, table: str, claim: int, limit: int) -> list[Queued]:
    """Claim pending rows. If there are none, claim one that failed in an outage, alone in case it was the cause."""
    for which, most in ((_PENDING, limit), (_GIVEN_UP, 1)):
        asked = {"table": table, "claim": claim, "limit": most}
        if rows := sorted(map(event_copies.Claimed._make, service.database.rows(_CLAIM.format(which=which), asked))):
            return _with_events(service, claim, rows) if table == EVENTS.source else [Queued(*row[:4]) for row in rows]
    return []


def _with_events(service: Service, claim: int, rows: list[event_copies.Claimed]) -> list[Queued]:
    """A row that needs a damaged segment fails as in an outage, so it is tried again whenever the queue is idle."""
    try:
        found = event_copies.read(service.database, service.registry.parser, rows)
    except Damaged as damaged:
        if half := len(rows) // 2:
            return _with_events(service, claim, rows[:half]) + _with_events(service, claim, rows[half:])
        give_back(service.database, claim, {rows[0].id: str(damaged)}, use_retry=True)
        return []
    give_back(service.database, claim, dict.fromkeys({row.id for row in rows} - {one.id for one in found}))
    return found


def complete(tx: Statements, claim: int, ids: Collection[int]) -> int:
    return int(tx.run(_COMPLETE, [arrays.array(ids), claim]).rowcount) if ids else 0


def give_back(
    tx: Statements, claim: int, errors: Mapping[int, str | None], *, use_retry: bool = False, invalid: bool = False
) -> None:
    if errors:
        told = {
            "ids": arrays.array(errors),
            "errors": arrays.array(text and storable(text[:1000]) for text in errors.values()),
        }
        tx.run(_RETURN, told | {"claim": claim, "used": int(use_retry), "invalid": invalid})


def recover(database: Database) -> None:
    """Make the rows that a crashed flush had claimed pending again."""
    for claim, ids in database.rows(_SYNCING):
        with database.transaction() as tx:
            if tx.advisory_lock(lock_name(claim)):
                give_back(tx, claim, dict.fromkeys(ids, "the worker that was sending it died"), use_retry=True)
