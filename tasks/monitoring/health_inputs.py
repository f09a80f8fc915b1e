"""The inputs to health and the metrics. Each check has its own thread, so a server that hangs delays no other check."""

from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from threading import Lock, Thread
from time import monotonic
from typing import Any, Generic, TypeVar

from redis import RedisError

from tasks.db.errors import Outage, Problem
from tasks.deploy import registration
from tasks.journal import append_lock
from tasks.monitoring import locks, queues, upkeep
from tasks.operations import expiring
from tasks.projection import lane_state
from tasks.queries.status import Status, status
from tasks.runtime.extension import Report, extensions_of
from tasks.runtime.service import Service

T = TypeVar("T")


class ReadOnly(Outage):
    """Reads succeed on a read-only database, so only this check shows that no event can be appended."""


@dataclass(frozen=True)
class Stored:
    """The service's state, as read from PostgreSQL."""

    status: Status
    counters: dict[str | None, Counter[str]]  # By projector. The journal's counters are under None.
    reports: list[Report]


@dataclass(frozen=True)
class Reading:
    """The outcome of every check. A check that failed or timed out gives a `Problem`."""

    database: Problem | None
    stored: Stored | Problem
    fleet: Report | Problem
    cache: Problem | None
    locks: Report | Problem

    @property
    def redis_connected(self) -> bool:
        return isinstance(self.fleet, Report) and self.cache is None


class SharedCheck(Generic[T]):
    """A check that runs in a thread. Concurrent callers share one run, so a server that hangs costs one thread."""

    def __init__(self, ask: Callable[[], T]) -> None:
        self._ask = ask
        self._lock = Lock()
        self._answer: Future[T] | None = None
        self._last: tuple[Future[T], float] | None = None

    def start(self) -> Future[T]:
        with self._lock:
            if self._answer is None or self._answer.done():
                self._answer = Future()
                Thread(target=self._run, args=[self._answer], daemon=True).start()
            return self._answer

    def recent(self, seconds: float) -> Future[T] | None:
        """The last answer, unless it is older than `seconds`."""
        return self._last[0] if self._last and monotonic() - self._last[1] < seconds else None

    def _run(self, answer: Future[T]) -> None:
        try:
            answer.set_result(self._ask())
        except Exception as error:
            answer.set_exception(error)
        self._last = answer, monotonic()


class Reader:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._database = SharedCheck(lambda: _ping_database(service))
        self._stored = SharedCheck(lambda: _stored(service, ask_redis=True))
        self._stored_without_redis = SharedCheck(lambda: _stored(service, ask_redis=False))
        self._fleet = SharedCheck(lambda: queues.report(service))
        self._cache = SharedCheck(lambda: _ping_cache(service))
        self._locks = SharedCheck(lambda: locks.report(service))

    def read(self, seconds: float) -> Reading:
        """Run all checks, and return within about `seconds` even if some hang."""
        ends, stale_after = monotonic() + seconds, self._service.timing.health_stale
        database, fleet, cache = self._database.start(), self._fleet.start(), self._cache.start()
        held = self._locks.start()
        redis_answers = bool(wait([fleet], seconds / 3).done) and not fleet.exception()
        check = self._stored if redis_answers else self._stored_without_redis
        stored = check.start()
        asked: list[Future[Any]] = [database, fleet, cache, stored, held]
        wait(asked, ends - monotonic())
        if not stored.done() and database.done() and not database.exception():
            stored = check.recent(stale_after) or stored
        reading = Reading(
            _outcome(database, f"PostgreSQL did not answer within {seconds:g} s"),
            _outcome(stored, "PostgreSQL answers, but is too slow or too locked to give the projectors' state"),
            _outcome(fleet, f"Redis did not answer within {seconds:g} s"),
            _outcome(cache, f"the cache's Redis did not answer within {seconds:g} s"),
            _outcome(
                held if held.done() else self._locks.recent(stale_after) or held,
                "PostgreSQL was too slow to list its locks",
            ),
        )
        usable = isinstance(reading.stored, Stored) and not isinstance(reading.database, ReadOnly)
        return replace(reading, database=None) if usable else reading


def _outcome(answer: Future[T], if_unfinished: str) -> T | Problem:
    try:
        return answer.result() if answer.done() else Outage(if_unfinished).public()
    except Problem as problem:
        return problem


def _ping_database(service: Service) -> None:
    if service.database.value("SHOW transaction_read_only") == "on":
        raise ReadOnly(
            "PostgreSQL is read-only, so no event gets in; DATABASE_URL must name a primary that takes writes"
        ).public()


def _ping_cache(service: Service) -> None:
    if service.cache is not service.broker:
        try:
            service.cache.ping()
        except RedisError as error:
            raise Outage(f"the cache's Redis is not available: {error}") from None


def _stored(service: Service, *, ask_redis: bool) -> Stored:
    registration.check(service)
    database = service.database
    counters: dict[str | None, Counter[str]] = defaultdict(Counter, {None: append_lock.stored_counters(database)})
    for lane in lane_state.of_all(database):
        counters[lane.projector].update(lane.counters)
    reports = [upkeep.erasures(service), upkeep.totals(service), expiring.report(service)]
    reports += (one.report(service) for one in extensions_of(service))
    return Stored(status(service, ask_redis=ask_redis), counters, reports)
