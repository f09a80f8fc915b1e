"""The watchdog over folds. It stops a fold that overruns, and isolates the event whose fold kills the process.

A process that finds a crash marker from the lock's last holder works in isolating mode. It writes each event's position
to the marker before folding it, so a second crash identifies the event. If the second crash is outside any fold, as
while writing a huge row, the lane halves its batch until one event is left.
"""

import ctypes
import faulthandler
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from math import inf
from time import monotonic
from typing import Protocol

from models.projection.driver import TimedOut
from models.projection.projector import Projector
from tasks.db.database import Statements
from tasks.db.errors import TooSlow
from tasks.projection.crash_markers import Crash, Marker
from tasks.runtime.service import Service


class _Limited(Protocol):
    @property
    def time_limit(self) -> float: ...


def idle_limit(service: Service, projector: Projector) -> float:
    """How long a transaction may have to wait for one of the projector's folds."""
    return projector.time_limit + service.timing.task_slice + service.timing.fold_grace + 1


def interrupt(thread: ctypes.c_ulong) -> None:
    """Raise TimedOut in another thread, as soon as that thread runs Python code.

    The call reads the thread's id while it holds the GIL. So a thread that has set the id to 0 is not interrupted.
    """
    ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(TimedOut))


class Watchdog:
    """Limits the time of each fold. Given a `name`, it also keeps a crash marker, under the lock that `held` has."""

    def __init__(
        self,
        service: Service,
        of: _Limited,
        held: Statements | None = None,
        name: str = "",
        limit: float = inf,
    ) -> None:
        self._limit, self._timing = min(of.time_limit, limit), service.timing
        # Outside the main thread a system call cannot be interrupted, and would hold up the appends behind it.
        self._in_main_thread = threading.current_thread() is threading.main_thread()
        self._may_end_process = service.expendable or not self._in_main_thread
        self._held = [held] if held else []
        self._marker = Marker(service, name, Crash) if name else None
        self._events = 0
        self._marked: int | None = None
        self._fold_started: float | None = None
        self._stopped: float | None = None  # When the last fold that overran was started.
        self._thread = ctypes.c_ulong()  # The thread to interrupt. The end of a fold sets it to 0.
        self._slice_ends = 0.0
        self._slice_started = False
        self.crash = self._marker.read() if self._marker else None
        self.isolating = self.crash is not None
        self.suspect: int | None = None  # An event whose position goes in the marker even when not isolating.
        # The event to blame for a crash outside any fold, as while writing rows.
        self.blamed_position: int | None = None
        self.digests: Mapping[int, str] = {}  # The values for `Crash.digests`, by position.
        self.overdue = False  # Whether the folds have run for longer than `task_slice`.
        self.last: int | None = None  # The position of the last event whose fold was begun.

    @property
    def crashed_outside_folds(self) -> bool:
        """Whether the last crash happened while isolating, but in no fold. A row or batch may not fit in memory."""
        return self.crash is not None and self.crash.isolating and self.crash.position is None

    @contextmanager
    def running(self, events: int) -> Iterator[None]:
        alarm = self._signalled if self._in_main_thread else self._watched
        try:
            with self.marking(events), alarm(min(self._limit / 4, 1.0)):
                yield
        except TimedOut as error:  # The fold had just returned, so the driver could not blame its event.
            self._clear()
            raise TooSlow(str(error)) from None

    @contextmanager
    def marking(self, events: int) -> Iterator[None]:
        """Like `running`, for a caller that interrupts overruns itself."""
        self._events = events
        self._mark(None)
        try:
            yield
        except Exception:
            self._clear()
            raise
        finally:
            self.pause(mark=False)
        self._clear()

    def still_to_search(self, events: int) -> None:
        """Record that one of the next `events` events caused the last crash, so that the next batch halves them."""
        if self._marker and events > 0:
            self._marker.write(Crash(events, isolating=True))

    @contextmanager
    def holding(self, tx: Statements) -> Iterator[None]:
        """Keep this transaction from timing out while folds run."""
        self._held.append(tx)
        try:
            yield
        finally:
            self._held.pop()

    def folding(self, position: int | None) -> None:
        """Call this before folding each event, or with None before the projector's code runs on many events."""
        self._fold_started, self._thread.value = None, 0
        if self.isolating or self._marked is not None or (position and position == self.suspect):
            self._mark(position if self.isolating or (position and position == self.suspect) else None)
        now = monotonic()
        if now >= self._slice_ends:
            self._next_slice()
            now = monotonic()
        self._fold_started, self.last = now, position or self.last

    def pause(self, *, mark: bool = True) -> None:
        """Stop the clock. Call this before waiting for the database, so that no event is blamed for the wait."""
        self._fold_started, self._thread.value = None, 0
        if self._slice_started and self._may_end_process:
            faulthandler.cancel_dump_traceback_later()
        self._slice_started, self._slice_ends = False, 0.0
        if mark and (self._marked or self.blamed_position):
            self._mark(None)

    def keep_alive(self) -> None:
        if self._held:
            self._held[-1].keep_alive()

    def _next_slice(self) -> None:
        if self._slice_started:
            self.overdue = True
            self.keep_alive()
        self._slice_started = True
        self._slice_ends = min([monotonic() + self._timing.task_slice, *(tx.deadline for tx in self._held)])
        if self._may_end_process:
            seconds = self._timing.task_slice + self._limit + self._timing.fold_grace
            faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__ or sys.stderr)

    def _mark(self, position: int | None) -> None:
        if self._marker:
            digests = [self.digests[position]] if position and position in self.digests else [*self.digests.values()]
            self._marker.write(Crash(self._events, self.isolating, position or self.blamed_position, digests))
            self._marked = position

    def _clear(self) -> None:
        if self._marker:
            self._marker.clear()

    def _if_overrun(self, stop: Callable[[], object]) -> None:
        if (started := self._fold_started) and started != self._stopped and monotonic() - started > self._limit:
            self._stopped = started
            stop()

    @contextmanager
    def _signalled(self, tick: float) -> Iterator[None]:
        def stop() -> None:
            raise TimedOut(f"the fold ran past its time limit of {self._limit:g} s")

        handler = signal.signal(signal.SIGALRM, lambda *_: self._if_overrun(stop))
        timer = signal.setitimer(signal.ITIMER_REAL, tick, tick)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, *timer)
            signal.signal(signal.SIGALRM, handler)

    @contextmanager
    def _watched(self, tick: float) -> Iterator[None]:
        """Interrupt overruns outside the main thread, which signals do not reach, from a watching thread."""
        ended, thread = threading.Event(), threading.get_ident()

        def watch() -> None:
            while not ended.wait(tick):
                self._thread.value = thread  # Before the check, so that a fold which ends after it is spared.
                self._if_overrun(lambda: interrupt(self._thread))

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            ended.set()
