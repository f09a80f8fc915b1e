"""The table `sinks`, which stores each sink's `Pace`, and the query for when each sink next has work."""

from collections.abc import Sequence
from dataclasses import replace

from sqlalchemy import Column, Integer, Table, Text, func

from models.errors import storable
from tasks.db.database import Statements
from tasks.db.schema import ID, TIME, key, metadata, required
from tasks.outbox.policy import Pace
from tasks.outbox.sink import Sink

Table(
    "sinks",
    metadata,
    key("name", ID),
    required("failures", Integer),
    Column("problem", Text),
    Column("batch_limit", Integer),
    required("retry_at", TIME),
    required("changed_at", TIME, func.now()),
)

_READ = """
    SELECT failures, problem, batch_limit, greatest(0, extract(epoch FROM retry_at - now()))::float,
           extract(epoch FROM now() - changed_at)::float
    FROM projection_engine.sinks WHERE name = %s
"""
_SAVE = """
    INSERT INTO projection_engine.sinks (name, failures, problem, batch_limit, retry_at)
    VALUES (%(name)s, %(failures)s, %(problem)s, %(batch_limit)s, now() + make_interval(secs => %(wait)s))
    ON CONFLICT (name) DO UPDATE SET (failures, problem, batch_limit, retry_at, changed_at) =
        (excluded.failures, excluded.problem, excluded.batch_limit, excluded.retry_at, now())
"""
_END_WAITS = "UPDATE projection_engine.sinks SET retry_at = now() WHERE name = ANY(%s) AND retry_at > now()"
_FORGET = "DELETE FROM projection_engine.sinks WHERE name = %s"
_WAIT = """(
    SELECT CASE WHEN due = '-infinity' THEN '-Infinity'
                WHEN due IS NOT NULL THEN extract(epoch FROM greatest(due, retry_at) - now())::float END
    FROM (SELECT) one LEFT JOIN projection_engine.sinks ON name = %s, LATERAL (SELECT ({}) OFFSET 0) next (due)
)"""
_AFTER_A_FAILURE = "CASE WHEN failures > 0 THEN retry_at END"


def read(tx: Statements, name: str) -> Pace:
    return Pace(*tx.row(_READ, [name]) or ())


def save(tx: Statements, name: str, before: Pace, pace: Pace) -> None:
    if pace != before:
        tx.run(_SAVE, vars(replace(pace, problem=pace.problem and storable(pace.problem))) | {"name": name})


def end_waits(tx: Statements, sinks: Sequence[Sink]) -> None:
    tx.run(_END_WAITS, [[sink.name for sink in sinks]])


def forget(tx: Statements, name: str) -> None:
    tx.run(_FORGET, [name])


def waits(tx: Statements, sinks: Sequence[Sink]) -> dict[str, float]:
    """The seconds until each sink's next work is due, by name. Sinks without work are left out."""
    sql = "SELECT " + ", ".join(_WAIT.format(sink.due or _AFTER_A_FAILURE) for sink in sinks)
    found = tx.row(sql, [value for sink in sinks for value in (sink.name, *sink.arguments)]) if sinks else ()
    return {sink.name: wait for sink, wait in zip(sinks, found, strict=True) if wait is not None}
