"""Erasing a user. The tombstone comes first and keeps the key until the rest is done, so a crash only delays it."""

from collections import Counter
from typing import Any

from models.event import Event
from models.keys import digest_of, user_of
from models.parsing import decoder_of
from tasks import arrays, checkpoints, effects, entries, head
from tasks.bigquery.erasure import erase_user
from tasks.database import Transaction
from tasks.names import key_of_user
from tasks.service import Service

_EVENTS_AT_A_TIME = 10_000

_TOMBSTONE = """
    INSERT INTO projection_engine.tombstones (digest, ordering_key) VALUES (%s, %s)
    ON CONFLICT (digest) DO UPDATE SET ordering_key = excluded.ordering_key, finished_at = NULL
"""
_UNFINISHED = "SELECT ordering_key FROM projection_engine.tombstones WHERE ordering_key IS NOT NULL"
_EVENTS = f"""
    DELETE FROM projection_engine.journal WHERE position = ANY(ARRAY(
        SELECT position FROM projection_engine.journal WHERE ordering_key = %s LIMIT {_EVENTS_AT_A_TIME}
    ))
"""
# Also of projectors that this process does not load, or that no longer exist.
_TABLES = """
    SELECT name, ARRAY(
        SELECT to_regclass(quote_ident(key))::text FROM jsonb_each_text(owners)
        WHERE value = 'user_id' AND to_regclass(quote_ident(key)) IS NOT NULL
    ) FROM projection_engine.projectors ORDER BY name
"""
_BOOKKEEPING = """
    DELETE FROM projection_engine.parked WHERE projector = %(projector)s AND ordering_key = %(key)s;
    DELETE FROM projection_engine.discards WHERE projector = %(projector)s AND ordering_key = %(key)s;
    DELETE FROM projection_engine.time_marks WHERE projector = %(projector)s AND ordering_key = %(key)s
"""
_GAPS = "DELETE FROM projection_engine.gaps WHERE aggregate_id = ANY(%s::text[])"
_DEAD_LETTERS = "DELETE FROM projection_engine.dead_letters WHERE ordering_key = %s"
_REJECTED = "DELETE FROM projection_engine.rejected WHERE %s = ANY(user_ids)"
_FINISH = """
    DELETE FROM projection_engine.rebuilds WHERE ordering_key = %(key)s;
    DELETE FROM projection_engine.rebuild_chunks
    WHERE rebuild_id IN (SELECT id FROM projection_engine.rebuilds WHERE state <> 'running');
    UPDATE projection_engine.projectors SET verified_up_to = '' WHERE verified_up_to = %(key)s;
    UPDATE projection_engine.tombstones SET ordering_key = NULL, finished_at = clock_timestamp()
    WHERE digest = %(digest)s
"""


def erase(service: Service, user_id: str) -> dict[str, Any]:
    return finish(service, leave_tombstone(service, user_id))


def leave_tombstone(service: Service, user_id: str) -> str:
    """Under the append lock, so that every message of the user is either stored before it or dropped."""
    key = key_of_user(user_id)
    with service.database.transaction() as tx:
        locked = head.lock(service, tx)
        tx.run(_TOMBSTONE, [digest_of(key).hex(), key])
        locked.has_tombstones = True
        locked.save(tx)
    return key


def finish_all(service: Service) -> None:
    for key in service.database.values(_UNFINISHED):
        finish(service, key)


def finish(service: Service, key: str) -> dict[str, Any]:
    """The events go before the rows: a lane that has read some still holds its lock, and later ones find none."""
    removed = Counter(events=0, rows=0)
    user_id = user_of(key) or ""
    _forget_gaps(service, key)
    while events := service.database.run(_EVENTS, [key]).rowcount:
        removed["events"] += events
    for projector, tables in service.database.rows(_TABLES):
        with service.database.transaction() as tx:
            checkpoints.lock_all(service, tx, projector)
            removed["rows"] += sum(_delete_rows(tx, table, user_id) for table in tables)
            tx.run(_BOOKKEEPING, {"projector": projector, "key": key})
    with service.database.transaction() as tx:
        removed["dead_letters"] = tx.run(_DEAD_LETTERS, [key]).rowcount
        removed["rejected"] = tx.run(_REJECTED, [user_id]).rowcount
        effects.mark_stale(service, tx, [user_id])
        erase_user(service, tx, user_id)
        tx.run(_FINISH, {"key": key, "digest": digest_of(key).hex()})
    return dict(removed)


def _forget_gaps(service: Service, key: str) -> None:
    """An aggregate's id can name its user, and only the events tell which aggregates are the user's."""
    for page in entries.of_keys(service.database, None, {key: (0, entries.head(service.database))}):
        aggregates = {decoder_of(Event)(entry.text).aggregate_id for entry in page}
        with service.database.transaction() as tx:
            head.lock(service, tx)
            tx.run(_GAPS, [arrays.array(aggregates - {None})])


def _delete_rows(tx: Transaction, table: str, user_id: str) -> int:
    return int(tx.run(f"DELETE FROM {table} WHERE user_id = %s", [user_id]).rowcount)
