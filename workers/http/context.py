"""What the routes share: the service, and threads for its blocking functions."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Annotated, ParamSpec, TypeVar

from anyio import CapacityLimiter, move_on_after, to_thread
from fastapi import Depends, Request

from tasks.errors import Outage
from tasks.readings import Reader, Reading
from tasks.service import Service
from workers.http.feed import Feed

P = ParamSpec("P")
T = TypeVar("T")


class Threads:
    """Each kind of work has its own few, so that no kind can take all the connections or keep another waiting."""

    def __init__(self, count: int, seconds: float) -> None:
        self._limiter = CapacityLimiter(count)
        self._seconds = seconds

    async def __call__(self, function: Callable[P, T], *arguments: P.args, **named: P.kwargs) -> T:
        with move_on_after(self._seconds):
            call = partial(function, *arguments, **named)
            return await to_thread.run_sync(call, abandon_on_cancel=True, limiter=self._limiter)
        raise Outage(f"there was no answer within {self._seconds:g} s; /health may say why, and asking again is safe")


class Readings:
    """Requests that come together share one reading, so that none queues behind another."""

    def __init__(self, service: Service) -> None:
        self._reader = Reader(service)
        self._under_way: dict[float, asyncio.Task[Reading]] = {}

    async def within(self, seconds: float) -> Reading:
        if seconds not in self._under_way or self._under_way[seconds].done():
            self._under_way[seconds] = asyncio.create_task(asyncio.to_thread(self._reader.read, seconds))
        return await asyncio.shield(self._under_way[seconds])


class Desk:
    def __init__(self, service: Service) -> None:
        self.service = service
        self.feed = Feed(service)
        self.readings = Readings(service)
        self.read = Threads(max(service.settings.database_max_connections // 4, 1), 15)
        self.poll = Threads(2, 15)
        self.append = Threads(1, 120)
        self.command = Threads(4, 300)


async def _desk(request: Request) -> Desk:
    desk: Desk = request.app.state.desk
    return desk


AtDesk = Annotated[Desk, Depends(_desk)]
