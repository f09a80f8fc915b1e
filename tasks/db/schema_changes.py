"""Changing the schema while other sessions read it.

DDL waits for every open transaction that has read its table, and new readers queue behind the DDL. So an attempt waits
only briefly for its locks. If it fails, the next attempt is made once the blocking transactions have ended.
"""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import chain, repeat
from time import monotonic, sleep
from typing import Any, TypeVar

import psycopg2
import sqlalchemy as sa

from tasks.db import held_locks
from tasks.db.database import DECLARE_FORMAT, Database, Transaction
from tasks.db.errors import Busy, Problem, translated, without_values
from tasks.db.held_locks import BLOCKING_WRITES, MODES, Lock

T = TypeVar("T")

log = logging.getLogger(__name__)

DEADLINE_SECONDS = 60
# The lock_timeout of each attempt. The last is longer than a lane's batch, and than deadlock_timeout, after which
# autovacuum gives way.
_LOCK_WAITS = (0.25, 0.5, 1.0, 2.0)
_POLL_SECONDS = 0.25
_UNKNOWN_SECONDS = 6 * 3600  # An index build can take hours, and may leave PgBouncer no connection to ask on.
_BEGIN = f"""
    BEGIN ISOLATION LEVEL READ COMMITTED; {DECLARE_FORMAT}
    SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = '60s'
"""
_DEADLOCK = "40P01"


class _Blocked(Exception):
    def __init__(self, statement: str) -> None:
        self.statement = " ".join(statement.split())


@contextmanager
def connected(database: Database) -> Iterator[sa.Connection]:
    """A transaction on a SQLAlchemy connection, which only schema changes and Alembic need."""
    with closing(database.connect_monitored()) as monitored:
        monitored.unknown_seconds = _UNKNOWN_SECONDS
        options: dict[str, Any] = {"poolclass": sa.StaticPool, "isolation_level": "AUTOCOMMIT"}
        with sa.create_engine("postgresql+psycopg2://", creator=lambda: monitored, **options).begin() as connection:
            connection.exec_driver_sql(_BEGIN)
            try:
                yield connection
            except BaseException:
                if not monitored.closed and not connection.invalidated:  # PgBouncer would discard its connection.
                    connection.exec_driver_sql("ROLLBACK")
                raise
            connection.exec_driver_sql("COMMIT")


def statements_on(connection: sa.Connection) -> Transaction:
    return Transaction(connection.connection.dbapi_connection)


def apply(database: Database, change: Callable[[sa.Connection], T], seconds: float, failure: str) -> T:
    """Make a change in one transaction, trying for its locks for about `seconds`. `failure` starts an error's text."""
    deadline, waits = monotonic() + seconds, chain(_LOCK_WAITS, repeat(_LOCK_WAITS[-1]))
    while True:
        lock_wait = next(waits)
        try:
            return _attempt(database, change, lock_wait, deadline, failure)
        except _Blocked as blocked:
            cause = _wait_for_blockers(database, blocked.statement, lock_wait, deadline)
        if monotonic() >= deadline:
            raise Busy(f"{failure}: {cause}. Run it again when that has ended, or with a longer --lock-wait")


def _attempt(
    database: Database, change: Callable[[sa.Connection], T], lock_wait: float, deadline: float, failure: str
) -> T:
    try:
        with connected(database) as connection:
            _lock_migrations(statements_on(connection), deadline, failure)
            statements_on(connection).limit_lock_waits(lock_wait)
            return change(connection)
    except sa.exc.DBAPIError as error:
        if not isinstance(error.orig, psycopg2.OperationalError):
            raise Problem(f"{failure}: {without_values(str(error.orig))}") from None
        if isinstance(cause := translated(error.orig), Busy) or error.orig.pgcode == _DEADLOCK:
            raise _Blocked(error.statement or "") from None
        raise (type(cause) if isinstance(cause, Problem) else Problem)(f"{failure}: {cause}") from None
    except Busy:  # From the one query that takes a lock and does not go through SQLAlchemy.
        raise _Blocked("SELECT version_num FROM projection_engine.alembic_version") from None


def _lock_migrations(tx: Transaction, deadline: float, failure: str) -> None:
    while not tx.advisory_lock("migrate"):
        if monotonic() >= deadline and (holder := held_locks.holder_of(tx, "migrate")):
            raise Problem(f"{failure}: another migration is running in {holder}. Run this one again when it has ended")
        sleep(_POLL_SECONDS)


def _wait_for_blockers(database: Database, statement: str, lock_wait: float, deadline: float) -> str:
    """Wait for the blocking transactions to end, without queueing for the lock. Returns a description of them."""
    blockers = _blockers(database, statement, lock_wait)
    cause = _describe(statement, blockers)
    log.warning("%s; the migration waits", cause)
    sleep(max(0, min(2 * lock_wait, deadline - monotonic())))  # Let the readers that queued behind the attempt run.
    awaited = {lock.holder.transaction for lock in blockers if not lock.holder.is_autovacuum}
    while left := [lock for lock in _blockers(database, statement, 0) if lock.holder.transaction in awaited]:
        if monotonic() >= deadline:
            return _describe(statement, left)
        sleep(_POLL_SECONDS)
    return cause


def _describe(statement: str, blockers: list[Lock]) -> str:
    named = "; ".join(lock.describe() for lock in blockers[:3]) or "its holder could not be found"
    more = f"; and {len(blockers) - 3} more" if len(blockers) > 3 else ""
    return f"`{statement[:60]}{'...' if len(statement) > 60 else ''}` did not get its lock: {named}{more}"


def _blockers(database: Database, statement: str, older_than: float) -> list[Lock]:
    """The locks that conflict with the statement, on the tables that it names. PostgreSQL does not report them."""
    words = re.findall(r"\w+", statement)
    strongest: dict[tuple[str, str], Lock] = {}
    for lock in sorted(held_locks.on_tables(database, words), key=lambda one: MODES.index(one.mode)):
        old = lock.seconds is None or lock.seconds >= older_than
        if old and lock.granted and lock.table in words and lock.mode in _conflicting(statement, lock.table):
            strongest[lock.holder.transaction, lock.table] = lock
    return sorted(strongest.values(), key=lambda one: -(one.seconds or 0))


def _conflicting(statement: str, table: str) -> tuple[str, ...]:
    name = rf'(ONLY |IF EXISTS )?(\w+\.)?"?{re.escape(table)}\b'
    if re.search(rf"\b(ALTER|DROP|OR REPLACE) (TABLE|VIEW) {name}|\bTRUNCATE {name}", statement):
        return MODES
    if re.search(rf"\b(INDEX|TRIGGER) .* ON {name}|\bREFERENCES {name}", statement):
        return tuple(mode for mode in MODES[2:] if mode != "SHARE")
    if re.search(rf"\b(INTO|UPDATE|DELETE FROM) {name}", statement):
        return (*held_locks.ROW_MODES, *BLOCKING_WRITES)
    return MODES[-1:]
