"""Calling a sink from threads, with a time limit. Python cannot stop a call, so one that is late is left behind."""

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
    """An item's time passed while it waited for its turn, so the receiver was not called. Its line goes on."""


class _Over(Exception):
    """This thread makes no further call."""


def left_behind(name: str) -> int:
    return sum(one.name == name for one in threading.enumerate())


class Calls:
    """After as many failures as there are threads, and no success, the receiver seems to be down: no line starts."""

    def __init__(self, name: str, policy: Policy, send: Send, *, answered: bool = False) -> None:
        self.name, self.policy, self.send, self._answered = name, policy, send, answered
        self._under_way: dict[threading.Thread, tuple[Sequence[Any], float]] = {}  # Whoever pops one records it.
        self.outcomes: Outcomes = []
        self.stopped = False  # A call overran, or the receiver asked for a pause.
        self.before_last_taken = 0  # How many outcomes there were when the last call that was taken began.

    def run(self, lines: Sequence[Line], seconds: float) -> Self:
        """The first call is always made, and others start for `seconds`."""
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
        while self._lines and (self._answered or len(self.outcomes) < self.policy.concurrency):
            with suppress(BaseException):  # It ends the line. `_call` has recorded it.
                for batch in self._lines.popleft():
                    list(bisection.failing(batch, self._call, lambda error: isinstance(error, Expired | Halve)))

    def _call(self, batch: Sequence[Any]) -> None:
        if self.stopped or ((before := len(self.outcomes)) and monotonic() > self._ends):
            raise _Over
        thread, error = threading.current_thread(), None
        self._under_way[thread] = batch, monotonic()
        try:
            self.send(batch)
        except BaseException as raised:
            error = raised
        if (in_time := self._under_way.pop(thread, None)) is None or isinstance(error, RetryAfter):
            self.stopped = True
        if not in_time:
            raise _Over
        self.outcomes.append((batch, error))
        if error:
            raise error
        self._answered, self.before_last_taken = True, max(self.before_last_taken, before)
