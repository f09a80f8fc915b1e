"""Asking a user's pure function about rows, so that one on which it hangs or crashes costs only that row.

It runs in a thread, which is interrupted and left behind when a call overruns. A call that ends the process, or that
keeps every other thread from running, is traced to its row by the watchdog over folds.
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

# Time is counted in the ticks that this process sees, so that a pause of the whole process is no row's fault.
_TICK_SECONDS = 0.1


class Hung(Exception):
    """The function did not return in time."""


class Fatal(Exception):
    """The function cost a process."""


@dataclass(slots=True)
class Question(Generic[Answer]):
    """One row's states. `error` is that of its dead letter, if it has one."""

    row: object  # Its `repr` identifies the row after a crash.
    states: Sequence[Any]
    error: str = ""
    answers: list[Answer | BaseException] = field(default_factory=list)

    @property
    def number(self) -> int:
        return crc32(repr(self.row).encode()) + 1

    def had(self, kind: type[Exception]) -> bool:
        return self.error.startswith(f"{kind.__name__}: ")

    @property
    def open(self) -> int:
        return len(self.states) - len(self.answers)

    def fail(self, error: BaseException, leaving: int = 0) -> None:
        self.answers += [error] * (self.open - leaving)


@dataclass(frozen=True)
class Function(Generic[Answer]):
    name: str  # That of its threads and its crash marker. One process at a time asks under a name.
    words: str  # What errors call it.
    call: Callable[[Any], Answer]
    time_limit: float
    had_enough: Callable[[], bool] = lambda: False  # Asked between rows.


def ask(
    service: Service, function: Function[Answer], questions: Iterable[Question[Answer]], alive: Callable[[], object]
) -> None:
    """Gives each its answers. Once a new row hangs, the later ones are left without any, for the next step.

    `alive` is called often while this waits, to keep the caller's locks.
    """
    waiting, words = deque(questions), function.words
    hung = Hung(f"{words} did not return within {function.time_limit:g} s")
    while waiting and not function.had_enough():
        if (left_behind := calls.left_behind(function.name)) >= calls.MOST_LEFT_BEHIND:
            raise Problem(f"{left_behind} calls of {words} have not returned; fix it, and restart")
        watchdog = Watchdog(service, function, name=function.name)
        for one in waiting if watchdog.crash else (one for one in waiting if one.error):
            if one.had(Fatal) or (watchdog.crash and watchdog.crash.position == one.number):
                one.fail(Fatal(f"{words} ended or froze the process"))
            elif one.had(Hung):  # Its last state may be another matter, unless such tries have taken up many threads.
                one.fail(hung, leaving=int(left_behind < calls.MOST_LEFT_BEHIND // 2))
        if late := _Asker(function, waiting, watchdog).until_late(alive):
            late.answers.append(hung)
            if not late.had(Hung):
                late.error, waiting = f"{Hung.__name__}: {hung}", deque([late])


class _Asker(threading.Thread, Generic[Answer]):
    def __init__(self, function: Function[Answer], waiting: deque[Question[Answer]], watchdog: Watchdog) -> None:
        super().__init__(name=function.name, daemon=True)
        self._call, self._had_enough = function.call, function.had_enough
        self._waiting, self._watchdog = waiting, watchdog
        self._ticks, self._limit = 0, ceil(function.time_limit / _TICK_SECONDS)
        self._target = c_ulong()  # Its id while it runs. Afterwards another thread may get that id.
        self._under_way: dict[int, Question[Answer]] = {}  # By its last tick. Whoever pops it records the outcome.

    def until_late(self, keep_alive: Callable[[], object]) -> Question[Answer] | None:
        """Returns the question that was being asked when a call overran."""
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
            while self._waiting and self._answer(self._waiting.popleft()) and not self._had_enough():
                pass
            self._target.value = 0

    def _answer(self, question: Question[Answer]) -> bool:
        """False if this thread was left behind."""
        # One that has hung gets little time again, since other rows wait meanwhile.
        limit = 1 if question.error and question.had(Hung) else self._limit
        number = question.number if self._watchdog.isolating else None
        for state in question.states[len(question.answers) :]:
            self._watchdog.folding(number)
            self._under_way[deadline := self._ticks + limit] = question
            try:
                answer: Answer | BaseException = self._call(state)
            except BaseException as error:
                answer = error
            if self._under_way.pop(deadline, None) is None:
                return False
            question.answers.append(answer)
        return True
