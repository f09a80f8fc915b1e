"""Claiming queued rows, and settling them. A claim lasts as long as its pass holds BigQuery's lock."""

from collections.abc import Collection, Mapping, Sequence

from models.errors import storable
from tasks.bigquery import event_copies
from tasks.bigquery.encoding import Queued
from tasks.bigquery.journal_export import EVENTS
from tasks.bigquery.settings import settings_of
from tasks.db import arrays, bisection
from tasks.db.database import Statements
from tasks.db.errors import Damaged
from tasks.runtime.service import Service

CLAIM_BYTES = 16 * 2**20

# The status is bounded from both sides because, given equality, the planner may walk the whole queue by id.
_PENDING = "sync_status BETWEEN 'pending' AND 'pending' ORDER BY sync_status, id"
_FAILED_IN_OUTAGE = """
    sync_status = 'failed' AND NOT invalid AND attempted_at <= now() - %(age)s * interval '1 second'
    ORDER BY attempted_at
"""
# An event gets its stamp when it is first claimed, because it is read after that. A stamp from the time of queueing
# could be wrong: a lane can queue the event under its former user after an uncommitted merge has queued the delete.
_CLAIM = f"""
    WITH due AS MATERIALIZED (
        SELECT id, coalesce(octet_length(payload), 0) AS size FROM projection_engine.bq_sync_queue
        WHERE table_name = %(table)s AND {{which}} LIMIT %(limit)s FOR UPDATE SKIP LOCKED
    ), sized AS (SELECT id, sum(size) OVER (ORDER BY id) - size AS ahead FROM due)
    UPDATE projection_engine.bq_sync_queue
    SET sync_status = 'syncing', claim = 0, attempted_at = now(), stamp = CASE
        WHEN position IS NOT NULL AND attempted_at IS NULL THEN (SELECT projection_engine.bq_stamp()) ELSE stamp
    END
    WHERE id = ANY(ARRAY(SELECT id FROM sized WHERE ahead < {CLAIM_BYTES}))
    RETURNING id, stamp, operation, payload, record_id, user_id, position
"""
_COMPLETE = """
    UPDATE projection_engine.bq_sync_queue
    SET sync_status = 'completed', synced_at = now(), payload = NULL, last_error = NULL, claim = NULL
    WHERE id = ANY(%s::bigint[])
"""
_RETURN = """
    UPDATE projection_engine.bq_sync_queue queued
    SET sync_status = CASE WHEN %(invalid)s OR retry_count + %(used)s >= max_retries THEN 'failed' ELSE 'pending' END,
        retry_count = least(retry_count + %(used)s, max_retries), invalid = %(invalid)s,
        last_error = coalesce(told.error, last_error), claim = NULL
    FROM unnest(%(ids)s::bigint[], %(errors)s::text[]) told (id, error)
    WHERE queued.id = told.id AND claim IS NOT NULL
"""
_SYNCING = """
    SELECT id FROM projection_engine.bq_sync_queue
    WHERE table_name = ANY(ARRAY(SELECT table_name FROM projection_engine.bq_tables)) AND sync_status = 'syncing'
"""


def take(service: Service, table: str, limit: int, *, is_probe: bool) -> list[Queued]:
    """Claims pending rows, or else one row that failed in an outage. That row goes alone, in case it was the cause.

    Such a row normally waits until nothing is pending. On a busy table that may never happen, so after a while it goes
    first.
    """
    choices = [
        (_FAILED_IN_OUTAGE, 1, settings_of(service).longest_wait),
        (_PENDING, limit, 0),
        (_FAILED_IN_OUTAGE, 1, 0),
    ]
    for which, most, age in choices[1:] if is_probe else choices:
        asked = {"table": table, "limit": most, "age": age}
        if rows := sorted(map(event_copies.Claimed._make, service.database.rows(_CLAIM.format(which=which), asked))):
            return _with_events(service, rows) if table == EVENTS.source else [Queued(*row[:4]) for row in rows]
    return []


def _with_events(service: Service, rows: list[event_copies.Claimed]) -> list[Queued]:
    """Reads the rows' events. An event in a damaged archive segment fails as in an outage, so it is retried later."""
    found = list[Queued]()

    def read(some: Sequence[event_copies.Claimed]) -> None:
        found.extend(event_copies.read(service.database, service.registry.parser, some))

    damaged = bisection.failing(rows, read, lambda error: isinstance(error, Damaged))
    give_back(service.database, {row.id: str(error) for row, error in damaged}, use_retry=True)
    give_back(service.database, dict.fromkeys({row.id for row in rows} - {one.id for one in found}))
    return found


def complete(tx: Statements, ids: Collection[int]) -> int:
    return int(tx.run(_COMPLETE, [arrays.array(ids)]).rowcount) if ids else 0


def give_back(
    tx: Statements, errors: Mapping[int, str | None], *, use_retry: bool = False, invalid: bool = False
) -> None:
    """Releases those of the rows that are still claimed, as pending or as failed, and stores their errors."""
    if errors:
        texts = arrays.array(text and storable(text[:1000]) for text in errors.values())
        tx.run(_RETURN, {"ids": arrays.array(errors), "errors": texts, "used": int(use_retry), "invalid": invalid})


def recover(tx: Statements) -> None:
    """Make the rows that an earlier holder of the lock had claimed pending again."""
    give_back(tx, dict.fromkeys(tx.values(_SYNCING), "the worker that was sending it died"), use_retry=True)
