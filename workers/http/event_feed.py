"""The feed of events and of live projectors' updates. It sleeps between rounds to limit its share of the CPU."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Collection, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache
from time import monotonic, thread_time

from anyio import to_thread

from tasks.db.errors import Problem
from tasks.journal import cursors
from tasks.journal.append_signal import LOOK_ANYWAY_SECONDS
from tasks.journal.cursors import Cursor, Interest, Round
from tasks.projection import lane_state
from tasks.runtime.service import Service
from tasks.runtime.wakeups import APPENDED
from workers.http import frames
from workers.http.feed import Feed, Subscriber
from workers.http.live_projectors import LiveProjector, LiveStatus, Step
from workers.http.quotas import Share
from workers.http.visibility import Viewer, seen

# Seconds of sleep for each second of work: while the projectors have a backlog, and while they have none.
_SLEEP_WHEN_BUSY, _SLEEP_WHEN_IDLE = 49, 2
_MAX_SLEEP_SECONDS = 5
_FELL_BEHIND = frames.dropped("the client fell too far behind a live projector's updates")


@dataclass(eq=False)
class _Client(Subscriber):
    cursor: Cursor
    follows_journal: bool
    started_after: int
    next_steps: dict[LiveProjector, int]

    def is_behind(self, made: Mapping[LiveProjector, int]) -> bool:
        return any(number < made[projector] for projector, number in self.next_steps.items())


class EventFeed(Feed[_Client]):
    def __init__(self, service: Service) -> None:
        super().__init__(service, APPENDED.task, LOOK_ANYWAY_SECONDS)
        self.projectors = {name: LiveProjector(live, self.wakeup.set) for name, live in service.registry.live.items()}

    def statuses(self) -> dict[str, LiveStatus]:
        return {name: projector.report() for name, projector in self.projectors.items()}

    async def stream(self, share: Share, cursor: Cursor, sources: Collection[str]) -> AsyncGenerator[bytes, None]:
        steps = {one: one.subscribe(cursor.position) for name, one in self.projectors.items() if name in sources}
        client = _Client(share, cursor, frames.JOURNAL in sources, cursor.position, steps)
        try:
            ready = b"retry: 1000\n" + frames.frame("ready", {"position": cursor.position}, cursor.position)
            yield ready + b"".join(
                one.missed().frames(cursor.interest, cursor.position, None, with_ids=False) for one in steps
            )
            with self.signals.needed() if client.follows_journal else nullcontext():
                while not client.dropped:
                    yield await self._next_chunk(client)
        finally:
            for projector in steps:
                projector.unsubscribe()

    async def _round(self) -> float:
        if not (ready := list(filter(self._is_ready, self._waiting))):
            return 0
        started = monotonic()
        # Only the steps made before the read are sent, since it tells whose their updates are.
        made = {projector: projector.steps_made for projector in self.projectors.values()}
        keys = {one.cursor.interest.ordering_key or "" for one in ready if one.is_behind(made)} - {""}
        found = await self._read([one.cursor for one in ready if one.follows_journal], keys)
        read, working = monotonic() - started, thread_time()
        self._hand_out(found, made)
        await asyncio.sleep(0.002)  # The chunks are written now, which is part of the round's cost.
        pause = (read + thread_time() - working) * (_SLEEP_WHEN_BUSY if found.busy else _SLEEP_WHEN_IDLE)
        return min(pause, _MAX_SLEEP_SECONDS)

    async def _read(self, behind: list[Cursor], keys: Collection[str]) -> Round:
        def read() -> Round:
            return cursors.advance(
                self._service.database, behind, lane_state.any_far_behind(self._service.database), keys
            )

        with suppress(Problem):  # The clients stay connected, and continue when PostgreSQL is back.
            return await to_thread.run_sync(read, abandon_on_cancel=True, limiter=self._thread)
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

        for client in filter(self._is_ready, list(self._waiting)):
            chunk = b""
            if client.follows_journal and client.cursor.position < found.archived:
                self._give(client, frames.dropped(cursors.why_gone(found.archived)), is_last=True)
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
            self._give(client, _FELL_BEHIND if updates is None else chunk + updates, is_last=updates is None)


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
