"""One loop that serves every /api/live client in rounds, and sleeps between them to limit its share of the CPU.

A client gets its next chunk only when the last one has been sent, and while its quota has room.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Collection, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cache
from time import monotonic, thread_time

from anyio import CapacityLimiter, to_thread

from tasks.db.errors import Problem
from tasks.journal import cursors
from tasks.journal.append_signal import Tail
from tasks.journal.cursors import Cursor, Interest, Round
from tasks.projection import lane_state
from tasks.runtime.service import Service
from workers.http import frames
from workers.http.live_projectors import LiveProjector, Step
from workers.http.quotas import Share
from workers.http.visibility import Viewer, seen

# Seconds of sleep for each second of work: while the projectors have a backlog, and while they have none.
_SLEEP_WHEN_BUSY, _SLEEP_WHEN_IDLE = 49, 2
_MAX_SLEEP_SECONDS = 5
_FELL_BEHIND = frames.dropped("the client fell too far behind a live projector's updates")


@dataclass(eq=False)
class _Client:
    share: Share
    cursor: Cursor
    follows_journal: bool
    started_after: int
    next_steps: dict[LiveProjector, int]

    def is_behind(self, made: Mapping[LiveProjector, int]) -> bool:
        return any(number < made[projector] for projector, number in self.next_steps.items())


class Feed:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.wakeup = asyncio.Event()
        self._has_followers = asyncio.Event()
        self._followers = 0
        self._waiting: dict[_Client, asyncio.Future[bytes]] = {}  # Clients ready for a chunk, oldest first.
        self._threads = CapacityLimiter(2)
        self.projectors = {name: LiveProjector(live, self.wakeup.set) for name, live in service.registry.live.items()}

    async def stream(self, share: Share, cursor: Cursor, sources: Collection[str]) -> AsyncGenerator[bytes, None]:
        steps = {one: one.subscribe(cursor.position) for name, one in self.projectors.items() if name in sources}
        client = _Client(share, cursor, frames.JOURNAL in sources, cursor.position, steps)
        self._followers += client.follows_journal
        self._has_followers.set()
        try:
            chunk = b"retry: 1000\n" + frames.frame("ready", {"position": cursor.position}, cursor.position)
            chunk += b"".join(
                one.missed().frames(cursor.interest, cursor.position, None, with_ids=False) for one in steps
            )
            while not chunk.startswith(b"event: dropped"):
                yield chunk
                del chunk  # Or an idle client would keep it in memory.
                self._waiting[client] = asyncio.get_running_loop().create_future()
                self.wakeup.set()
                chunk = await self._waiting[client]
            yield chunk
        finally:
            self._waiting.pop(client, None)
            self._followers -= client.follows_journal
            for projector in steps:
                projector.unsubscribe()

    async def listen(self) -> None:
        """Wake the loop on each append, but only while a client follows the journal, to spare an idle server."""
        while await self._has_followers.wait():
            with closing(Tail(self._service.broker)) as tail:
                while self._followers:
                    await to_thread.run_sync(tail.wait, limiter=self._threads)
                    self.wakeup.set()
            self._has_followers.clear()

    async def serve(self) -> None:
        while await self.wakeup.wait():
            self.wakeup.clear()
            if ready := [one for one in self._waiting if one.share.has_room]:
                started = monotonic()
                # Only the steps made before the read are sent, since it tells whose their updates are.
                made = {projector: projector.steps_made for projector in self.projectors.values()}
                keys = {one.cursor.interest.ordering_key or "" for one in ready if one.is_behind(made)} - {""}
                found = await self._read([one.cursor for one in ready if one.follows_journal], keys)
                read, working = monotonic() - started, thread_time()
                self._hand_out(found, made)
                await asyncio.sleep(0.002)  # The chunks are written now, which is part of the round's cost.
                pause = (read + thread_time() - working) * (_SLEEP_WHEN_BUSY if found.busy else _SLEEP_WHEN_IDLE)
                await asyncio.sleep(min(pause, _MAX_SLEEP_SECONDS))

    async def _read(self, behind: list[Cursor], keys: Collection[str]) -> Round:
        def read() -> Round:
            return cursors.advance(
                self._service.database, behind, lane_state.any_far_behind(self._service.database), keys
            )

        with suppress(Problem):  # The clients stay connected, and continue when PostgreSQL is back.
            return await to_thread.run_sync(read, abandon_on_cancel=True, limiter=self._threads)
        return Round(0, True, {})

    def _hand_out(self, found: Round, made: Mapping[LiveProjector, int]) -> None:
        """A chunk is made only for a client that has room. The others stay where they are, and keep their turn."""

        @cache
        def passed(cursor: Cursor) -> bytes:
            viewer = Viewer(keys=found.people[str(cursor.interest.ordering_key)] if cursor.interest.limited else None)
            return frames.of_journal(seen(viewer, "entry", one) for one in found.steps[cursor][0])

        @cache
        def framed(step: Step, interest: Interest, after: int, with_ids: bool) -> bytes:
            return step.frames(interest, after, found.people.get(interest.ordering_key or ""), with_ids=with_ids)

        for client, next_chunk in list(self._waiting.items()):
            if not client.share.has_room:
                continue
            chunk = b""
            if client.follows_journal and client.cursor.position < found.archived and not next_chunk.done():
                next_chunk.set_result(frames.dropped(cursors.why_gone(found.archived)))
                continue
            if client.follows_journal and (step := found.steps.get(client.cursor)) and step[1] > client.cursor.position:
                chunk, client.cursor = passed(client.cursor), replace(client.cursor, position=step[1])
                self._waiting[client] = self._waiting.pop(client)
            if client.follows_journal and client.cursor.position < found.head:
                self.wakeup.set()
            is_placed = (key := client.cursor.interest.ordering_key) is None or key in found.people
            updates = _updates(client, made, framed) if is_placed else b""
            if client.is_behind(made):
                self.wakeup.set()
            if (chunk or updates != b"") and not next_chunk.done():
                del self._waiting[client]
                next_chunk.set_result(chunk := _FELL_BEHIND if updates is None else chunk + updates)
                client.share.buffer(len(chunk))


def _updates(
    client: _Client, made: Mapping[LiveProjector, int], framed: Callable[[Step, Interest, int, bool], bytes]
) -> bytes | None:
    """None if the client is too far behind. A stream resumes from one id, so only a lone source's updates carry ids."""
    parts, alone = [], len(client.next_steps) == 1 and not client.follows_journal
    for projector, number in client.next_steps.items():
        if (steps := projector.steps_from(number)) is None:
            return None
        steps = steps[: max(made[projector] - number, 0)]
        client.next_steps[projector] += len(steps)
        parts += [framed(step, client.cursor.interest, client.started_after, alone) for step in steps]
    return b"".join(parts)
