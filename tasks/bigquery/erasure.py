"""Erasing a user: clearing the queue at once, and recording what `deleting` has to remove from BigQuery."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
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
_KEYS_AT_ONCE = 200
BUFFERED = "streaming buffer"

NOTED = "FROM projection_engine.bq_erased_events WHERE user_id = ANY(%(users)s::text[])"
_EVER_ON = "SELECT %s OR EXISTS (SELECT FROM projection_engine.bq_tables)"
# A row in flight stays, without its payload, to show that its insert has not ended. A claim can come between this
# statement and `_DROP`, so the payloads are cleared first. The queue has no index by user, to keep queueing cheap.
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
    SELECT * FROM unnest(%s::text[], %s::bigint[], %s::text[]) ON CONFLICT DO NOTHING
"""


def note_events(service: Service, ordering_keys: Sequence[str]) -> None:
    """Records the keys' events before they are deleted, since a merge or a reread may have left copies under any user.

    It includes the events that merged other users into these. Those are sent again once they no longer name the erased
    user.
    """
    if was_ever_on(service, database := service.database):
        found = merges.stored_into(database, service.registry.parser, ordering_keys)
        _note(service, {position: merge.into_user_id for position, merge in found})
        for keys in arrays.chunks(ordering_keys, _KEYS_AT_ONCE):
            _note(service, dict.fromkeys(browsing.positions_of(database, keys, 0, entries.head(database))))


def _note(service: Service, users: Mapping[int, str | None]) -> None:
    """`users` maps each position to the user whose erasure covers it, or to None for the event's own key."""
    for positions in arrays.chunks(list(users), EVENTS_AT_ONCE):
        with service.database.transaction() as tx:
            found = lookup.identities(tx, positions, placeholders=True)
            _record_events(service, tx, [(users[at] or _name_of(key), at, event_id) for at, key, event_id, _ in found])


def erase_events(service: Service, tx: Statements, events: Mapping[int, str], user_id: str | None = None) -> None:
    """Schedules the deletion of all copies of these events (ids by position), under `user_id` or a random id."""
    user_id = user_id or str(uuid4())
    _record_events(service, tx, [(user_id, *event) for event in events.items()])


def _record_events(service: Service, tx: Statements, events: Sequence[tuple[str, int, str]]) -> None:
    if events:
        tx.run(_NOTE_EVENTS, arrays.columns(events))
        record(service, tx, {user_id: None for user_id, _, _ in events})


def _name_of(ordering_key: str) -> str:
    """The id under which an erasure is recorded: the user's id, or a digest for any other kind of key."""
    return user_of(ordering_key) or digest_of(ordering_key).hex()


def was_ever_on(service: Service, tx: Statements) -> bool:
    return bool(tx.value(_EVER_ON, [bool(settings_of(service).bq_sync_enabled)]))


def erase_users(service: Service, tx: Statements, ordering_keys: Sequence[str]) -> None:
    """Call it once the users' events and rows are gone. It is safe to repeat."""
    if (users := set(filter(None, map(user_of, ordering_keys)))) and was_ever_on(service, tx):
        record(service, tx, dict.fromkeys(users) | clear(tx, users))


def clear(tx: Statements, users: Collection[str]) -> dict[str, datetime | None]:
    """Removes the users' rows from the queue. Returns the users who had any, with the time of their last insert."""
    if not (cleared := tx.rows(_CLEAR_PAYLOADS, asked := {"users": arrays.array(users)})):
        return {}
    tx.run(_DROP, [arrays.array(row[0] for row in cleared)])
    noted, times = dict(tx.rows(f"SELECT position, user_id {NOTED}", asked)), defaultdict(list)
    for _, user_id, position, sent_at in cleared:
        for owner in (user_id, noted.get(position)):
            times[owner].append(sent_at)
    return {user_id: max(filter(None, times[user_id]), default=None) for user_id in users if user_id in times}


def record(service: Service, tx: Statements, streamed_at: Mapping[str, datetime | None]) -> None:
    """Schedules the deletes. They wait for twice the timeout, since BigQuery may still run an insert that timed out."""
    settings, users = settings_of(service), arrays.columns(streamed_at.items())
    tx.run(_FORGET_ERRORS)
    tx.run(_RECORD, [2 * settings.bq_sync_timeout_seconds, settings.bq_sync_retention_hours, *users])


def holding(service: Service, ordering_keys: Collection[str]) -> Iterator[Holder]:
    keys = {_name_of(key): key for key in ordering_keys}
    for problem, users in service.database.rows(_WAITING, [arrays.array(keys)]):
        by_itself, error = problem is None or BUFFERED in problem, None
        if not settings_of(service).bq_sync_enabled:
            by_itself, why = False, "the sync is off; set BQ_SYNC_ENABLED until the delete is done"
        elif problem is None:
            why = "the delete waits for inserts that may be in flight, and then for a flush"
        elif by_itself:
            why = "it refuses to delete rows that were streamed in the last half hour or so"
        else:
            why, error = "the delete failed", problem
        cause = f"BigQuery still has the rows, because {why}"
        yield Holder([keys[one] for one in users], cause, by_itself=by_itself, error=error)
