"""What health and the metrics are made from. Each service is asked on its own, so one that hangs hides no other."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from threading import Lock, Thread
from time import monotonic
from typing import Any, Generic, TypeVar

from redis import RedisError

from tasks import bridges, gaps, registration, tallies
from tasks.bigquery.status import status as bigquery_status
from tasks.errors import Outage, Problem
from tasks.service import Service
from tasks.settings import Settings
from tasks.status import Status, status
from tasks.work import BIGQUERY_QUEUE, CACHE_QUEUE

T = TypeVar("T")

STALE_SECONDS = 5  # A busy server can be late with one reading, and the last one then stands in for it.


class ReadOnly(Outage):
    """Everything can be read, so nothing else would show that no event gets in."""


@dataclass(frozen=True)
class Bridge:
    subscription: str
    silent_seconds: float | None  # None if no bridge has ever reported.
    problem: str | None

    @property
    def silent(self) -> bool:
        return self.silent_seconds is None or self.silent_seconds > bridges.SILENT_SECONDS

    @property
    def connected(self) -> bool:
        return not self.silent and not self.problem


@dataclass(frozen=True)
class Stored:
    """What PostgreSQL knows."""

    status: Status
    tallies: dict[str | None, Counter[str]]
    gaps: int
    old_gaps: int
    bridges: list[Bridge]
    bigquery: dict[str, Any]


@dataclass(frozen=True)
class Fleet:
    """What the broker knows."""

    served: dict[str, bool]
    beat: bool


@dataclass(frozen=True)
class Reading:
    """In the place of what could not be read stands the reason."""

    database: Problem | None
    stored: Stored | Problem
    fleet: Fleet | Problem
    cache: Problem | None

    @property
    def redis_connected(self) -> bool:
        return isinstance(self.fleet, Fleet) and self.cache is None


class Question(Generic[T]):
    """Whoever asks while it is unanswered shares that answer, so a service that hangs costs one thread."""

    def __init__(self, ask: Callable[[], T]) -> None:
        self._ask = ask
        self._lock = Lock()
        self._answer: Future[T] | None = None
        self._last: tuple[Future[T], float] | None = None

    def put(self) -> Future[T]:
        with self._lock:
            if self._answer is None or self._answer.done():
                self._answer = Future()
                Thread(target=self._run, args=[self._answer], daemon=True).start()
            return self._answer

    def recent(self) -> Future[T] | None:
        """The last answer, unless it is stale."""
        return self._last[0] if self._last and monotonic() - self._last[1] < STALE_SECONDS else None

    def _run(self, answer: Future[T]) -> None:
        try:
            answer.set_result(self._ask())
        except Exception as error:
            answer.set_exception(error)
        self._last = answer, monotonic()


class Reader:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._database = Question(lambda: _ping_database(service))
        self._stored = Question(lambda: _stored(service, ask_redis=True))
        self._stored_alone = Question(lambda: _stored(service, ask_redis=False))
        self._fleet = Question(lambda: _fleet(service))
        self._cache = Question(lambda: _ping_cache(service))

    def read(self, seconds: float) -> Reading:
        """Returns within about `seconds`, whatever hangs."""
        ends = monotonic() + seconds
        database, fleet, cache = self._database.put(), self._fleet.put(), self._cache.put()
        redis_answers = bool(wait([fleet], seconds / 3).done) and not fleet.exception()
        question = self._stored if redis_answers else self._stored_alone
        stored = question.put()
        asked: list[Future[Any]] = [database, fleet, cache, stored]
        wait(asked, ends - monotonic())
        if not stored.done() and database.done() and not database.exception():
            stored = question.recent() or stored
        reading = Reading(
            _outcome(database, f"PostgreSQL did not answer within {seconds:g} s"),
            _outcome(stored, "PostgreSQL answers, but is too slow or too locked to say where the projectors stand"),
            _outcome(fleet, f"Redis did not answer within {seconds:g} s"),
            _outcome(cache, f"the cache's Redis did not answer within {seconds:g} s"),
        )
        usable = isinstance(reading.stored, Stored) and not isinstance(reading.database, ReadOnly)
        return replace(reading, database=None) if usable else reading


def _outcome(answer: Future[T], silence: str) -> T | Problem:
    try:
        return answer.result() if answer.done() else Outage(silence)
    except Problem as problem:
        return problem


def _ping_database(service: Service) -> None:
    if service.database.value("SHOW transaction_read_only") == "on":
        raise ReadOnly(
            "PostgreSQL is read-only, so no event gets in; DATABASE_URL must name a primary that takes writes"
        )


def _ping_cache(service: Service) -> None:
    if service.settings.cache_invalidation and service.cache is not service.presence.broker:
        try:
            service.cache.ping()
        except RedisError as error:
            raise Outage(f"the cache's Redis is not available: {error}") from None


def _stored(service: Service, *, ask_redis: bool) -> Stored:
    registration.check(service)
    database = service.database
    counted = gaps.count(database, 0), gaps.count(database, service.settings.gap_grace_seconds)
    found = status(service, ask_redis=ask_redis)
    return Stored(found, tallies.totals(database), *counted, _bridges(service), bigquery_status(service))


def subscriptions(settings: Settings) -> list[str]:
    """Empty if no Pub/Sub is configured."""
    project, names = settings.pubsub_project_id, settings.pubsub_subscription
    paths = [name if "/" in name else project and f"projects/{project}/subscriptions/{name}" for name in names]
    return list(dict.fromkeys(filter(None, paths)))


def _bridges(service: Service) -> list[Bridge]:
    reports = {report["subscription"]: Bridge(**report) for report in bridges.reports(service)}
    return [reports.get(path, Bridge(path, None, None)) for path in subscriptions(service.settings)]


def _fleet(service: Service) -> Fleet:
    optional = {CACHE_QUEUE: service.settings.cache_invalidation, BIGQUERY_QUEUE: service.settings.bq_sync_enabled}
    queues = [queue for queue in service.registry.queues if optional.get(queue, True)]
    served = service.presence.served(queues)
    return Fleet({queue: queue in served for queue in queues}, service.presence.beat_runs())
