"""What the routes share: the service, and threads for its blocking functions."""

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
from workers.http.quotas import Quota, Quotas, Share
from workers.http.row_feed import RowFeed
from workers.http.shared_appends import SharedAppends
from workers.http.signals import Signals
from workers.http.tokens import Access

P = ParamSpec("P")
T = TypeVar("T")

_STEPS_SECONDS = 0.05  # How long work in steps keeps its thread.


class Threads:
    """A small thread pool with a timeout. Each kind of work has one, so none can starve another of connections."""

    def __init__(self, count: int, seconds: float) -> None:
        self._limiter = CapacityLimiter(count)
        self._seconds = seconds

    async def __call__(self, function: Callable[P, T], *arguments: P.args, **named: P.kwargs) -> T:
        with move_on_after(self._seconds):
            call = partial(function, *arguments, **named)
            return await to_thread.run_sync(call, abandon_on_cancel=True, limiter=self._limiter)
        raise Outage(f"there was no answer within {self._seconds:g} s; /health may say why, and asking again is safe")

    async def in_steps(self, steps: Iterator[T | None]) -> T:
        """The first result that is not None. Between steps the work queues up again, so it starves no other."""
        result: T | None = None
        while result is None:
            result = await self(lambda: _some_of(steps))
        return result


def _some_of(steps: Iterator[T | None]) -> T | None:
    ends = monotonic() + _STEPS_SECONDS
    return next(result for result in steps if result is not None or monotonic() > ends)


def _appended(service: Service, messages: list[Message]) -> Iterator[Receipt | None]:
    appender = intake.Appender(service)
    for _ in appender.slices(intake.parse(service, messages)):
        yield None
    yield appender.give_up()


class Readings:
    """Concurrent requests share one read of the health inputs, so that none queues behind another."""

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
        self.large_groups_feed = RowFeed(service)  # A whole read of a school must not delay a learner's rows.
        self.feeds = self.feed, self.row_feed, self.large_groups_feed
        self.quotas = Quotas(service, [one.wakeup.set for one in self.feeds])
        self.advanced = Signals(service, ADVANCED.task, LOOK_ANYWAY_SECONDS)
        self.readings = Readings(service)
        self.read = Threads(max(service.settings.database_max_connections // 4, 1), service.timing.http_read)
        self.tables = Threads(2, service.timing.http_read)
        self.fold = Threads(1, 60)
        self.poll = Threads(2, service.timing.http_read)
        self.results = Threads(2, service.timing.http_read)
        self.append = Threads(3, 120)
        self.command = Threads(4, 300)
        self.tokens = Threads(2, service.timing.http_read)
        self.push_refusals = Threads(1, 1)
        self.push_tokens = PushTokens(service.settings_as(PubSubSettings))
        self.pushes = SharedAppends(lambda messages: self.append.in_steps(_appended(service, messages)))

    @asynccontextmanager
    async def admitted(self, access: Access, quota: Quota) -> AsyncIterator[Share]:
        """Count one more stream or wait, or raise the refusal. Merged users count as one."""
        person: list[str] = []
        if own := access.own:
            merged = await self.read(aliases.of_person, self.service.database, own)
            person = list(dict.fromkeys([own, *merged]))
        elif access.is_limited:  # It has a user's limits. Many such tokens may have one name.
            person = [f"({access.who}) {' '.join(map(str, access.groups or ()))}"]
        with closing(Share(self.quotas, access, person)) as share:
            share.check(quota)
            share.hold(quota, 1)
            yield share


async def _context(request: Request) -> ServerContext:
    context: ServerContext = request.state.context
    return context


Context = Annotated[ServerContext, Depends(_context)]
