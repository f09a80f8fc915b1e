"""The state that a server's routes share: the service, the feeds, and thread pools for blocking calls."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing
from functools import partial
from time import monotonic
from typing import Annotated, ParamSpec, TypeVar

from anyio import CapacityLimiter, move_on_after, to_thread
from fastapi import Depends, Request

from models.events.message import Message, Receipt
from tasks.db.errors import Outage
from tasks.ingest import intake
from tasks.journal import aliases
from tasks.journal.append_signal import LOOK_ANYWAY_SECONDS
from tasks.monitoring.health_inputs import Reader, Reading
from tasks.pubsub.push import PushTokens
from tasks.pubsub.settings import PubSubSettings
from tasks.runtime.service import Service
from tasks.runtime.wakeups import ADVANCED
from workers.http.event_feed import EventFeed
from workers.http.quotas import Quota, Quotas, Usage
from workers.http.row_feed import RowFeed
from workers.http.shared_appends import SharedAppends
from workers.http.signals import Signals
from workers.http.tokens import Access

P = ParamSpec("P")
T = TypeVar("T")

_TIME_SLICE_SECONDS = 0.05  # How long `Threads.in_steps` keeps a thread before it queues again.


class Threads:
    """A small thread pool with a timeout. Each kind of work has its own, so no kind can take all the connections."""

    def __init__(self, count: int, seconds: float) -> None:
        self._limiter = CapacityLimiter(count)
        self._seconds = seconds

    async def __call__(self, function: Callable[P, T], *arguments: P.args, **named: P.kwargs) -> T:
        with move_on_after(self._seconds):
            call = partial(function, *arguments, **named)
            return await to_thread.run_sync(call, abandon_on_cancel=True, limiter=self._limiter)
        raise Outage(f"there was no answer within {self._seconds:g} s; /health may say why, and asking again is safe")

    async def in_steps(self, steps: Iterator[T | None]) -> T:
        """Return the first item of `steps` that is not None. Long work releases its thread between time slices."""
        result: T | None = None
        while result is None:
            result = await self(lambda: _run_time_slice(steps))
        return result


def _run_time_slice(steps: Iterator[T | None]) -> T | None:
    ends = monotonic() + _TIME_SLICE_SECONDS
    return next(result for result in steps if result is not None or monotonic() > ends)


def _append_in_steps(service: Service, messages: list[Message]) -> Iterator[Receipt | None]:
    appender = intake.Appender(service)
    for _ in appender.slices(intake.parse(service, messages)):
        yield None
    yield appender.give_up()


class Readings:
    """Reads the inputs of health. Concurrent requests share one read, so that none queues behind another."""

    def __init__(self, service: Service) -> None:
        self._reader = Reader(service)
        self._in_flight: dict[float, asyncio.Task[Reading]] = {}

    async def within(self, seconds: float) -> Reading:
        if seconds not in self._in_flight or self._in_flight[seconds].done():
            self._in_flight[seconds] = asyncio.create_task(asyncio.to_thread(self._reader.read, seconds))
        return await asyncio.shield(self._in_flight[seconds])


class ServerContext:
    def __init__(self, service: Service) -> None:
        self.service = service
        self.feed = EventFeed(service)
        self.row_feed = RowFeed(service)
        self.large_groups_feed = RowFeed(service)  # Separate, so that rereading a school does not delay a learner.
        self.feeds = self.feed, self.row_feed, self.large_groups_feed
        self.quotas = Quotas(service, [one.wakeup.set for one in self.feeds])
        self.advanced = Signals(service, ADVANCED.task, LOOK_ANYWAY_SECONDS)
        self.readings = Readings(service)
        self.read = Threads(max(service.settings.database_max_connections // 4, 1), service.timing.http_read)
        self.tables = Threads(2, service.timing.http_read)
        self.fold = Threads(1, 60)  # History, past states and exports.
        self.poll = Threads(2, service.timing.http_read)  # Checks whether a write has been applied.
        self.results = Threads(2, service.timing.http_read)  # Polls for Celery results.
        self.append = Threads(3, 120)
        self.command = Threads(4, 300)
        self.tokens = Threads(2, service.timing.http_read)  # Checks the OIDC tokens of Pub/Sub pushes.
        self.push_refusals = Threads(1, 1)
        self.push_tokens = PushTokens(service.settings_as(PubSubSettings))
        self.pushes = SharedAppends(lambda messages: self.append.in_steps(_append_in_steps(service, messages)))

    @asynccontextmanager
    async def admitted(self, access: Access, quota: Quota) -> AsyncIterator[Usage]:
        """Count one more stream or wait against the quota, or refuse it. Merged users count as one."""
        person: list[str] = []
        if own := access.own:
            merged = await self.read(aliases.of_person, self.service.database, own)
            person = list(dict.fromkeys([own, *merged]))
        elif access.is_limited:  # A group's token gets a user's limits, counted by its name and its groups.
            person = [f"({access.who}) {' '.join(map(str, access.groups or ()))}"]
        with closing(Usage(self.quotas, access, person)) as usage:
            usage.check(quota)
            usage.hold(quota, 1)
            yield usage


async def _context(request: Request) -> ServerContext:
    context: ServerContext = request.state.context
    return context


Context = Annotated[ServerContext, Depends(_context)]
