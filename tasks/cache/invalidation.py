"""Deleting another service's cache keys for users whose rows have changed.

The users are recorded in the transaction that changed their rows, and a record goes only once its keys have gone.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from time import monotonic, sleep
from typing import Any

from redis import RedisError

from tasks.database import Transaction
from tasks.errors import Outage
from tasks.service import Service
from tasks.work import INVALIDATE, SCAN

EXACT_PREFIX = "user_progress:"  # Then the user's id.
PATTERN_PREFIX = b"due_items:"  # Then the user's id, a colon, and anything.
_KEYS_PER_CALL = 2000
_SHARE = 0.25  # Of the cache's time, which a pass may take.
_RECORDS_AT_A_TIME = 200

_TAKE_EXACT = f"""
    WITH taken AS (
        UPDATE projection_engine.stale_users SET exact_done = true WHERE id = ANY(ARRAY(
            SELECT id FROM projection_engine.stale_users WHERE NOT exact_done
            ORDER BY id LIMIT {_RECORDS_AT_A_TIME} FOR UPDATE SKIP LOCKED
        )) RETURNING user_ids
    )
    SELECT (SELECT count(*) FROM taken), ARRAY(SELECT DISTINCT unnest(user_ids) FROM taken)
"""
_READ_FOR_SCAN = """
    WITH waiting AS (SELECT id, user_ids FROM projection_engine.stale_users WHERE exact_done)
    SELECT ARRAY(SELECT id FROM waiting), ARRAY(SELECT DISTINCT unnest(user_ids) FROM waiting)
"""
_CLEAR = "DELETE FROM projection_engine.stale_users WHERE id = ANY(%s::bigint[])"
_WAITING = "SELECT EXISTS (SELECT FROM projection_engine.stale_users WHERE exact_done)"


@contextmanager
def _reaching_the_cache() -> Iterator[None]:
    try:
        yield
    except RedisError as error:
        raise Outage(f"the cache is not available: {error}") from None


def invalidate(service: Service) -> None:
    with service.database.transaction() as tx, _reaching_the_cache():
        records, user_ids = tx.row(_TAKE_EXACT)
        for start in range(0, len(user_ids), _KEYS_PER_CALL):
            service.cache.unlink(*(EXACT_PREFIX + user_id for user_id in user_ids[start : start + _KEYS_PER_CALL]))
        if records:
            service.wake_after(tx, SCAN, *([INVALIDATE] if records == _RECORDS_AT_A_TIME else []))


def scan(service: Service) -> None:
    """One pass over the cache for all the users who were waiting when it began."""
    with service.database.transaction() as tx, _reaching_the_cache():
        if not tx.claim("scan the cache"):
            return
        ids, user_ids = tx.row(_READ_FOR_SCAN)
        if ids:
            _pass(service, tx, {user_id.encode() for user_id in user_ids})
            tx.run(_CLEAR, [ids])
    if service.database.value(_WAITING):
        service.wake([SCAN])


def _pass(service: Service, claim: Transaction, users: Collection[bytes]) -> None:
    cursor, attended = 0, monotonic()
    while True:
        started = monotonic()
        cursor, keys, took = _step(service, cursor)
        if stale := [key for key in keys if _belongs(key, users)]:
            service.cache.unlink(*stale)
        if not cursor:
            return
        sleep(max(0, started + min(took / _SHARE, 0.1) - monotonic()))
        if monotonic() - attended > INVALIDATE.delay:  # This may be the queue's only worker.
            claim.run("SELECT")
            invalidate(service)
            attended = monotonic()


def _step(service: Service, cursor: int) -> tuple[int, list[bytes], float]:
    """The next cursor, the keys, and the seconds taken by the cache's clock, which leaves out this worker's delays."""
    pipeline: Any = service.cache.pipeline(transaction=False)
    pipeline.time().scan(cursor, match=PATTERN_PREFIX + b"*", count=_KEYS_PER_CALL).time()
    before, (cursor, keys), after = pipeline.execute()
    return cursor, keys, after[0] - before[0] + (after[1] - before[1]) / 1e6


def _belongs(key: bytes, users: Collection[bytes]) -> bool:
    """Ids are compared as text, never as patterns. One may hold a colon itself, so each colon is tried."""
    start = end = len(PATTERN_PREFIX)
    while (end := key.find(b":", end + 1)) > 0:
        if key[start:end] in users:
            return True
    return False
