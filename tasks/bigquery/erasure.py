"""Erasing a user: from the queue at once, and from BigQuery once no request with their rows can still arrive."""

import logging
from collections.abc import Collection, Iterator, Mapping
from uuid import uuid4

from models.errors import storable
from models.events.keys import digest_of, user_of
from models.projection.exports import Export
from tasks.bigquery.backoff import LONGEST_WAIT, Kind, Trouble
from tasks.bigquery.journal_export import EVENTS, queue
from tasks.bigquery.settings import settings_of
from tasks.db import arrays
from tasks.db.database import Statements
from tasks.journal import browsing, entries, lookup, merges
from tasks.runtime.extension import Holder
from tasks.runtime.service import Service

log = logging.getLogger(__name__)

EVENTS_AT_ONCE = 20_000  # With the longest ids, they still fit in a request.

_BUFFERED = "streaming buffer"
_EVER_ON = "SELECT %s OR EXISTS (SELECT FROM projection_engine.bq_tables)"
# A row that is being sent stays, without its payload, to show that the send has not ended. A claim can land between
# the two statements, which is why the payloads go first. The queue has no index by user, to keep queueing cheap.
_CLEAR_PAYLOADS = """
    UPDATE projection_engine.bq_sync_queue SET payload = NULL, record_id = '', last_error = NULL, flag_in = NULL
    WHERE user_id = %(user)s
       OR position IN (SELECT position FROM projection_engine.bq_erased_events WHERE user_id = %(user)s)
       OR (position IS NULL AND table_name = 'journal' AND sync_status = 'completed'
           AND record_id IN (SELECT event_id FROM projection_engine.bq_erased_events WHERE user_id = %(user)s))
    RETURNING id
"""
_DROP = "DELETE FROM projection_engine.bq_sync_queue WHERE id = ANY(%s::bigint[]) AND claim IS NULL"
# A table's last error can quote a row of any user, so it is cleared. Its `problem` quotes no row, and stays.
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
_WAITING = """
    SELECT problem, array_agg(user_id) FROM projection_engine.bq_erasures WHERE user_id = ANY(%s::text[]) GROUP BY 1
"""
_DONE = "DELETE FROM projection_engine.bq_erasures WHERE user_id = %s AND due_at <= now()"
_NOTE_EVENTS = """
    INSERT INTO projection_engine.bq_erased_events (user_id, position, event_id)
    SELECT %s, * FROM unnest(%s::bigint[], %s::text[]) ON CONFLICT DO NOTHING
"""
_EVENTS = "SELECT position, event_id FROM projection_engine.bq_erased_events WHERE user_id = %s ORDER BY 1 LIMIT %s"
_FORGET_EVENTS = "DELETE FROM projection_engine.bq_erased_events WHERE user_id = %s AND position = ANY(%s::bigint[])"
# A worker of a release finishes an erasure without deleting its events.
_RESUME = """
    INSERT INTO projection_engine.bq_erasures (user_id, due_at)
    SELECT user_id, now() FROM projection_engine.bq_erased_events
    WHERE NOT EXISTS (SELECT FROM projection_engine.bq_erasures) LIMIT 1 ON CONFLICT DO NOTHING
"""


def note_events(service: Service, ordering_key: str) -> None:
    """Call it before the key's events are deleted. A merge or a reread may have left copies under any user.

    Other users' merges into this one are included. They are sent again once they no longer name the user.
    """
    if was_ever_on(service, database := service.database):
        positions = browsing.positions_of(database, [ordering_key], 0, entries.head(database))
        positions += [position for position, _ in merges.stored_into(database, service.registry.parser, ordering_key)]
        for start in range(0, len(positions), EVENTS_AT_ONCE):
            with database.transaction() as tx:
                found = lookup.identities(tx, positions[start : start + EVENTS_AT_ONCE], placeholders=True)
                erase_events(service, tx, {one.position: one.event_id for one in found}, _name_of(ordering_key))


def erase_events(service: Service, tx: Statements, events: Mapping[int, str], user_id: str | None = None) -> None:
    """Have every copy of these events deleted, given their ids by position. With no user, a random id stands in."""
    if events:
        tx.run(_NOTE_EVENTS, [user_id := user_id or str(uuid4()), *arrays.columns(events.items())])
        _record(service, tx, user_id)


def _name_of(ordering_key: str) -> str:
    """A key that is no user has a stand-in for the id."""
    return user_of(ordering_key) or digest_of(ordering_key).hex()


def was_ever_on(service: Service, tx: Statements) -> bool:
    return bool(tx.value(_EVER_ON, [bool(settings_of(service).bq_sync_enabled)]))


def erase_user(service: Service, tx: Statements, user_id: str) -> None:
    """Call it once the user's events and rows are gone. It is safe to repeat."""
    if was_ever_on(service, tx):
        _clear(tx, user_id)
        _record(service, tx, user_id)


def _clear(tx: Statements, user_id: str) -> bool:
    if ids := tx.values(_CLEAR_PAYLOADS, {"user": user_id}):
        tx.run(_DROP, [ids])
    return bool(ids)


def _record(service: Service, tx: Statements, user_id: str) -> None:
    """BigQuery may still carry out an insert that timed out, so the delete waits for twice the timeout."""
    tx.run(_FORGET_ERRORS)
    tx.run(_RECORD, [user_id, 2 * settings_of(service).bq_sync_timeout_seconds])


def holding(service: Service, ordering_keys: Collection[str]) -> Iterator[Holder]:
    keys = {_name_of(key): key for key in ordering_keys}
    for problem, users in service.database.rows(_WAITING, [arrays.array(keys)]):
        usual, error = problem is None or _BUFFERED in problem, None
        if not settings_of(service).bq_sync_enabled:
            usual, why = False, "the sync is off; set BQ_SYNC_ENABLED until the delete is done"
        elif problem is None:
            why = "the delete waits for inserts that may be in flight, and then for a flush"
        elif usual:
            why = "it refuses to delete rows that were streamed in the last half hour or so"
        else:
            why, error = "the delete failed", problem
        yield Holder([keys[one] for one in users], f"BigQuery still has the rows: {why}", by_itself=usual, error=error)


def delete_next(service: Service) -> bool:
    """Go on with one erasure that is due, in one process at a time. Returns whether there was one."""
    service.database.run(_RESUME)
    if service.database.value(_DUE) is None:
        return False
    with service.exclusively("bigquery erasures") as alone:
        if not alone or (user_id := alone.database.value(_DUE)) is None:
            return False
        _go_on(alone, user_id)
    return True


def _go_on(service: Service, user_id: str) -> None:
    database = service.database
    with database.transaction(by_key=False) as tx:
        if _clear(tx, user_id):
            _record(service, tx, user_id)
            return
    trouble, holds_up_all = _delete(service, user_id)
    if trouble:
        log.info("an erased user's rows cannot be deleted from BigQuery yet: %r", str(trouble))
        wait = LONGEST_WAIT * settings_of(service).bq_sync_retry_seconds
        database.run(_PUT_OFF, [wait, storable(str(trouble)), user_id, holds_up_all])
    else:
        database.run(_DONE, [user_id])


def _delete(service: Service, user_id: str) -> tuple[Trouble | None, bool]:
    """Returns the failure, if any, and whether it affects all users. One table's failure does not stop the others."""
    from tasks.bigquery.client import BigQuery

    bigquery, exports = BigQuery(settings_of(service)), list(filter(_has_users, service.registry.exports.values()))
    blocked: list[Trouble] = []
    buffered = None
    for export in exports:
        service.database.keep_alive()
        try:
            if exists := bigquery.exists(export.table):
                bigquery.delete_user(export, user_id)
            while export is EVENTS and (events := service.database.rows(_EVENTS, [user_id, EVENTS_AT_ONCE])):
                if exists:
                    bigquery.delete_events(export.table, events)
                _forget_events(service, user_id, [position for position, _ in events])
        except Trouble as trouble:
            if trouble.kind is Kind.BLOCKED:
                blocked.append(trouble)
            elif _BUFFERED in str(trouble):
                buffered = trouble
            else:
                return trouble, True
    return next(iter(blocked), buffered), len(blocked) == len(exports)


def _forget_events(service: Service, user_id: str, positions: list[int]) -> None:
    with service.database.transaction() as tx:
        tx.run(_FORGET_EVENTS, [user_id, arrays.array(positions)])
        stored = lookup.identities(tx, positions, placeholders=True)
        queue(tx, (one for one in stored if one.event_id and user_of(one.ordering_key) != user_id))


def _has_users(export: Export) -> bool:
    return any(field.name == "user_id" and field.mode != "REPEATED" for field in export.fields)
