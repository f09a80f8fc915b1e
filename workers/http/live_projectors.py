"""The server's side of a live projector: it keeps the projector's process running, and buffers its latest updates."""

import asyncio
import logging
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from operator import attrgetter
from time import monotonic
from typing import Any

import msgspec

from models.projection.live import Live, Summary
from tasks.journal.cursors import Interest
from tasks.projection.live_runner import Update
from workers.http import frames
from workers.http.live_process import StepHeader

log = logging.getLogger(__name__)

KEPT_BYTES = 8 * 2**20
KEPT_STEPS = 5000
_LINGER_SECONDS = 10  # Keep a summary running this long without subscribers, in case a page is reloading.
_RESTART_SECONDS = (1, 2, 5, 15, 60)


class Step:
    """The updates from one batch of events. They are decoded only when a client needs them."""

    def __init__(self, name: str, position: int, data: bytes) -> None:
        self.name = name
        self.position = position
        self.data = data

    @cached_property
    def _by_key(self) -> dict[str | None, list[Update]]:
        """The updates by ordering key. The key None holds all of them."""
        found: dict[str | None, list[Update]] = {None: msgspec.json.decode(self.data, type=list[Update])}
        for update in found[None]:
            if update.ordering_key:
                found.setdefault(update.ordering_key, []).append(update)
        return found

    def _of_person(self, keys: frozenset[str]) -> list[Update]:
        """The updates of these merged keys. An update made under a merge that is now void belongs to neither user."""
        found = (one for key in keys for one in self._by_key.get(key, ()) if one.named_key in keys)
        return sorted(found, key=attrgetter("position"))

    def frames(self, interest: Interest, after: int, person: frozenset[str] | None, *, with_ids: bool) -> bytes:
        """The frames for one client. If `interest` names a key, `person` holds the keys that are merged with it."""
        own = self._of_person(person or frozenset()) if interest.ordering_key else self._by_key[None]
        wanted = (
            one for one in own if interest.takes_type(one.event_type) and (one.position > after or not one.event_type)
        )
        if interest.limited and not interest.ordering_key:  # Sharing the updates does not share who caused them.
            wanted = (msgspec.structs.replace(one, ordering_key=None) for one in wanted)
        return frames.of_updates(self.name, wanted, with_ids=with_ids)


class Missed(Step):
    """Stands in for the updates up to `position`, which are not available."""

    def __init__(self, name: str, position: int) -> None:
        super().__init__(name, position, b"")

    def frames(self, interest: Interest, after: int, person: frozenset[str] | None, *, with_ids: bool) -> bytes:
        return frames.missed(self.name, self.position) if after < self.position else b""


@dataclass
class LiveStatus:
    state: str  # running, idle or starting
    position: int | None
    failures: int
    restarts: int
    subscribers: int


class LiveProjector:
    def __init__(self, live: Live[Any], on_update: Callable[[], object]) -> None:
        self.name = live.name
        self.on_demand = isinstance(live, Summary)
        self.steps_made = 0
        self.subscribers = 0
        self._on_update = on_update
        self._steps: deque[Step] = deque()
        self._bytes = 0
        self._missed_through = 0  # Updates up to this position predate this server, or have left the buffer.
        self._wanted = asyncio.Event()
        self._wanted_until = 0.0
        self._header = StepHeader(None, 0, 0)
        self._running = False
        self._restarts = 0
        self._erasures = 0

    def report(self) -> LiveStatus:
        state = "running" if self._running else "idle" if self.on_demand and not self.subscribers else "starting"
        return LiveStatus(state, self._header.position, self._header.failures, self._restarts, self.subscribers)

    def subscribe(self, after: int) -> int:
        """Return the number of the first step to send. A summary's subscriber starts with the latest step."""
        self.subscribers += 1
        self._wanted.set()
        kept = min(len(self._steps), 1) if self.on_demand else sum(step.position > after for step in self._steps)
        return self.steps_made - kept

    def note_erasures(self, count: int) -> None:
        """Empty the buffer after a new erasure, because any buffered update may mention the erased person."""
        if count > self._erasures:
            self._missed_through = max([self._missed_through, *(step.position for step in self._steps)])
            self._erasures, self._steps, self._bytes = count, deque(), 0

    def missed(self, after: int, *, may_have_skipped: bool) -> bytes:
        """The frame `missed`, if a client that starts after this position may lack updates.

        A summary misses nothing, because only its latest report counts.
        """
        if self.on_demand or not (may_have_skipped or after < self._missed_through):
            return b""
        return frames.missed(self.name, max(after, self._missed_through))

    def unsubscribe(self) -> None:
        self.subscribers -= 1
        self._wanted_until = monotonic() + _LINGER_SECONDS

    def steps_from(self, number: int) -> list[Step] | None:
        """The steps from this number on, or None if some have left the buffer."""
        count = self.steps_made - number
        return None if count > len(self._steps) else list(islice(reversed(self._steps), count))[::-1]

    async def run(self, position: int | None) -> None:
        """Keep the process running. After a crash it restarts at the journal's head, past the event that crashed it."""
        self._missed_through = position or 0
        while True:
            while self.on_demand and not self.subscribers:
                self._wanted.clear()
                await self._wanted.wait()
            if (status := await self._run_process(None if self.on_demand else position)) is not None:
                log.error("the live projector %s exited with status %d; restarting it empty", self.name, status)
                await asyncio.sleep(_RESTART_SECONDS[min(self._restarts, len(_RESTART_SECONDS) - 1)])
                self._restarts, position = self._restarts + 1, None

    async def _run_process(self, position: int | None) -> int | None:
        """Returns the exit status, or None if the process was stopped for lack of subscribers."""
        command = ["-P", "-m", "workers.http.live_process", self.name, *([] if position is None else [str(position)])]
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(sys.executable, *command, stdin=pipe, stdout=pipe)
        assert process.stdout
        try:
            while not self.on_demand or self.subscribers or monotonic() < self._wanted_until:
                self._header = msgspec.json.decode(await process.stdout.readuntil(), type=StepHeader)
                self.note_erasures(self._header.erasures)
                if position is None and not self._running and not self.on_demand:
                    self._keep(Missed(self.name, self._header.position or 0))
                self._running = True
                if self._header.size:
                    data = await process.stdout.readexactly(self._header.size)
                    if self._header.erasures == self._erasures:
                        self._keep(Step(self.name, self._header.position or 0, data))
                    elif not self.on_demand:
                        self._keep(Missed(self.name, self._header.position or 0))
            self._steps, self._bytes = deque(), 0
            return None
        except asyncio.IncompleteReadError:
            return await process.wait()
        finally:
            self._running = False
            with suppress(ProcessLookupError):
                process.kill()
            await process.communicate()

    def _keep(self, step: Step) -> None:
        while self._steps and (self._bytes + len(step.data) > KEPT_BYTES or len(self._steps) == KEPT_STEPS):
            oldest = self._steps.popleft()
            self._bytes -= len(oldest.data)
            self._missed_through = max(self._missed_through, oldest.position)
        self._steps.append(step)
        self._bytes += len(step.data)
        self.steps_made += 1
        self._on_update()
