"""The deadline on every wait for PostgreSQL.

A proxy can keep a socket open and forward nothing, which neither TCP keepalives nor the server's timeouts notice. A
fixed timeout would also end index builds and large scans. So when a statement has waited in silence for a while, a
thread asks over a new connection whether the server is working on it, and drops the connection if it is not.

Each statement starts with a comment that names its connection, because PgBouncer hides the backend's pid.
"""

import os
import secrets
import selectors
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from threading import Lock, Thread
from time import monotonic, sleep
from typing import Any
from weakref import WeakSet

import psycopg2
import psycopg2.extensions

from tasks.db.errors import DISK_FULL
from tasks.db.prepared import Plans
from tasks.db.timing import DatabaseTiming

_TCP_INFO_BYTES = slice(120, 136)  # tcpi_bytes_acked and tcpi_bytes_received in Linux's struct tcp_info.
_WORKING = """
    SELECT tag FROM pg_stat_activity, unnest(%s::text[]) tag
    WHERE starts_with(query, tag) AND state = 'active' AND coalesce(wait_event, '') NOT IN ('ClientRead', 'ClientWrite')
"""
# An idle session holds no lock, and under PgBouncer it is about to serve another client.
_END_SESSIONS = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity, unnest(%s::text[]) tag
    WHERE starts_with(query, tag) AND state <> 'idle'
"""


def _new_tag() -> str:
    return f"/* {secrets.token_hex(8)} */ "


class _Cursor(psycopg2.extensions.cursor):
    def execute(self, sql: Any, parameters: Any = None) -> None:
        self._monitored(super().execute, self.mogrify(sql, parameters))

    def copy_expert(self, sql: Any, file: Any, size: int = 8192) -> None:
        self._monitored(super().copy_expert, sql.encode(), file, size)

    def _monitored(self, send: Callable[..., None], sql: bytes, *arguments: Any) -> None:
        connection: Any = self.connection
        connection.wait, queued, connection.queued = _Wait(connection, monotonic()), connection.queued, b""
        try:
            send(connection.tag.encode() + queued + sql, *arguments)
        except psycopg2.Error as error:
            if error.pgcode == DISK_FULL:
                connection.on_full_disk(error.diag.message_primary)
            if connection.why_dropped:
                raise psycopg2.OperationalError(connection.why_dropped) from None
            raise
        finally:
            connection.wait = None


class MonitoredConnection(psycopg2.extensions.connection):
    """A connection in autocommit mode, so that BEGIN and COMMIT are monitored like any other statement."""

    def __init__(self, timing: DatabaseTiming, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.autocommit, self.cursor_factory = True, _Cursor
        self.tag, self.timing = _new_tag(), timing
        self.queued = b""  # Statements that are sent with the next one.
        self.plans = Plans(timing.plan_lifetime)
        self.opened_at = monotonic()
        self.unknown_seconds = timing.monitor_unknown
        self.wait: _Wait | None = None
        self.why_dropped: str | None = None
        self.on_full_disk: Callable[[str], None] = lambda error: None


@dataclass
class _Wait:
    """One statement's wait, as the monitor sees it."""

    connection: MonitoredConnection
    alive_at: float  # The last sign of progress.
    byte_counts: bytes = b""
    missed_at: float | None = None  # When the server first said that it is not working on the statement.

    @property
    def silence(self) -> float:
        return monotonic() - self.alive_at

    def progressed(self) -> None:
        self.alive_at, self.missed_at = monotonic(), None

    def is_suspect(self) -> bool:
        """Whether the statement has been silent for so long that the server should be asked about it."""
        counts = b""
        with suppress(OSError, psycopg2.Error, AttributeError), self._socket() as shared:  # Only Linux has TCP_INFO.
            counts = shared.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO_BYTES.stop)[_TCP_INFO_BYTES]
        if self.byte_counts and counts != self.byte_counts:
            self.progressed()
        self.byte_counts = counts
        timing = self.connection.timing
        return self.silence >= (timing.monitor_quiet if any(counts) else timing.monitor_uncounted)

    def is_lost(self, working: bool) -> bool:
        """Whether the server has denied working on the statement for `monitor_confirm` seconds."""
        if working:
            self.progressed()
            return False
        self.missed_at = self.missed_at or monotonic()
        return monotonic() - self.missed_at >= self.connection.timing.monitor_confirm and self.is_current()

    def is_current(self) -> bool:
        return self.connection.wait is self

    def interrupt(self, why: str) -> None:
        """Shutting the socket down wakes the thread that waits on it."""
        with suppress(OSError, psycopg2.Error), self._socket() as shared:
            if self.is_current():
                self.connection.why_dropped = f"a connection was dropped after {self.silence:.0f} s of silence; {why}"
                shared.shutdown(socket.SHUT_RDWR)

    def _socket(self) -> socket.socket:
        return socket.socket(fileno=os.dup(self.connection.fileno()))


class ConnectionMonitor:
    """Watches its connections from a thread, which runs while any of them is open.

    A forked child has no such thread, and leaves its parent's connections alone.
    """

    def __init__(self, connect: Callable[..., Any], timing: DatabaseTiming) -> None:
        self._connect, self._timing = connect, timing
        self._connections: WeakSet[MonitoredConnection] = WeakSet()
        self._lock = Lock()
        self._running = False
        self._lost_at = float("-inf")

    def connect(self) -> MonitoredConnection:
        connection: MonitoredConnection = self._connect(connection_factory=partial(MonitoredConnection, self._timing))
        with self._lock:
            self._connections.add(connection)
            if not self._running:
                Thread(target=self._run, name="connection monitor", daemon=True).start()
                self._running = True
        return connection

    def distrusts(self, connection: MonitoredConnection) -> bool:
        """Whether the connection was open when another was lost. The same cause has probably broken it too."""
        return connection.opened_at < self._lost_at

    def _run(self) -> None:
        while (waits := self._current_waits()) is not None:
            if suspects := [wait for wait in waits if wait.is_suspect()]:
                self._examine(suspects)
            sleep(self._timing.monitor_tick)

    def _current_waits(self) -> list[_Wait] | None:
        """The waits in progress, or None once every connection is closed."""
        with self._lock:
            waits = [one.wait for one in self._connections if not one.closed]
            self._running = bool(waits)
        return [wait for wait in waits if wait] if waits else None

    def _examine(self, suspects: Sequence[_Wait]) -> None:
        try:
            with _probe(self._connect, self._timing.monitor_probe) as ask:
                self._drop_the_lost(suspects, ask)
        except _Unreachable:
            for wait in suspects:
                if wait.is_suspect() and wait.silence >= self._timing.monitor_unreachable:
                    self._drop(wait, "new connections get no answer either")
        except (psycopg2.Error, OSError):
            for wait in suspects:
                if wait.is_suspect() and wait.silence >= wait.connection.unknown_seconds:
                    self._drop(wait, "the server could not be asked whether it is working on the statement")

    def _drop_the_lost(self, suspects: Sequence[_Wait], ask: Callable[[str, list[str]], list[str]]) -> None:
        own = _new_tag()
        working = ask(own + _WORKING, [own, *(wait.connection.tag for wait in suspects)])
        if own not in working:  # As with track_activities off, or a proxy that strips comments.
            raise psycopg2.NotSupportedError
        if lost := [wait for wait in suspects if wait.is_suspect() and wait.is_lost(wait.connection.tag in working)]:
            try:
                ask(_END_SESSIONS, [wait.connection.tag for wait in lost])  # First, as the process may exit at once.
            finally:
                for wait in lost:
                    self._drop(wait, "the server is not working on its statement, so a proxy or the network lost it")

    def _drop(self, wait: _Wait, why: str) -> None:
        self._lost_at = monotonic()
        wait.interrupt(why)


class _Unreachable(Exception):
    """A new connection was neither accepted nor refused."""


@contextmanager
def _probe(connect: Callable[..., Any], seconds: float) -> Iterator[Callable[[str, list[str]], list[str]]]:
    """Open a new connection, and give a function that queries it. It is asynchronous, so its waits can time out."""

    def ask(sql: str, tags: list[str]) -> list[str]:
        cursor = connection.cursor()
        cursor.execute(sql, [tags])
        _finish(connection, seconds, TimeoutError)
        return [row[0] for row in cursor]

    with closing(connect(async_=True)) as connection:
        _finish(connection, seconds, _Unreachable)
        yield ask


def _finish(connection: Any, seconds: float, timed_out: type[Exception]) -> None:
    deadline = monotonic() + seconds
    while (state := connection.poll()) != psycopg2.extensions.POLL_OK:
        with selectors.PollSelector() as selector:
            reading = state == psycopg2.extensions.POLL_READ
            selector.register(connection, selectors.EVENT_READ if reading else selectors.EVENT_WRITE)
            if not selector.select(deadline - monotonic()):
                raise timed_out
