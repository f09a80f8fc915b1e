"""Deleting another service's cache keys for users whose rows have changed.

The transaction that changes the rows records the users in `stale_users`. A record is removed only after its keys are
deleted.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from time import monotonic, sleep
from typing import Any

from redis import RedisError

from models.events.keys import user_key, user_of
from models.projection.changes import Change
from tasks.db import arrays
from tasks.db.database import Transaction
from tasks.db.errors import Outage
from tasks.db.prepared import Frequent
from tasks.outbox.policy import Pace, Policy
from tasks.outbox.sink import Destination, Round, Sink
from tasks.outbox.waking import Delivering, flush, wake_up
from tasks.runtime.extension import Holder, Report, Sample
from tasks.runtime.service import Service
from tasks.runtime.waiting import Waiting

QUEUE = "cache"
_KEYS_PER_CALL = 2000
_SCAN_SHARE = 0.25  # The share of the cache's time that a scan may take.
_RECORDS_AT_A_TIME = 200
_METRICS = {
    "cache_pending_invalidations": ((), "Transactions whose users' cache keys are not all deleted yet."),
    "cache_latency_seconds": ((), "How long the oldest pending cache invalidation has waited."),
}

_MARK_STALE = Frequent("INSERT INTO projection_engine.stale_users (user_ids) VALUES (%s::text[])")
_TAKE = """
    WITH taken AS (SELECT id, user_ids FROM projection_engine.stale_users WHERE exact_done = %s ORDER BY id LIMIT %s)
    SELECT ARRAY(SELECT id FROM taken), ARRAY(SELECT DISTINCT unnest(user_ids) FROM taken)
"""
_DUE = """
    SELECT created_at + %s * interval '1 second' FROM projection_engine.stale_users
    WHERE exact_done = %s ORDER BY id LIMIT 1
"""
_EXACT_DONE = "UPDATE projection_engine.stale_users SET exact_done = true WHERE id = ANY(%s::bigint[])"
_CLEAR = "DELETE FROM projection_engine.stale_users WHERE id = ANY(%s::bigint[])"
_STALE_AMONG = """
    SELECT unnest(%(users)s::text[])
    INTERSECT SELECT unnest(user_ids) FROM projection_engine.stale_users WHERE user_ids && %(users)s::text[]
"""
_SINCE = "SELECT created_at FROM projection_engine.stale_users ORDER BY id"


class Cache(Delivering):
    """Deletes two kinds of key for a user: `{exact_prefix}{user_id}` and `{pattern_prefix}{user_id}:*`."""

    def __init__(self, exact_prefix: str, pattern_prefix: str, *, enabled: bool) -> None:
        super().__init__(QUEUE, enabled, metrics=_METRICS)
        self.exact_prefix, self.pattern_prefix, self._enabled = exact_prefix, pattern_prefix, enabled

    def destinations(self, service: Service) -> Sequence[Destination]:
        timing = service.timing
        delay, scan_delay = timing.cache_delay, timing.cache_delay + timing.cache_scan_delay
        policy = Policy(first_delay=delay, last_delay=service.settings.flush_interval_seconds)
        sinks = [
            Sink("cache invalidation", partial(self._take, scan=False), policy, _DUE, [0, False]),
            Sink("the scan of the cache", partial(self._take, scan=True), policy, _DUE, [scan_delay, True]),
        ]
        cache = Destination(QUEUE, QUEUE, sinks, timing.task_slice, recheck=max(delay, 0.05), hold=0, gather=delay)
        return [cache] if self._enabled else []

    def on_change(self, service: Service, tx: Transaction, changes: Sequence[Change]) -> None:
        prefix = user_key("")
        of_users = (change for change in changes if change.table.prefix == prefix)
        self._mark_stale(service, tx, {one.key[one.table.owner_at or 0] for one in of_users})

    def on_erasure(self, service: Service, tx: Transaction, ordering_keys: Sequence[str]) -> None:
        self._mark_stale(service, tx, list(filter(None, map(user_of, ordering_keys))))

    def after_erasure(self, service: Service) -> None:
        for cache in self.destinations(service):
            for sink in cache.sinks:  # In order, since the scan takes only records whose exact keys are gone.
                flush(service, cache, [sink])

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
            service.wake_after(tx, wake_up(QUEUE, QUEUE, service.timing.cache_delay, gathers=True))

    def _take(self, service: Service, _: Pace, *, scan: bool) -> Round:
        """One scan serves all the users who were waiting when it began."""
        ids, user_ids = service.database.row(_TAKE, [scan, limit := None if scan else _RECORDS_AT_A_TIME])

        def send(user_ids: Sequence[str]) -> None:
            try:
                (self._scan if scan else self._unlink)(service, user_ids)
            except RedisError as error:  # Its text can quote keys, which contain user ids.
                text = str(error).partition(self.exact_prefix)[0].partition(self.pattern_prefix)[0].rstrip(" '`")
                raise Outage(f"the cache is not available: {text}") from None
            service.database.run(_CLEAR if scan else _EXACT_DONE, [ids])

        return Round([[user_ids]], send, more=len(ids) == limit) if ids else Round()

    def _unlink(self, service: Service, user_ids: Sequence[str]) -> None:
        for some in arrays.chunks(user_ids, _KEYS_PER_CALL):
            service.cache.unlink(*(self.exact_prefix + one for one in some))

    def _scan(self, service: Service, user_ids: Sequence[str]) -> None:
        cursor, prefix, users = 0, self.pattern_prefix.encode(), {one.encode() for one in user_ids}
        while True:
            started = monotonic()
            cursor, keys, took = _scan_step(service, cursor, prefix)
            if stale := [key for key in keys if _belongs(key[len(prefix) :], users)]:
                service.cache.unlink(*stale)
            if not cursor:
                return
            sleep(max(0, started + min(took / _SCAN_SHARE, 0.1) - monotonic()))


def _scan_step(service: Service, cursor: int, prefix: bytes) -> tuple[int, list[bytes], float]:
    """One SCAN: the next cursor, the keys, and the duration by Redis's clock, which excludes this worker's delays."""
    pipeline: Any = service.cache.pipeline(transaction=False)
    pipeline.time().scan(cursor, match=prefix + b"*", count=_KEYS_PER_CALL).time()
    before, (cursor, keys), after = pipeline.execute()
    return cursor, keys, after[0] - before[0] + (after[1] - before[1]) / 1e6


def _belongs(key: bytes, users: Collection[bytes]) -> bool:
    """Whether the key starts with a user's id and a colon. An id may contain colons, so each colon is tried."""
    end = 0
    while (end := key.find(b":", end + 1)) > 0:
        if key[:end] in users:
            return True
    return False
