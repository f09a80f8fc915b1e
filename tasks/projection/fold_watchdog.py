"""Watching over folds, so that one that hangs or kills its process can be traced to its event.

A crash rolls back whatever its transaction recorded. So a note is committed before the folds start and removed when
they end, and the next holder of the lock who finds a note knows of a death. That holder is careful: it notes each
event before folding it, so a second death names the event.
"""

import faulthandler
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic
from types import FrameType

from models.projector import Projector
from tasks.database import Transaction
from tasks.errors import Outage
from tasks.service import Service
from tasks.work import SLICE_SECONDS

_GRACE_SECONDS = 3  # After the time limit, for a fold that Python cannot interrupt.

# A note from before the server started tells of an outage, not of a death.
_LAST_DEATH = """
    SELECT events, careful, position FROM projection_engine.folds_in_progress
    WHERE name = %s AND started_at > pg_postmaster_start_time()
"""
_NOTE = """
    INSERT INTO projection_engine.folds_in_progress (name, events, careful, position) VALUES (%s, %s, %s, %s)
    ON CONFLICT (name) DO UPDATE
    SET events = excluded.events, careful = excluded.careful, position = excluded.position, started_at = now()
"""
_CLEAR = "DELETE FROM projection_engine.folds_in_progress WHERE name = %s"


class TimedOut(BaseException):
    """Not an `Exception`, so that a fold's own handlers let it pass."""


@dataclass(frozen=True)
class Death:
    events: int
    careful: bool
    position: int | None


def idle_limit(projector: Projector) -> float:
    """How long a transaction may have to wait for one of the projector's folds."""
    return projector.time_limit + SLICE_SECONDS + _GRACE_SECONDS + 1


class Watch:
    """With a name, the caller holds the lock for that name in `tx`. Without one, only time is watched."""

    def __init__(self, service: Service, projector: Projector, tx: Transaction | None = None, name: str = "") -> None:
        self._service = service
        self._limit = projector.time_limit
        # Only the main thread can be interrupted, and any other that hangs would hold up the appends behind it.
        self._interruptible = threading.current_thread() is threading.main_thread()
        self._may_end_process = service.expendable or not self._interruptible
        self._held = [tx] if tx else []
        self._name = name
        self._events = 0
        self._noted: int | None = None
        self._fold_started: float | None = None
        self._slice_ends = 0.0
        self._slice_started = False
        found = tx.row(_LAST_DEATH, [name]) if tx and name else None
        self.death = Death(*found) if found and not service.presence.survived(name) else None
        self.careful = self.death is not None
        self.suspect: int | None = None  # An event to note even when not careful.
        self.overdue = False

    @contextmanager
    def running(self, events: int) -> Iterator[None]:
        self._events = events
        self._note(None)
        try:
            with self._alarm():
                yield
        except Exception:
            self._clear()
            raise
        finally:
            self.rest(note=False)
        self._clear()

    @contextmanager
    def holding(self, tx: Transaction) -> Iterator[None]:
        """Keep another transaction alive too. It has the connection that notes would use."""
        self._held.append(tx)
        try:
            yield
        finally:
            self._held.pop()

    def folding(self, position: int) -> None:
        """Call before each event."""
        self._fold_started = None
        if self.careful or self._noted is not None or position == self.suspect:
            self._note(position if self.careful or position == self.suspect else None)
        now = monotonic()
        if now >= self._slice_ends:
            self._next_slice()
            now = monotonic()
        self._fold_started = now

    def rest(self, *, note: bool = True) -> None:
        """Call before waiting for the database, which is no event's fault."""
        self._fold_started = None
        if self._slice_started and self._may_end_process:
            faulthandler.cancel_dump_traceback_later()
        self._slice_started, self._slice_ends = False, 0.0
        if note and self._noted is not None:
            self._note(None)

    def keep_alive(self) -> None:
        for tx in self._held:
            tx.run("SELECT")

    def _next_slice(self) -> None:
        if self._slice_started:
            self.overdue = True
            self.keep_alive()
        self._slice_started, self._slice_ends = True, monotonic() + SLICE_SECONDS
        if self._may_end_process:
            seconds = SLICE_SECONDS + self._limit + _GRACE_SECONDS
            faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__ or sys.stderr)

    def _note(self, position: int | None) -> None:
        if self._name and len(self._held) == 1:
            self._service.database.run(_NOTE, [self._name, self._events, self.careful, position])
            self._noted = position

    def _clear(self) -> None:
        if self._name:
            try:
                self._service.database.run(_CLEAR, [self._name])
            except Outage:  # The note stays, and would pass for a death.
                self._service.presence.announce_survival(self._name)

    @contextmanager
    def _alarm(self) -> Iterator[None]:
        if not self._interruptible:
            yield
            return
        tick = min(self._limit / 4, 1.0)
        handler = signal.signal(signal.SIGALRM, self._check_time)
        timer = signal.setitimer(signal.ITIMER_REAL, tick, tick)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, *timer)
            signal.signal(signal.SIGALRM, handler)

    def _check_time(self, _signal: int, _frame: FrameType | None) -> None:
        if self._fold_started is not None and monotonic() - self._fold_started > self._limit:
            self._fold_started = None
            raise TimedOut(f"the fold ran past its time limit of {self._limit:g} s")
