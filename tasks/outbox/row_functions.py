"""Running a user's pure function on rows, so that a hang or a crash fails only the row that caused it.

The function runs in a thread, which is interrupted and abandoned when a call times out. If a call ends the process, or
keeps every other thread from running, the fold watchdog isolates its row.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from ctypes import c_ulong
from dataclasses import dataclass, field
from math import ceil
from typing import Any, Generic, TypeVar
from zlib import crc32

from models.projection.driver import TimedOut
from tasks.db.errors import Problem
from tasks.outbox import calls
from tasks.projection.fold_watchdog import Watchdog, interrupt
from tasks.runtime.service import Service

Answer = TypeVar("Answer")

# Time limits count the ticks that this process sees, so that no row is blamed when the whole process is suspended.
_TICK_SECONDS = 0.1


class Hung(Exception):
    """The function did not return in time."""


class Fatal(Exception):
    """The function ended or froze the process."""


@dataclass(slots=True)
class RowJob(Generic[Answer]):
    """The states of one row to run the function on, and the result or exception for each so far."""

    row: object  # Its `repr` identifies the row after a crash.
    states: Sequence[Any]
    error: str = ""  # From the row's dead letter, if it has one.
    answers: list[Answer | BaseException] = field(default_factory=list)

    @property
    def number(self) -> int:
        return crc32(repr(self.row).encode()) + 1

    def failed_with(self, kind: type[Exception]) -> bool:
        return self.error.startswith(f"{kind.__name__}: ")

    @property
    def unanswered(self) -> int:
        return len(self.states) - len(self.answers)

    def fail(self, error: BaseException, leaving: int = 0) -> None:
        self.answers += [error] * (self.unanswered - leaving)


@dataclass(frozen=True)
class Function(Generic[Answer]):
    name: str  # Names its threads and its crash marker. Only one process at a time may use a name.
    label: str  # How error messages refer to the function.
    call: Callable[[Any], Answer]
    time_limit: float
    should_stop: Callable[[], bool] = lambda: False  # Checked between rows.


def evaluate(
    service: Service, function: Function[Answer], jobs: Iterable[RowJob[Answer]], alive: Callable[[], object]
) -> None:
    """Fills in each job's `answers`. If a row hangs for the first time, the later jobs are left for the next round.

    `alive` is called often during the wait, to keep the caller's locks.
    """
    waiting, label = deque(jobs), function.label
    hung = Hung(f"{label} did not return within {function.time_limit:g} s")
    while waiting and not function.should_stop():
        if (left_behind := calls.left_behind(function.name)) >= calls.MOST_LEFT_BEHIND:
            raise Problem(f"{left_behind} calls of {label} have not returned; fix it, and restart")
        watchdog = Watchdog(service, function, name=function.name)
        for one in waiting if watchdog.crash else (one for one in waiting if one.error):
            if one.failed_with(Fatal) or (watchdog.crash and watchdog.crash.position == one.number):
                one.fail(Fatal(f"{label} ended or froze the process"))
            # Its last state may work, so try that one, unless hung calls already hold many threads.
            elif one.failed_with(Hung):
                one.fail(hung, leaving=int(left_behind < calls.MOST_LEFT_BEHIND // 2))
        if late := _Evaluator(function, waiting, watchdog).run_until_timeout(alive):
            late.answers.append(hung)
            if not late.failed_with(Hung):
                late.error, waiting = f"{Hung.__name__}: {hung}", deque([late])


class _Evaluator(threading.Thread, Generic[Answer]):
    def __init__(self, function: Function[Answer], waiting: deque[RowJob[Answer]], watchdog: Watchdog) -> None:
        super().__init__(name=function.name, daemon=True)
        self._call, self._should_stop = function.call, function.should_stop
        self._waiting, self._watchdog = waiting, watchdog
        self._ticks, self._limit = 0, ceil(function.time_limit / _TICK_SECONDS)
        self._target = c_ulong()  # The thread's id while it runs, and then 0, since the id may be reused.
        # The running job, by its deadline in ticks. The thread that pops it records the outcome.
        self._under_way: dict[int, RowJob[Answer]] = {}

    def run_until_timeout(self, keep_alive: Callable[[], object]) -> RowJob[Answer] | None:
        """Starts the thread and waits for it. Returns the job whose call timed out, if any."""
        self.start()
        while self.is_alive():
            for deadline in list(self._under_way):
                if self._ticks > deadline and (late := self._under_way.pop(deadline, None)):
                    interrupt(self._target)
                    self._watchdog.pause()
                    return late
            self.join(_TICK_SECONDS)
            self._ticks += 1
            if self.is_alive():
                keep_alive()
        return None

    def run(self) -> None:
        self._target.value = threading.get_ident()
        with suppress(TimedOut), self._watchdog.marking(len(self._waiting)):
            while self._waiting and self._answer(self._waiting.popleft()) and not self._should_stop():
                pass
            self._target.value = 0

    def _answer(self, job: RowJob[Answer]) -> bool:
        """Returns False if a call timed out, so that this thread was abandoned."""
        # A row that has hung before gets a single tick, since other rows wait meanwhile.
        limit = 1 if job.error and job.failed_with(Hung) else self._limit
        number = job.number if self._watchdog.isolating else None
        for state in job.states[len(job.answers) :]:
            self._watchdog.folding(number)
            self._under_way[deadline := self._ticks + limit] = job
            try:
                answer: Answer | BaseException = self._call(state)
            except BaseException as error:
                answer = error
            if self._under_way.pop(deadline, None) is None:
                return False
            job.answers.append(answer)
        return True
