"""Calling a sink from threads, with a time limit. Python cannot stop a call, so a late one is left running."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any, Self

from models.projection.reactions import RetryAfter
from tasks.db import bisection
from tasks.db.errors import Outage
from tasks.outbox.policy import Halve, Outcomes, Policy

Line = Sequence[Sequence[Any]]  # Batches that are sent in order, until one fails.
Send = Callable[[Sequence[Any]], object]

MOST_LEFT_BEHIND = 256


class Expired(Exception):
    """An item expired before it could be sent, so the receiver was not called. The rest of its line is still sent."""


class _Stop(Exception):
    """This thread must make no further call."""


def left_behind(name: str) -> int:
    """How many threads of this name still run, as they do after a call times out."""
    return sum(one.name == name for one in threading.enumerate())


class Calls:
    """The calls of one round.

    If as many calls fail as there are threads and none succeeds, the receiver seems to be down, so no further line
    starts.
    """

    def __init__(self, name: str, policy: Policy, send: Send, *, has_succeeded: bool = False) -> None:
        self.name, self.policy, self.send, self._has_succeeded = name, policy, send, has_succeeded
        # Each thread's batch and start time. The thread that pops an entry records its outcome.
        self._under_way: dict[threading.Thread, tuple[Sequence[Any], float]] = {}
        self.outcomes: Outcomes = []
        self.stopped = False  # A call overran, or the receiver asked for a pause.
        self.before_last_success = 0  # How many outcomes there were when the last successful call began.

    def run(self, lines: Sequence[Line], seconds: float) -> Self:
        """Sends the lines. The first call is always made, and later calls start only within `seconds`."""
        self._lines, self._ends = deque(lines), monotonic() + seconds
        if lines and (hung := left_behind(self.name)) >= MOST_LEFT_BEHIND:
            error = Outage(f"{hung} earlier calls have not returned; give the sender a timeout, and restart")
            self.outcomes.append((lines[0][0], error))
            return self
        count = min(self.policy.concurrency, len(lines))
        threads = [threading.Thread(target=self._work, name=self.name, daemon=True) for _ in range(count)]
        for thread in threads:
            thread.start()
        for thread in threads:
            self._wait_for(thread)
        return self

    def _wait_for(self, thread: threading.Thread) -> None:
        limit = self.policy.time_limit
        while thread.is_alive():
            call = self._under_way.get(thread)
            if (left := call[1] + limit - monotonic() if call else limit) > 0:
                thread.join(min(left, threading.TIMEOUT_MAX))
            elif late := self._under_way.pop(thread, None):
                self.stopped = True
                self.outcomes.append((late[0], Outage(f"the receiver did not answer within {limit:g} s")))
                return

    def _work(self) -> None:
        while self._lines and (self._has_succeeded or len(self.outcomes) < self.policy.concurrency):
            with suppress(BaseException):  # An error ends the line. `_call` has recorded it.
                for batch in self._lines.popleft():
                    list(bisection.failing(batch, self._call, lambda error: isinstance(error, Expired | Halve)))

    def _call(self, batch: Sequence[Any]) -> None:
        if self.stopped or ((before := len(self.outcomes)) and monotonic() > self._ends):
            raise _Stop
        thread, error = threading.current_thread(), None
        self._under_way[thread] = batch, monotonic()
        try:
            self.send(batch)
        except BaseException as raised:
            error = raised
        if (in_time := self._under_way.pop(thread, None)) is None or isinstance(error, RetryAfter):
            self.stopped = True
        if not in_time:
            raise _Stop
        self.outcomes.append((batch, error))
        if error:
            raise error
        self._has_succeeded, self.before_last_success = True, max(self.before_last_success, before)
