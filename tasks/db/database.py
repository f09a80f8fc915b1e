"""PostgreSQL: pooled transactions, and the difference between an outage and a fault in the work.

Settings are made with SET LOCAL and locks last one transaction, so PgBouncer may sit in between.
"""

import io
import selectors
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
import psycopg2
import psycopg2.extensions
import psycopg2.extras
from sqlalchemy.exc import TimeoutError as PoolTimeout
from sqlalchemy.pool import QueuePool

from tasks.errors import Outage, Problem

Parameters = Mapping[str, Any] | Sequence[Any] | None

APPLICATION_NAME = "progress-projection-service"
# SQLSTATE classes and codes: connections, read-only or timed-out sessions, logins, deadlocks, full disks, locks,
# shutdowns and I/O.
_OUTAGES = ("08", "25006", "25P03", "25P04", "28", "3D", "40", "53", "55P03", "57", "58", "XX")
_SCHEMA_MISSING = ("3F000", "42P01", "42703")
_SETTINGS = "SET LOCAL jit = off; SET LOCAL timezone = 'UTC'; SET LOCAL extra_float_digits = 1;"
# The engine reads and writes by key. A table can outgrow its statistics in a second, so the planner gets no choice.
_BY_KEY = """
    SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL enable_hashjoin = off;
    SET LOCAL enable_mergejoin = off; SET LOCAL max_parallel_workers_per_gather = 0;
"""
# A client frozen in mid-COPY or mid-result holds its locks where no timeout of the server's reaches it.
_CUT_OFF_FROZEN = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = session_user AND application_name = %s AND state = 'active'
      AND wait_event IN ('ClientRead', 'ClientWrite') AND query_start < clock_timestamp() - %s * interval '1 second'
"""


class Unwritable(Exception):
    """These values cannot be stored, and trying again will not help."""


class Taken(Unwritable):
    """A unique index already holds the value."""


class Busy(Outage):
    """A lock did not come free in time."""


def translated(error: psycopg2.Error) -> Exception:
    code, text = error.pgcode, error.diag.message_primary or " ".join(str(error).split())
    if code == "55P03":
        return Busy(f"PostgreSQL is busy: {text}")
    if code is None or code.startswith(_OUTAGES):
        return Outage(f"PostgreSQL is not available: {text}")
    if code in _SCHEMA_MISSING:
        return Problem(f"the database is not up to date ({text}); run `projections migrate`")
    if code == "42501":
        return Problem(f"the role in DATABASE_URL lacks a privilege: {text}")
    return (Taken if code == "23505" else Unwritable)(f"{text}. {error.diag.message_detail or ''}".strip())


class Statements:
    """The ways to run a statement and take its result."""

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

    def records(self, sql: str, parameters: Parameters = None) -> list[dict[str, Any]]:
        cursor = self.run(sql, parameters)
        names = [column.name for column in cursor.description]
        return [dict(zip(names, row, strict=True)) for row in cursor]


class Transaction(Statements):
    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self.after_commit: list[Callable[[], object]] = []

    def run(self, sql: str, parameters: Parameters = None) -> Any:
        try:
            cursor = self._connection.cursor()
            cursor.execute(sql, parameters)
        except psycopg2.Error as error:
            raise translated(error) from None
        except ValueError as error:  # The driver's own refusal of NUL or a lone surrogate.
            raise Unwritable(ascii(str(error))) from None
        return cursor

    def copy(self, sql: str, data: bytes) -> None:
        try:
            self._connection.cursor().copy_expert(sql, io.BytesIO(data), size=2**18)
        except psycopg2.Error as error:
            raise translated(error) from None

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        self.run("SAVEPOINT attempt")
        try:
            yield
        except Problem:
            raise
        except Exception:
            self.run("ROLLBACK TO attempt; RELEASE attempt")
            raise
        self.run("RELEASE attempt")

    def claim(self, name: str, *, wait: bool = False) -> bool:
        """Take a named lock until this transaction ends. Returns False if it is held and `wait` is not set."""
        function = "pg_advisory_xact_lock" if wait else "pg_try_advisory_xact_lock"
        return self.value(f"SELECT {function}(hashtextextended(%s, 0))", [f"{APPLICATION_NAME} {name}"]) is not False


class Database(Statements):
    """A statement run on it directly is a transaction of its own."""

    def __init__(self, url: str, max_connections: int, frozen_after: float) -> None:
        self._url = url
        self._pool = QueuePool(
            self._connect, pool_size=max_connections, max_overflow=0, timeout=30, reset_on_return=None, use_lifo=True
        )
        self.frozen_after = frozen_after

    def connect(self) -> Any:
        """A connection outside the pool."""
        try:
            options = {"connect_timeout": 5, "keepalives_idle": 10, "keepalives_interval": 5, "keepalives_count": 3}
            options |= {"tcp_user_timeout": 30_000, **psycopg2.extensions.parse_dsn(self._url)}
        except psycopg2.Error:  # Its text quotes the URL.
            raise Problem("DATABASE_URL cannot be read; write postgresql://USER:PASSWORD@HOST:PORT/NAME") from None
        named: dict[str, Any] = {**options, "application_name": APPLICATION_NAME, "client_encoding": "UTF8"}
        try:
            return psycopg2.connect(**named)
        except psycopg2.Error as error:
            raise translated(error) from None

    def _connect(self) -> Any:
        connection = self.connect()
        connection.autocommit = True  # BEGIN is sent by hand, in one round trip with the settings.
        psycopg2.extras.register_default_jsonb(connection, loads=msgspec.json.decode)
        return connection

    @contextmanager
    def _started(self, sql: str, parameters: Parameters = None) -> Iterator[tuple[Transaction, Any]]:
        """Run a first statement on a connection that is still alive: a server restart leaves dead ones in the pool."""
        while True:
            try:
                pooled = self._pool.connect()
            except PoolTimeout:
                raise Outage("no database connection came free; raise DATABASE_MAX_CONNECTIONS") from None
            connection: Any = pooled.dbapi_connection
            try:
                if pooled.info.setdefault("used", False) and _hung_up(connection):
                    continue
                pooled.info["used"] = True
                tx = Transaction(connection)
                yield tx, tx.run(sql, parameters)
                return
            finally:
                if not connection.closed and connection.info.transaction_status:
                    with suppress(psycopg2.Error):
                        connection.cursor().execute("ROLLBACK")
                if connection.closed or connection.info.transaction_status:
                    pooled.invalidate()
                else:
                    pooled.close()

    def run(self, sql: str, parameters: Parameters = None) -> Any:
        with self._started(_SETTINGS + _BY_KEY + sql, parameters) as (_, cursor):
            return cursor

    @contextmanager
    def transaction(self, *, snapshot: bool = False, by_key: bool = True, idle: float = 0) -> Iterator[Transaction]:
        """READ COMMITTED, or one read-only snapshot. The server ends one that stays idle, as when frozen."""
        mode = "REPEATABLE READ READ ONLY" if snapshot else "READ COMMITTED"
        begin = f"""
            BEGIN ISOLATION LEVEL {mode}; {_SETTINGS} {_BY_KEY if by_key else ""} SET CONSTRAINTS ALL IMMEDIATE;
            SET LOCAL idle_in_transaction_session_timeout = {round(max(idle, self.frozen_after) * 1000)};
        """
        with self._started(begin) as (tx, _):
            yield tx
            tx.run("COMMIT")
        for action in tx.after_commit:
            action()

    def cut_off_frozen(self) -> None:
        self.run(_CUT_OFF_FROZEN, [APPLICATION_NAME, self.frozen_after])

    def close(self) -> None:
        self._pool.dispose()


def _hung_up(connection: Any) -> bool:
    """An idle connection has nothing to read unless the server has closed it."""
    with selectors.PollSelector() as selector:
        selector.register(connection, selectors.EVENT_READ)
        if selector.select(0):
            connection.close()
    return bool(connection.closed)
