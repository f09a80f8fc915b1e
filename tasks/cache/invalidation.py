"""Deleting another service's cache keys for users whose rows have changed.

The users are recorded in the transaction that changed their rows, and a record goes only once its keys have gone.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic, sleep
from typing import Any

from redis import RedisError

from models.events.keys import user_key, user_of
from models.projection.changes import Change
from tasks.db import arrays
from tasks.db.database import Transaction
from tasks.db.errors import Outage
from tasks.db.prepared import Frequent
from tasks.runtime.extension import Extension, Holder, Report, Sample
from tasks.runtime.service import Service
from tasks.runtime.waiting import Waiting
from tasks.runtime.wakeups import Work

QUEUE = "cache"
_KEYS_PER_CALL = 2000
_SHARE = 0.25  # The share of the cache's time that a scan may take.
_RECORDS_AT_A_TIME = 200
_METRICS = {
    "cache_pending_invalidations": ((), "Transactions whose users' cache keys are not all deleted yet."),
    "cache_latency_seconds": ((), "How long the oldest of those transactions has waited."),
}

_MARK_STALE = Frequent("INSERT INTO projection_engine.stale_users (user_ids) VALUES (%s::text[])")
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
_EXACT_LEFT = "SELECT count(*) FROM projection_engine.stale_users WHERE NOT exact_done"
_STALE_AMONG = """
    SELECT unnest(%(users)s::text[])
    INTERSECT SELECT unnest(user_ids) FROM projection_engine.stale_users WHERE user_ids && %(users)s::text[]
"""
_SINCE = "SELECT created_at FROM projection_engine.stale_users ORDER BY id"


class Cache(Extension):
    """A user's keys are `exact_prefix` and their id; and `pattern_prefix`, their id, a colon and anything."""

    def __init__(self, exact_prefix: str, pattern_prefix: str, *, enabled: bool, sweep_seconds: float) -> None:
        super().__init__(QUEUE, enabled, "projections.*_cache", {"sweep_cache": sweep_seconds}, metrics=_METRICS)
        self.exact_prefix, self.pattern_prefix, self._enabled = exact_prefix, pattern_prefix.encode(), enabled

    def on_change(self, service: Service, tx: Transaction, changes: Sequence[Change]) -> None:
        self._mark_stale(service, tx, {change.key[0] for change in changes if change.table.key[0] == "user_id"})

    def on_erasure(self, service: Service, tx: Transaction, ordering_key: str) -> None:
        if (user_id := user_of(ordering_key)) is not None:
            self._mark_stale(service, tx, [user_id])

    def after_erasure(self, service: Service) -> None:
        if self._enabled:
            for _ in range(0, service.database.value(_EXACT_LEFT), _RECORDS_AT_A_TIME):
                invalidate(service)
            scan(service)

    def holding(self, service: Service, ordering_keys: Collection[str]) -> Iterator[Holder]:
        users = arrays.array(filter(None, map(user_of, ordering_keys)))
        if self._enabled and (stale := service.database.values(_STALE_AMONG, {"users": users})):
            yield Holder(list(map(user_key, stale)), "the cache's keys are not deleted yet", QUEUE, by_itself=True)

    def report(self, service: Service) -> Report:
        if not self._enabled:
            return Report()
        waiting = Waiting.read(service.database, _SINCE)
        figures = zip(_METRICS, (waiting.count, waiting.seconds), strict=True)
        samples: list[Sample] = [(name, (), figure) for name, figure in figures]
        return Report(waiting.findings(service.timing, "cache invalidation", QUEUE), samples=samples)

    def _mark_stale(self, service: Service, tx: Transaction, user_ids: Collection[str]) -> None:
        if user_ids and self._enabled:
            tx.run(_MARK_STALE, [arrays.array(user_ids)])
            service.wake_after(tx, _invalidate_soon(service))


def _invalidate_soon(service: Service) -> Work:
    return Work("projections.invalidate_cache", QUEUE, merge="invalidate", delay=service.timing.cache_delay)


def _scan_soon(service: Service) -> Work:
    return Work("projections.scan_cache", QUEUE, merge="scan", delay=service.timing.cache_scan_delay)


@contextmanager
def _reaching_the_cache(service: Service) -> Iterator[None]:
    try:
        yield
    except RedisError as error:
        raise Outage(f"the cache is not available: {_up_to_a_key(service.extension(Cache), error)}") from None


def _up_to_a_key(cache: Cache, error: RedisError) -> str:
    """Redis's errors can quote keys, which name users."""
    return str(error).partition(cache.exact_prefix)[0].partition(cache.pattern_prefix.decode())[0].rstrip(" '`")


def invalidate(service: Service) -> None:
    prefix = service.extension(Cache).exact_prefix
    with _reaching_the_cache(service), service.database.transaction() as tx:
        records, user_ids = tx.row(_TAKE_EXACT)
        for start in range(0, len(user_ids), _KEYS_PER_CALL):
            service.cache.unlink(*(prefix + user_id for user_id in user_ids[start : start + _KEYS_PER_CALL]))
        if records:
            service.wake_after(
                tx, _scan_soon(service), *([_invalidate_soon(service)] if records == _RECORDS_AT_A_TIME else [])
            )


def scan(service: Service) -> None:
    """One pass over the cache for all the users who were waiting when it began."""
    idle = service.timing.cache_delay + service.settings.frozen_after_seconds
    with _reaching_the_cache(service), service.exclusively("scan the cache", idle=idle) as alone:
        if not alone:
            return
        ids, user_ids = alone.database.row(_READ_FOR_SCAN)
        if ids:
            _pass(alone, {user_id.encode() for user_id in user_ids})
            alone.database.run(_CLEAR, [ids])
    if service.database.value(_WAITING):
        service.wake([_scan_soon(service)])


def _pass(service: Service, users: Collection[bytes]) -> None:
    cursor, attended, prefix = 0, monotonic(), service.extension(Cache).pattern_prefix
    while True:
        started = monotonic()
        cursor, keys, took = _step(service, cursor, prefix)
        if stale := [key for key in keys if _belongs(key[len(prefix) :], users)]:
            service.cache.unlink(*stale)
        if not cursor:
            return
        sleep(max(0, started + min(took / _SHARE, 0.1) - monotonic()))
        if monotonic() - attended > service.timing.cache_delay:
            invalidate(service)  # This may be the queue's only worker. It also keeps the lock.
            attended = monotonic()


def _step(service: Service, cursor: int, prefix: bytes) -> tuple[int, list[bytes], float]:
    """The next cursor, the keys, and the seconds taken by the cache's clock, which leaves out this worker's delays."""
    pipeline: Any = service.cache.pipeline(transaction=False)
    pipeline.time().scan(cursor, match=prefix + b"*", count=_KEYS_PER_CALL).time()
    before, (cursor, keys), after = pipeline.execute()
    return cursor, keys, after[0] - before[0] + (after[1] - before[1]) / 1e6


def _belongs(key: bytes, users: Collection[bytes]) -> bool:
    """Ids are compared as text, never as patterns. One may hold a colon itself, so each colon is tried."""
    end = 0
    while (end := key.find(b":", end + 1)) > 0:
        if key[:end] in users:
            return True
    return False
