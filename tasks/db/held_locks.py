"""Finding and describing the table locks that other sessions hold or wait for. The queries take no such lock."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from tasks.db.database import APPLICATION_NAME, Statements, lock_key
from tasks.db.schema import SCHEMA

# A session's query is never read, since it can hold secrets and users' data.
_LOCKS = """
    WITH locks AS MATERIALIZED (SELECT * FROM pg_locks)
    SELECT relname, relnamespace = to_regnamespace(%(schema)s), mode, granted,
           extract(epoch FROM statement_timestamp() - coalesce(waitstart, xact_start))::float,
           ARRAY(SELECT transactionid::text FROM locks own
                 WHERE own.virtualtransaction = held.virtualtransaction AND locktype = 'transactionid' AND own.granted),
           CASE WHEN EXISTS (SELECT FROM locks own WHERE own.pid = held.pid AND NOT own.granted)
                THEN pg_blocking_pids(pid) ELSE '{}' END,
           virtualtransaction, pid, usename, application_name, state
    FROM locks held LEFT JOIN pg_stat_activity USING (pid) JOIN pg_class ON pg_class.oid = relation
    WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND pid IS DISTINCT FROM pg_backend_pid()
      AND locktype = 'relation' AND relkind IN ('r', 'p', 'v', 'm') AND mode <> 'SIReadLock'
      AND (relnamespace = to_regnamespace(%(schema)s) OR relname = ANY(%(names)s) AND pg_table_is_visible(relation))
    ORDER BY granted DESC, xact_start, pid, relname
"""
_HOLDER = """
    SELECT pg_stat_clear_snapshot();
    SELECT virtualtransaction, pid, usename, application_name, state FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND granted AND datname = current_database()
      AND (classid::bigint << 32 | objid::bigint) = hashtextextended(%s, 0)
"""
# Weakest first.
MODES = (
    "ACCESS SHARE",
    "ROW SHARE",
    "ROW EXCLUSIVE",
    "SHARE UPDATE EXCLUSIVE",
    "SHARE",
    "SHARE ROW EXCLUSIVE",
    "EXCLUSIVE",
    "ACCESS EXCLUSIVE",
)
ROW_MODES = MODES[1:3]  # What locking or writing a row takes on its table.
BLOCKING_WRITES = MODES[4:]


@dataclass(frozen=True)
class Holder:
    """The transaction behind a lock. Without pg_read_all_stats, the state of another role's session is hidden."""

    transaction: str
    pid: int | None
    user: str | None
    application: str | None
    state: str | None

    @property
    def is_ours(self) -> bool:
        return self.application == APPLICATION_NAME

    @property
    def is_autovacuum(self) -> bool:
        return self.pid is not None and self.user is None

    def __str__(self) -> str:
        if self.pid is None:
            return "a prepared transaction (see pg_prepared_xacts)"
        if self.is_autovacuum:
            return f"autovacuum (pid {self.pid})"
        state = self.state or "state and age hidden without pg_read_all_stats"
        return f"session {self.pid} (user {self.user!r}, application {self.application!r}, {state})"


@dataclass(frozen=True)
class Lock:
    table: str
    of_engine: bool
    mode: str
    granted: bool
    seconds: float | None  # The age of the holder's transaction, or of its wait. None if it is hidden.
    xids: list[str]  # Empty if the holder has neither written nor locked a row.
    waits_for: list[int]  # The pids for which the holder waits itself.
    holder: Holder

    @property
    def qualified(self) -> str:
        return f"{SCHEMA}.{self.table}" if self.of_engine else self.table

    def describe(self, what: str = "", holder: str = "") -> str:
        what, holder = what or f"a lock on {self.qualified} in {self.mode} mode", holder or str(self.holder)
        if not self.granted:
            ahead = f" behind session {', '.join(map(str, self.waits_for))}" if self.waits_for else ""
            return f"{holder} has queued for {self.seconds or 0:,.0f} s{ahead} for {what}"
        age = "" if self.seconds is None else f", in a transaction that is {self.seconds:,.0f} s old"
        return f"{holder} holds {what}{age}"


def on_tables(tx: Statements, names: Collection[str]) -> list[Lock]:
    """The locks on the engine's tables, and on the tables and views with these names."""
    found = tx.rows(_LOCKS, {"schema": SCHEMA, "names": list(names)})
    return [
        Lock(table, bool(of_engine), _as_in_sql(mode), granted, seconds, xids, waits_for, Holder(*holder))
        for table, of_engine, mode, granted, seconds, xids, waits_for, *holder in found
    ]


def holder_of(tx: Statements, name: str) -> Holder | None:
    """The transaction that holds a named advisory lock, if any."""
    found = tx.row(_HOLDER, [lock_key(name)])
    return Holder(*found) if found else None


def _as_in_sql(mode: str) -> str:
    return " ".join(re.findall("[A-Z][a-z]+", mode.removesuffix("Lock"))).upper()
