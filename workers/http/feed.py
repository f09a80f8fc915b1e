"""One loop that serves every live client, in rounds, within a small share of the machine.

A client gets its next chunk only when the last one has been sent, so the server holds one chunk for it at most.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cache
from time import monotonic, thread_time

from anyio import CapacityLimiter, to_thread

from tasks import cursors
from tasks.cursors import Cursor, Interest, Round
from tasks.errors import Problem
from tasks.service import Service
from tasks.tail import Tail
from workers.http import frames
from workers.http.live_projectors import LiveProjector, Step

# Seconds of rest for each second of work: while the projectors have a backlog, and while they have none.
_REST_WHEN_BUSY, _REST_WHEN_CALM = 49, 2
_LONGEST_REST_SECONDS = 5
_FELL_BEHIND = frames.frame("dropped", {"reason": "the client fell too far behind a live projector's updates"})


@dataclass(eq=False)
class _Client:
    cursor: Cursor
    follows_journal: bool
    started_after: int
    next_steps: dict[LiveProjector, int]


class Feed:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._stirred = asyncio.Event()
        self._followed = asyncio.Event()
        self._followers = 0
        self._hungry: dict[_Client, asyncio.Future[bytes]] = {}  # Whoever has waited longest comes first.
        self._threads = CapacityLimiter(2)
        self.projectors = {name: LiveProjector(live, self._stirred.set) for name, live in service.registry.live.items()}

    async def stream(self, cursor: Cursor, sources: Collection[str]) -> AsyncIterator[bytes]:
        steps = {one: one.subscribe(cursor.position) for name, one in self.projectors.items() if name in sources}
        client = _Client(cursor, frames.JOURNAL in sources, cursor.position, steps)
        self._followers += client.follows_journal
        self._followed.set()
        try:
            chunk = b"retry: 1000\n" + frames.frame("ready", {"position": cursor.position}, cursor.position)
            chunk += b"".join(one.forgotten().frames(cursor.interest, cursor.position, with_ids=False) for one in steps)
            while chunk is not _FELL_BEHIND:
                yield chunk
                self._hungry[client] = asyncio.get_running_loop().create_future()
                self._stirred.set()
                chunk = await self._hungry[client]
            yield chunk
        finally:
            self._hungry.pop(client, None)
            self._followers -= client.follows_journal
            for projector in steps:
                projector.unsubscribe()

    async def listen(self) -> None:
        """Only while somebody follows the journal, so that an unwatched server does nothing for an append."""
        while await self._followed.wait():
            with closing(Tail(self._service.presence.broker)) as tail:
                while self._followers:
                    await to_thread.run_sync(tail.wait, limiter=self._threads)
                    self._stirred.set()
            self._followed.clear()

    async def serve(self) -> None:
        while await self._stirred.wait():
            self._stirred.clear()
            if self._hungry:
                started = monotonic()
                found, chunks = await self._read([one.cursor for one in self._hungry if one.follows_journal])
                read, working = monotonic() - started, thread_time()
                self._hand_out(found, chunks)
                await asyncio.sleep(0.002)  # The chunks are written now, which is part of the round's cost.
                rest = (read + thread_time() - working) * (_REST_WHEN_BUSY if found.busy else _REST_WHEN_CALM)
                await asyncio.sleep(min(rest, _LONGEST_REST_SECONDS))

    async def _read(self, behind: list[Cursor]) -> tuple[Round, dict[Cursor, bytes]]:
        def read() -> tuple[Round, dict[Cursor, bytes]]:
            found = cursors.advance(self._service.database, behind)
            return found, {cursor: frames.of_journal(passed) for cursor, (passed, _) in found.steps.items()}

        with suppress(Problem):  # The clients stay, and go on when PostgreSQL is back.
            return await to_thread.run_sync(read, abandon_on_cancel=True, limiter=self._threads)
        return Round(0, True, {}), {}

    def _hand_out(self, found: Round, chunks: dict[Cursor, bytes]) -> None:
        @cache
        def framed(step: Step, interest: Interest, after: int, with_ids: bool) -> bytes:
            return step.frames(interest, after, with_ids=with_ids)

        for client, waiting in list(self._hungry.items()):
            chunk = b""
            if client.follows_journal and (step := found.steps.get(client.cursor)):
                chunk, client.cursor = chunks[client.cursor], replace(client.cursor, position=step[1])
                self._hungry[client] = self._hungry.pop(client)
            if client.follows_journal and client.cursor.position < found.head:
                self._stirred.set()
            updates = _updates(client, framed)
            if (chunk or updates != b"") and not waiting.done():
                del self._hungry[client]
                waiting.set_result(_FELL_BEHIND if updates is None else chunk + updates)


def _updates(client: _Client, framed: Callable[[Step, Interest, int, bool], bytes]) -> bytes | None:
    """Updates carry ids only where there is one source: a stream has just one id to resume from."""
    parts, alone = [], len(client.next_steps) == 1 and not client.follows_journal
    for projector, number in client.next_steps.items():
        if (steps := projector.steps_from(number)) is None:
            return None
        client.next_steps[projector] = projector.steps_made
        parts += [framed(step, client.cursor.interest, client.started_after, alone) for step in steps]
    return b"".join(parts)
