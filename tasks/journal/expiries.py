"""When each stored event's personal fields are due to be redacted. Beat's scan of the journal records the times."""

from collections.abc import Collection, Mapping
from datetime import datetime

from tasks.db import arrays
from tasks.db.database import Statements
from tasks.runtime.waiting import Waiting

_SCANNED = "SELECT position FROM projection_engine.expiry_scan WHERE policy = %s"
_RESTART = """
    DELETE FROM projection_engine.expiries;
    INSERT INTO projection_engine.expiry_scan (policy, position) VALUES (%s, 0)
    ON CONFLICT (only_row) DO UPDATE SET policy = excluded.policy, position = 0
"""
# No due time is stored in the past, because health would report it as a stall.
_PLAN = """
    INSERT INTO projection_engine.expiries (position, due_at, problem)
    SELECT position, greatest(due_at, now()), problem
    FROM unnest(%s::bigint[], %s::timestamptz[], %s::text[]) planned (position, due_at, problem)
    ON CONFLICT (position) DO UPDATE SET due_at = excluded.due_at, problem = excluded.problem
"""
_LOOK_AGAIN = """
    INSERT INTO projection_engine.expiries (position, due_at)
    SELECT unnest(%s::bigint[]), now() WHERE EXISTS (SELECT FROM projection_engine.expiry_scan)
    ON CONFLICT (position) DO UPDATE SET due_at = excluded.due_at
"""
_DUE = "FROM projection_engine.expiries WHERE due_at <= now() ORDER BY due_at"
_PLANNED = "SELECT position FROM projection_engine.expiries WHERE position = ANY(%s::bigint[])"
_FAILING = """
    SELECT count(*), min(position), (array_agg(problem ORDER BY position))[1]
    FROM projection_engine.expiries WHERE problem IS NOT NULL
"""


def scanned(tx: Statements, policy: str) -> int | None:
    """The position that the scan has reached, or None if the scan was made under another policy."""
    position: int | None = tx.value(_SCANNED, [policy])
    return position


def restart(tx: Statements, policy: str) -> None:
    tx.run(_RESTART, [policy])


def advance(tx: Statements, position: int) -> None:
    tx.run("UPDATE projection_engine.expiry_scan SET position = %s", [position])


def plan(tx: Statements, times: Mapping[int, datetime | None], problems: Mapping[int, str]) -> None:
    """Store each position's due time and last failure. A time of None removes an event with nothing left to redact."""
    if rows := [(position, at, problems.get(position)) for position, at in times.items() if at]:
        tx.run(_PLAN, arrays.columns(rows))
    if done := [position for position, at in times.items() if not at]:
        tx.run("DELETE FROM projection_engine.expiries WHERE position = ANY(%s::bigint[])", [arrays.array(done)])


def look_again(tx: Statements, positions: Collection[int]) -> None:
    """Make these events due now, so that beat plans them again."""
    if positions:
        tx.run(_LOOK_AGAIN, [arrays.array(set(positions))])


def due(tx: Statements, limit: int) -> list[int]:
    return sorted(tx.values(f"SELECT position {_DUE} LIMIT %s", [limit]))


def planned(tx: Statements, positions: Collection[int]) -> set[int]:
    return set(tx.values(_PLANNED, [arrays.array(positions)]))


def overdue(tx: Statements) -> Waiting:
    return Waiting.read(tx, f"SELECT due_at {_DUE}")


def failing(tx: Statements) -> tuple[int, int | None, str | None]:
    """How many events cannot be redacted, and the first one's position and cause."""
    count, position, problem = tx.row(_FAILING)
    return count, position, problem
