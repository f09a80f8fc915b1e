"""The feed of journal events and live projectors' updates. It sleeps between rounds to limit its use of the CPU."""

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
from workers.http.quotas import Usage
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
    next_steps: dict[LiveProjector, int]  # The number of each projector's next step to send.

    def is_behind(self, made: Mapping[LiveProjector, int]) -> bool:
        return any(number < made[projector] for projector, number in self.next_steps.items())


class EventFeed(Feed[_Client]):
    def __init__(self, service: Service) -> None:
        super().__init__(service, APPENDED.task, LOOK_ANYWAY_SECONDS)
        self.projectors = {name: LiveProjector(live, self.wakeup.set) for name, live in service.registry.live.items()}

    def statuses(self) -> dict[str, LiveStatus]:
        return {name: projector.report() for name, projector in self.projectors.items()}

    async def stream(
        self, usage: Usage, cursor: Cursor, sources: Collection[str], *, is_resumed: bool
    ) -> AsyncGenerator[bytes, None]:
        steps = {one: one.subscribe(cursor.position) for name, one in self.projectors.items() if name in sources}
        client = _Client(usage, cursor, frames.JOURNAL in sources, cursor.position, steps)
        try:
            ready = b"retry: 1000\n" + frames.frame("ready", {"position": cursor.position}, cursor.position)
            # With the journal as a source, the id that the client resumes from can be ahead of its last update.
            may_have_skipped = is_resumed and client.follows_journal
            yield ready + b"".join(one.missed(cursor.position, may_have_skipped=may_have_skipped) for one in steps)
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
        # Send only steps made before the read, which tells us which keys are merged by then.
        made = {projector: projector.steps_made for projector in self.projectors.values()}
        keys = {one.cursor.interest.ordering_key or "" for one in ready if one.is_behind(made)} - {""}
        found = await self._read([one.cursor for one in ready if one.follows_journal], keys)
        read, working = monotonic() - started, thread_time()
        self._hand_out(found, made)
        await asyncio.sleep(0.002)  # Let the chunks be written, so that their cost counts towards the pause.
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
        """Give a chunk to each client whose quota has room. The other clients keep their place in line."""

        @cache
        def journal_frames(cursor: Cursor) -> bytes:
            viewer = Viewer(keys=found.people[str(cursor.interest.ordering_key)] if cursor.interest.limited else None)
            return frames.of_journal(seen(viewer, "entry", one) for one in found.steps[cursor][0])

        @cache
        def update_frames(step: Step, interest: Interest, after: int, with_ids: bool) -> bytes:
            return step.frames(interest, after, found.people.get(interest.ordering_key or ""), with_ids=with_ids)

        for client in filter(self._is_ready, list(self._waiting)):
            chunk = b""
            if client.follows_journal and client.cursor.position < found.archived:
                self._give(client, frames.dropped(cursors.why_gone(found.archived)), is_last=True)
                continue
            if client.follows_journal and (step := found.steps.get(client.cursor)) and step[1] > client.cursor.position:
                chunk, client.cursor = journal_frames(client.cursor), replace(client.cursor, position=step[1])
                self._waiting[client] = self._waiting.pop(client)  # Move it to the back of the line.
            if client.follows_journal and client.cursor.position < found.head:
                self.wakeup.set()
            knows_merges = (key := client.cursor.interest.ordering_key) is None or key in found.people
            updates = _updates(client, made, update_frames) if knows_merges else b""
            if client.is_behind(made):
                self.wakeup.set()
            self._give(client, _FELL_BEHIND if updates is None else chunk + updates, is_last=updates is None)


def _updates(
    client: _Client, made: Mapping[LiveProjector, int], update_frames: Callable[[Step, Interest, int, bool], bytes]
) -> bytes | None:
    """The frames of the client's pending live updates, or None if some have already left the buffer.

    A stream resumes from a single id, so updates carry ids only if their projector is the stream's only source.
    """
    parts, is_only_source = [], len(client.next_steps) == 1 and not client.follows_journal
    for projector, number in client.next_steps.items():
        if (steps := projector.steps_from(number)) is None:
            return None
        steps = steps[: max(made[projector] - number, 0)]
        client.next_steps[projector] += len(steps)
        parts += [update_frames(step, client.cursor.interest, client.started_after, is_only_source) for step in steps]
    return b"".join(parts)
