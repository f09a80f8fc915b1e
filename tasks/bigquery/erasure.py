"""Erasing a user: from the queue at once, and from BigQuery when nothing of theirs can still arrive there."""

import logging
from collections.abc import Callable

from models.exports import Export
from tasks.bigquery.claims import storable
from tasks.bigquery.pacing import LONGEST_WAIT, Kind, Trouble
from tasks.database import Statements, Transaction
from tasks.service import Service

log = logging.getLogger(__name__)

_EVER_ON = "SELECT %s OR EXISTS (SELECT FROM projection_engine.bq_tables)"
# A row that is being sent stays, without its payload, to show that the send has not ended. A claim can land between
# the two statements, which is why the payloads go first. The queue has no index by user, to keep queueing cheap.
_CLEAR_PAYLOADS = """
    UPDATE projection_engine.bq_sync_queue SET payload = NULL, record_id = '', last_error = NULL, flag_in = NULL
    WHERE user_id = %s RETURNING id
"""
_DROP = "DELETE FROM projection_engine.bq_sync_queue WHERE id = ANY(%s::bigint[]) AND claim IS NULL"
# A row's error can quote the row, and nothing says whose it was. A table's own problem quotes none.
_FORGET_ERRORS = """
    UPDATE projection_engine.bq_tables SET last_error = NULL, last_error_at = NULL
    WHERE last_error IS NOT NULL AND last_error IS DISTINCT FROM problem
"""
_RECORD = """
    INSERT INTO projection_engine.bq_erasures (user_id, due_at)
    VALUES (%s, clock_timestamp() + %s * interval '1 second')
    ON CONFLICT (user_id) DO UPDATE SET due_at = excluded.due_at, problem = NULL
"""
_DUE = "SELECT user_id FROM projection_engine.bq_erasures WHERE due_at <= now() ORDER BY due_at LIMIT 1"
_PUT_OFF = """
    UPDATE projection_engine.bq_erasures SET due_at = now() + %s * interval '1 second', problem = %s
    WHERE user_id = %s OR (%s AND due_at <= now())
"""
_DONE = "DELETE FROM projection_engine.bq_erasures WHERE user_id = %s AND due_at <= now()"


def erase_user(service: Service, tx: Statements, user_id: str) -> None:
    """Call it once the user's events and rows are gone. It is safe to repeat."""
    if tx.value(_EVER_ON, [bool(service.settings.bq_sync_enabled)]):
        _clear(tx, user_id)
        _record(service, tx, user_id)


def _clear(tx: Statements, user_id: str) -> bool:
    if ids := tx.values(_CLEAR_PAYLOADS, [user_id]):
        tx.run(_DROP, [ids])
    return bool(ids)


def _record(service: Service, tx: Statements, user_id: str) -> None:
    """A request that timed out here may yet be carried out there, so the delete lets that much time pass again."""
    tx.run(_FORGET_ERRORS)
    tx.run(_RECORD, [user_id, 2 * service.settings.bq_sync_timeout_seconds])


def delete_next(service: Service, guard: Transaction, check_claim: Callable[[], object]) -> bool:
    """Go on with one erasure that is due. Returns whether there was one."""
    database = service.database
    if (user_id := database.value(_DUE)) is None or not guard.claim("bigquery erasures"):
        return False
    with database.transaction(by_key=False) as tx:
        if _clear(tx, user_id):
            _record(service, tx, user_id)
            return True
    trouble, holds_up_all = _delete(service, user_id, check_claim)
    if trouble:
        log.info("an erased user's rows cannot be deleted from BigQuery yet: %r", str(trouble))
        wait = LONGEST_WAIT * service.settings.bq_sync_retry_seconds
        database.run(_PUT_OFF, [wait, storable(str(trouble)), user_id, holds_up_all])
    else:
        database.run(_DONE, [user_id])
    return True


def _delete(service: Service, user_id: str, check_claim: Callable[[], object]) -> tuple[Trouble | None, bool]:
    """What is in the way, and whether it would be for any user. A table that refuses does not stop the others."""
    from tasks.bigquery.client import BigQuery

    bigquery, exports = BigQuery(service.settings), list(filter(_has_users, service.registry.exports.values()))
    blocked: list[Trouble] = []
    buffered = None
    for export in exports:
        check_claim()
        try:
            if bigquery.exists(export.table):
                bigquery.delete_user(export, user_id)
        except Trouble as trouble:
            if trouble.kind is Kind.BLOCKED:
                blocked.append(trouble)
            elif "streaming buffer" in str(trouble):
                buffered = trouble
            else:
                return trouble, True
    return next(iter(blocked), buffered), len(blocked) == len(exports)


def _has_users(export: Export) -> bool:
    return any(field.name == "user_id" and field.mode != "REPEATED" for field in export.fields)
