"""Pooled transactions on PostgreSQL.

PgBouncer may sit in between, with a pool of any size. So settings are made with SET LOCAL, and `Database` refuses a
second connection to a thread that already holds one. Work that needs several transactions under one lock uses
`Database.exclusively`. The check cannot see a thread that holds a connection while it waits for another thread, so pass
the connection to that other thread.
"""

import io
import select
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from functools import partial
from math import inf
from threading import RLock, get_ident
from time import monotonic
from typing import Any

import msgspec
import psycopg2
import psycopg2.extensions
import psycopg2.extras
from sqlalchemy.exc import TimeoutError as PoolTimeout
from sqlalchemy.pool import QueuePool

from tasks.db.connection_monitor import ConnectionMonitor, MonitoredConnection
from tasks.db.errors import Outage, Overrun, Problem, Unwritable, ends_the_transaction, translated
from tasks.db.prepared import Frequent
from tasks.db.timing import DatabaseTiming

Parameters = Mapping[str, Any] | Sequence[Any] | None

APPLICATION_NAME = "progress-projection-service"
FORMAT = 3  # The highest stored format that this code understands. See `tasks.db.formats`.
DECLARE_FORMAT = f"SET LOCAL projection_engine.format = {FORMAT};"
_STYLES = "SET LOCAL timezone = 'UTC'; SET LOCAL intervalstyle = postgres; SET LOCAL extra_float_digits = 1;"
_SETTINGS = f"SET LOCAL jit = off; {_STYLES} {DECLARE_FORMAT}"
# The engine reads and writes by key. A table can outgrow its statistics in a second, so the planner is forced to use
# indexes.
_BY_KEY = """
    SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL enable_hashjoin = off;
    SET LOCAL enable_mergejoin = off; SET LOCAL max_parallel_workers_per_gather = 0;
"""
# No server timeout ends a client that froze during a COPY, while reading a result, or just after an error (which undoes
# SET LOCAL). Such a client would keep its locks.
_CUT_OFF_FROZEN = """
    SELECT pg_stat_clear_snapshot();
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = session_user AND application_name = %(name)s
      AND state IN ('active', 'idle in transaction (aborted)') AND wait_event IN ('ClientRead', 'ClientWrite')
      AND state_change < statement_timestamp() - %(seconds)s * interval '1 second'
"""
_LIMIT_STATEMENTS = """
    SELECT set_config('statement_timeout', ceil(1000 * least(
        nullif(extract(epoch FROM current_setting('statement_timeout')::interval), 0), %s
    ))::text, true)
"""
_END_HOLDER = "SELECT pg_terminate_backend(pid) FROM pg_locks WHERE pid = %s AND locktype = 'advisory' LIMIT 1"


class SecondConnection(RuntimeError):
    """A thread asked for a second connection. This bug would hang behind a pooler that has no connection free."""


class Statements:
    """The ways to run a statement and take its result."""

    deadline = inf  # A time on the monotonic clock, after which a transaction starts no more statements.

    def run(self, sql: str, parameters: Parameters = None) -> Any:
        """Returns the cursor, which holds the whole result."""
        raise NotImplementedError

    def rows(self, sql: str, parameters: Parameters = None) -> list[tuple[Any, ...]]:
        cursor = self.run(sql, parameters)
        try:
            rows: list[tuple[Any, ...]] = cursor.fetchall()
        except ValueError as error:  # Such as a year past 9999, written by hand.
            raise Unwritable(f"a stored value cannot be read: {error}") from None
        return rows

    def row(self, sql: str, parameters: Parameters = None) -> Any:
        return self.run(sql, parameters).fetchone()

    def value(self, sql: str, parameters: Parameters = None) -> Any:
        row = self.row(sql, parameters)
        return None if row is None else row[0]

    def values(self, sql: str, parameters: Parameters = None) -> list[Any]:
        return [row[0] for row in self.rows(sql, parameters)]

    def records(self, sql: str, parameters: Parameters = None) -> list[Any]:
        """Each row as a dict, whose type the caller declares."""
        cursor = self.run(sql, parameters)
        names = [column.name for column in cursor.description]
        return [dict(zip(names, row, strict=True)) for row in cursor]

    def keep_alive(self) -> None:
        """Restart the session's idle timeout. Raises if the session, and with it any lock, has been lost."""
        self.run("SELECT")


class Transaction(Statements):
    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self.after_commit: list[Callable[[], object]] = []
        self.wake_ups: list[Any] = []

    def run(self, sql: str, parameters: Parameters = None, *, before: str = "") -> Any:
        if monotonic() > self.deadline:
            raise Overrun("the transaction has run past its time limit")
        try:
            cursor = self._connection.cursor()
            if isinstance(sql, Frequent):
                self._connection.plans.execute(cursor, sql, parameters, before)
            else:
                cursor.execute(before + sql, parameters)
        except psycopg2.Error as error:
            raise translated(error) from None
        except ValueError as error:  # The driver's own refusal of NUL or a lone surrogate.
            raise Unwritable(ascii(str(error))) from None
        return cursor

    def queue(self, sql: str, parameters: Parameters = None) -> None:
        """Send the statement together with the next statement or the commit, which also raises its error."""
        with _translating():
            self._connection.queued += self._connection.cursor().mogrify(sql, parameters) + b";"

    def copy(self, sql: str, data: bytes) -> None:
        with _translating():
            self._connection.cursor().copy_expert(sql, io.BytesIO(data), size=2**18)

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        self.run("SAVEPOINT attempt")
        try:
            yield
        except Exception as error:
            if not ends_the_transaction(error):
                self.run("ROLLBACK TO attempt; RELEASE attempt")
            raise
        self.run("RELEASE attempt")

    def advisory_lock(self, name: str, *, wait: bool = False) -> bool:
        """Take a named lock until this transaction ends. Returns False if it is held and `wait` is not set."""
        function = "pg_advisory_xact_lock" if wait else "pg_try_advisory_xact_lock"
        return _advisory(self, function, name)

    def limit_statements(self, seconds: float) -> None:
        """Set `statement_timeout` for this transaction, unless it is shorter already."""
        self.queue(_LIMIT_STATEMENTS, [seconds])

    def limit_lock_waits(self, seconds: float) -> None:
        self.queue(_lock_timeout(seconds))


def lock_key(name: str) -> str:
    return f"{APPLICATION_NAME} {name}"


def _advisory(tx: Statements, function: str, name: str) -> bool:
    return tx.value(f"SELECT {function}(hashtextextended(%s, 0))", [lock_key(name)]) is not False


def _lock_timeout(seconds: float) -> str:
    return f"SET LOCAL lock_timeout = {round(seconds * 1000)};"


class Database(Statements):
    """A pool of connections. A statement that is run on it directly is a transaction of its own."""

    def __init__(self, url: str, max_connections: int, frozen_after: float, timing: DatabaseTiming) -> None:
        self._url = url
        self._monitor = ConnectionMonitor(partial(_open, url), timing)
        self._pool = QueuePool(
            self._connect, pool_size=max_connections, max_overflow=0, timeout=30, reset_on_return=None, use_lifo=True
        )
        self._spare: Database | None = None
        self._holders: set[int] = set()  # The threads that hold a connection. Copies share this set.
        self._timing = timing
        self.lock_wait = timing.lock_wait
        self.frozen_after = frozen_after
        self.on_connect: Callable[[Statements], None] = lambda tx: None  # Raises to refuse a new connection.
        self.on_full_disk: Callable[[str], None] = lambda error: None

    def with_short_lock_timeout(self, lock_wait: float = 0) -> "Database":
        """A copy that shares the pool, but waits only briefly for locks."""
        twin = copy(self)
        twin.lock_wait = lock_wait or self._timing.brief_lock_wait
        return twin

    def connect(self) -> Any:
        """A plain connection outside the pool, whose waits have no deadline."""
        self._refuse_second_connection()
        with _translating():
            return _open(self._url)

    def connect_monitored(self) -> MonitoredConnection:
        """A monitored connection outside the pool. The caller sends BEGIN and COMMIT as statements."""
        self._refuse_second_connection()
        with _translating():
            connection = self._monitor.connect()
        connection.on_full_disk = self.on_full_disk
        return connection

    def _refuse_second_connection(self) -> None:
        if get_ident() in self._holders:
            raise SecondConnection(
                "this thread asked for a database connection while it holds one; "
                "use its open transaction, or the database that `exclusively` gave"
            )

    def _connect(self) -> Any:
        connection = self.connect_monitored()
        psycopg2.extras.register_default_jsonb(connection, loads=msgspec.json.decode)
        try:
            self.on_connect(Transaction(connection))
        except BaseException:
            connection.close()
            raise
        return connection

    @property
    def spare(self) -> "Database":
        """A separate pool of one connection, for finding out why all connections of the main pool are stuck."""
        self._refuse_second_connection()
        self._spare = self._spare or Database(self._url, 1, self.frozen_after, self._timing)
        return self._spare

    @contextmanager
    def _borrowed(self) -> Iterator[Transaction]:
        """Borrow a live connection from the pool, skipping dead ones such as a server restart leaves."""
        self._refuse_second_connection()
        thread = get_ident()  # Another thread may close this generator.
        while True:
            try:
                pooled = self._pool.connect()
            except PoolTimeout:
                raise Outage("no database connection came free; raise DATABASE_MAX_CONNECTIONS") from None
            connection: Any = pooled.dbapi_connection
            try:
                self._holders.add(thread)
                if pooled.info.setdefault("used", False) and (
                    self._monitor.distrusts(connection) or _hung_up(connection)
                ):
                    connection.close()
                    continue
                pooled.info["used"] = True
                yield Transaction(connection)
                return
            finally:
                self._holders.discard(thread)
                connection.queued = b""
                if not connection.closed and connection.info.transaction_status:
                    with suppress(psycopg2.Error):
                        connection.cursor().execute("ROLLBACK")
                if connection.closed or connection.info.transaction_status:
                    pooled.invalidate()
                else:
                    pooled.close()

    def run(self, sql: str, parameters: Parameters = None) -> Any:
        with self._borrowed() as tx:
            return tx.run(sql, parameters, before=_SETTINGS + _BY_KEY + _lock_timeout(self.lock_wait))

    @contextmanager
    def transaction(
        self, *, snapshot: bool = False, by_key: bool = True, idle: float = 0, lock_wait: float = 0
    ) -> Iterator[Transaction]:
        """A READ COMMITTED transaction, or a read-only snapshot. The server ends it if this process freezes."""
        mode = "REPEATABLE READ READ ONLY" if snapshot else "READ COMMITTED"
        waits = _lock_timeout(lock_wait or self.lock_wait) + self._idle_timeout(idle)
        settings = f"{_SETTINGS} {_BY_KEY if by_key else ''} {waits}"
        with self._committing(f"BEGIN ISOLATION LEVEL {mode}; {settings} SET CONSTRAINTS ALL IMMEDIATE") as tx:
            yield tx
        for action in tx.after_commit:
            action()

    @contextmanager
    def _committing(self, begin: str) -> Iterator[Transaction]:
        with self._borrowed() as tx:
            tx.queue(begin)
            yield tx
            tx.run("COMMIT")

    def _idle_timeout(self, seconds: float) -> str:
        return f"SET LOCAL idle_in_transaction_session_timeout = {round(max(seconds, self.frozen_after) * 1000)};"

    @contextmanager
    def exclusively(
        self, name: str, *, wait: bool = False, idle: float = 0, pause: float = 0
    ) -> Iterator["Database | None"]:
        """Hold a named lock across many transactions, which must all use the `Database` that this yields.

        Yields None if the lock is taken and `wait` is not set. The lock is released if the process ends, or runs no
        statement for `idle` seconds. Between transactions, when no row is locked, it may instead be idle for `pause`
        seconds, for example to call another service.
        """
        with self._borrowed() as tx:
            pid = tx.value(f"BEGIN; {self._idle_timeout(idle)} SELECT pg_backend_pid()")
            session = _Session(self, tx._connection, pid, idle, pause)
            try:
                yield session if session.lock(name, wait) else None
            finally:
                session.end()

    def cut_off_frozen(self, tx: Statements | None = None) -> None:
        (tx or self).run(_CUT_OFF_FROZEN, {"name": APPLICATION_NAME, "seconds": self.frozen_after})

    def close(self) -> None:
        self._pool.dispose()
        if self._spare:
            self._spare.close()


class _Session(Database):
    """A `Database` with a single connection, which its threads use one at a time.

    Each COMMIT is sent together with the next BEGIN, so PgBouncer never sees the connection outside a transaction. It
    therefore neither gives the connection to another client, nor keeps it, with its lock, if this client dies.
    """

    def __init__(self, database: Database, connection: Any, pid: int, idle: float, pause: float) -> None:
        vars(self).update(vars(database))
        self._connection, self._pid, self._idle, self._pause = connection, pid, idle, pause
        self._thread_lock, self._in_use, self._ended = RLock(), False, False
        self._held: set[str] = set()

    def run(self, sql: str, parameters: Parameters = None) -> Any:
        with self.transaction() as tx:
            return tx.run(sql, parameters)

    def _idle_timeout(self, seconds: float) -> str:
        return super()._idle_timeout(max(seconds, self._idle))

    @contextmanager
    def _committing(self, begin: str) -> Iterator[Transaction]:
        with self._thread_lock:
            assert not self._in_use, "a transaction is open on this connection; run the statement in it"
            assert not self._ended, "the lock has been released, and its connection is back in the pool"
            tx, between, self._in_use = Transaction(self._connection), f"BEGIN; {self._idle_timeout(self._pause)}", True
            try:
                tx.queue(f"ROLLBACK; {begin}")
                yield tx
                tx.run(f"COMMIT; {between}")
            except BaseException:
                self._roll_back(between)
                raise
            finally:
                self._in_use = False

    def _roll_back(self, then: str) -> None:
        """If the rollback fails, close the connection, so that no more work is done without the lock."""
        tx, self._connection.queued = Transaction(self._connection), b""
        with suppress(Problem):
            if self._connection.closed or self._connection.info.transaction_status:
                tx.run(f"ROLLBACK; {then}")
                return
            tx.run(_END_HOLDER, [self._pid])  # A COMMIT failed, so PgBouncer has taken the session back, lock and all.
        self._connection.close()

    @contextmanager
    def exclusively(
        self, name: str, *, wait: bool = False, idle: float = 0, pause: float = 0
    ) -> Iterator["Database | None"]:
        self._idle, self._pause = max(self._idle, idle), max(self._pause, pause)
        if not self.lock(name, wait):
            yield None
            return
        try:
            yield self
        finally:
            with self._thread_lock, suppress(Problem):  # Otherwise the lock ends with the session.
                self._held.discard(name)
                _advisory(self, "pg_advisory_unlock", name)

    def lock(self, name: str, wait: bool) -> bool:
        with self._thread_lock:
            if name in self._held:  # PostgreSQL would grant it to the same session again.
                assert not wait, f"{name} is held by this session, so waiting for it cannot help"
                return False
            if granted := _advisory(self, "pg_advisory_lock" if wait else "pg_try_advisory_lock", name):
                self._held.add(name)
            return granted

    def end(self) -> None:
        with self._thread_lock:
            self._ended = True
            self._roll_back("BEGIN; SELECT pg_advisory_unlock_all()")


def _open(url: str, **driver_options: Any) -> Any:
    try:
        options = {"connect_timeout": 5, "keepalives_idle": 10, "keepalives_interval": 5, "keepalives_count": 3}
        options |= {"tcp_user_timeout": 30_000, **psycopg2.extensions.parse_dsn(url)}
    except psycopg2.Error:  # The driver's error would quote the URL, with its password.
        raise Problem("DATABASE_URL cannot be read; write postgresql://USER:PASSWORD@HOST:PORT/NAME") from None
    named: dict[str, Any] = {**options, "application_name": APPLICATION_NAME, "client_encoding": "UTF8"}
    return psycopg2.connect(**named, **driver_options)


@contextmanager
def _translating() -> Iterator[None]:
    try:
        yield
    except psycopg2.Error as error:
        raise translated(error) from None


def _hung_up(connection: Any) -> bool:
    """An idle connection has nothing to read unless the server has closed it."""
    (poll := select.poll()).register(connection, select.POLLIN)
    return bool(poll.poll(0))
