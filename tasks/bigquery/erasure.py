"""Erasing a user: clearing the queue at once, and recording what `deleting` has to remove from BigQuery."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from datetime import datetime
from uuid import uuid4

from models.events.keys import digest_of, user_of
from tasks.bigquery.settings import settings_of
from tasks.db import arrays
from tasks.db.database import Statements
from tasks.journal import browsing, entries, lookup, merges
from tasks.runtime.extension import Holder
from tasks.runtime.service import Service

EVENTS_AT_ONCE = 20_000
BUFFERED = "streaming buffer"

NOTED = "FROM projection_engine.bq_erased_events WHERE user_id = ANY(%(users)s::text[])"
_EVER_ON = "SELECT %s OR EXISTS (SELECT FROM projection_engine.bq_tables)"
# A row that is being sent stays, without its payload, to show that the send has not ended. A claim can land between
# the two statements, which is why the payloads go first. The queue has no index by user, to keep queueing cheap.
_CLEAR_PAYLOADS = f"""
    UPDATE projection_engine.bq_sync_queue SET payload = NULL, record_id = '', last_error = NULL, flag_in = NULL
    WHERE user_id = ANY(%(users)s::text[]) OR position IN (SELECT position {NOTED})
       OR (position IS NULL AND table_name = 'journal' AND sync_status = 'completed'
           AND record_id IN (SELECT event_id {NOTED}))
    RETURNING id, user_id, position, coalesce(synced_at, attempted_at)
"""
_DROP = "DELETE FROM projection_engine.bq_sync_queue WHERE id = ANY(%s::bigint[]) AND claim IS NULL"
# A table's last error can quote a row of any user, so it is cleared.
_FORGET_ERRORS = "UPDATE projection_engine.bq_tables SET last_error = NULL, last_error_at = NULL WHERE last_error > ''"
# Rows that the queue no longer has were streamed before its retention began.
_RECORD = """
    INSERT INTO projection_engine.bq_erasures AS known (user_id, due_at, streamed_at)
    SELECT user_id, clock_timestamp() + %s * interval '1 second', coalesce(streamed_at, now() - %s * interval '1 hour')
    FROM unnest(%s::text[], %s::timestamptz[]) erased (user_id, streamed_at)
    ON CONFLICT (user_id) DO UPDATE
    SET due_at = excluded.due_at, problem = NULL, streamed_at = greatest(known.streamed_at, excluded.streamed_at)
"""
_WAITING = """
    SELECT problem, array_agg(user_id) FROM projection_engine.bq_erasures WHERE user_id = ANY(%s::text[]) GROUP BY 1
"""
_NOTE_EVENTS = """
    INSERT INTO projection_engine.bq_erased_events (user_id, position, event_id)
    SELECT %s, * FROM unnest(%s::bigint[], %s::text[]) ON CONFLICT DO NOTHING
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
        record(service, tx, {user_id: None})


def _name_of(ordering_key: str) -> str:
    """A key that is no user has a stand-in for the id."""
    return user_of(ordering_key) or digest_of(ordering_key).hex()


def was_ever_on(service: Service, tx: Statements) -> bool:
    return bool(tx.value(_EVER_ON, [bool(settings_of(service).bq_sync_enabled)]))


def erase_user(service: Service, tx: Statements, ordering_key: str) -> None:
    """Call it once the user's events and rows are gone. It is safe to repeat."""
    if (user_id := user_of(ordering_key)) is not None and was_ever_on(service, tx):
        record(service, tx, {user_id: None} | clear(tx, {user_id}))


def clear(tx: Statements, users: Collection[str]) -> dict[str, datetime | None]:
    """Remove their rows from the queue. Returns those who had any, with the time when one was last sent."""
    if not (cleared := tx.rows(_CLEAR_PAYLOADS, asked := {"users": arrays.array(users)})):
        return {}
    tx.run(_DROP, [arrays.array(row[0] for row in cleared)])
    noted, times = dict(tx.rows(f"SELECT position, user_id {NOTED}", asked)), defaultdict(list)
    for _, user_id, position, sent_at in cleared:
        for owner in (user_id, noted.get(position)):
            times[owner].append(sent_at)
    return {user_id: max(filter(None, times[user_id]), default=None) for user_id in users if user_id in times}


def record(service: Service, tx: Statements, streamed_at: Mapping[str, datetime | None]) -> None:
    """BigQuery may still carry out an insert that timed out, so the delete waits for twice the timeout."""
    settings, users = settings_of(service), arrays.columns(streamed_at.items())
    tx.run(_FORGET_ERRORS)
    tx.run(_RECORD, [2 * settings.bq_sync_timeout_seconds, settings.bq_sync_retention_hours, *users])


def holding(service: Service, ordering_keys: Collection[str]) -> Iterator[Holder]:
    keys = {_name_of(key): key for key in ordering_keys}
    for problem, users in service.database.rows(_WAITING, [arrays.array(keys)]):
        usual, error = problem is None or BUFFERED in problem, None
        if not settings_of(service).bq_sync_enabled:
            usual, why = False, "the sync is off; set BQ_SYNC_ENABLED until the delete is done"
        elif problem is None:
            why = "the delete waits for inserts that may be in flight, and then for a flush"
        elif usual:
            why = "it refuses to delete rows that were streamed in the last half hour or so"
        else:
            why, error = "the delete failed", problem
        cause = f"BigQuery still has the rows, because {why}"
        yield Holder([keys[one] for one in users], cause, by_itself=usual, error=error)
