"""Rollups. A trigger adds what each statement wrote, after minus before, to the groups in the same transaction.

So a rollup's difference from its GROUP BY never changes by itself. Filling and repairing therefore read that difference
in one snapshot, and add it later, while the lanes go on.
"""

from collections.abc import Iterator
from functools import partial

import sqlalchemy as sa

from models.projection.changes import Change
from models.projection.rollup import Rollup
from tasks.db import arrays, triggers
from tasks.db.database import Statements
from tasks.db.errors import Problem
from tasks.db.schema_changes import statements_on
from tasks.db.triggers import Step, Trigger
from tasks.runtime.service import Service

_GROUPS_AT_A_TIME = 5000  # The projector's lanes wait while these are written.

_UNFILLED = "SELECT name FROM projection_engine.rollups WHERE NOT filled AND name = ANY(%s::text[])"
_LOCK = "SELECT FROM projection_engine.rollups WHERE name = %s FOR UPDATE"
_EXISTS = "SELECT to_regclass(quote_ident(%s)) IS NOT NULL"
_SET_FILLED = """
    INSERT INTO projection_engine.rollups VALUES (%s, %s) ON CONFLICT (name) DO UPDATE SET filled = excluded.filled
"""


class Sql:
    def __init__(self, service: Service, rollup: Rollup) -> None:
        self._rollup, projector = rollup, service.registry.writer(rollup.source)
        self.table = f'"{rollup.name}"'
        self.groups = ", ".join(f'"{name}"' for name in rollup.groups)
        self.sums = [f'"{name}"' for name in rollup.sums]
        self.columns = ", ".join([self.groups, *self.sums])
        self.is_empty = " AND ".join(f"{name} = 0" for name in self.sums)
        # Writers take turns, because a transaction writes groups in several statements, and so not in one order.
        self.turn = f"projection_engine.take_turn('rollups of {projector.name}')"

    def shares(self, relation: str, sign: int) -> str:
        """What each of these rows adds to its group."""
        rollup = self._rollup
        groups = [one.sql for one in rollup.groups.values()]
        sums = [f"{sign} * coalesce({one.sql}, 0)" for one in rollup.sums.values()]
        return f"SELECT {', '.join([*groups, *sums])} FROM {relation} WHERE {rollup.counted}"

    def add(self, shares: str) -> str:
        """Gives the places of the groups that are left empty."""
        totals = ", ".join(f"sum({name})" for name in self.sums)
        return f"""
            WITH written AS (
                INSERT INTO {self.table} AS stored ({self.columns})
                SELECT {self.groups}, {totals} FROM ({shares}) shares ({self.columns}) GROUP BY {self.groups}
                HAVING {" OR ".join(f"sum({name}) <> 0" for name in self.sums)} ORDER BY {self.groups}
                ON CONFLICT ({self.groups})
                DO UPDATE SET {", ".join(f"{name} = stored.{name} + excluded.{name}" for name in self.sums)}
                RETURNING ctid AS place, {self.is_empty} AS empty
            ) SELECT array_agg(place) FROM written WHERE empty
        """

    def on_write(self, before: str | None, after: str | None) -> str:
        shares = (self.shares(relation, sign) for relation, sign in ((before, -1), (after, 1)) if relation)
        return f"""
            DECLARE "Emptied" tid[]; BEGIN
                PERFORM {self.turn};
                {self.add(" UNION ALL ".join(shares))} INTO "Emptied";
                IF "Emptied" IS NOT NULL THEN DELETE FROM {self.table} WHERE ctid = ANY("Emptied"); END IF;
            END;
        """

    def totals(self, relation: str) -> str:
        """The query for its groups over these rows."""
        totals = ", ".join(f"sum({name})::bigint AS {name}" for name in self.sums)
        shares = f"({self.shares(relation, 1)}) shares ({self.columns})"
        return f"SELECT {self.groups}, {totals} FROM {shares} GROUP BY {self.groups}"

    def differences(self) -> str:
        """Each group that differs: its key, its stored sums and its right ones. A side that lacks it has NULLs."""
        totals = self.totals(f'"{self._rollup.source.name}"')
        stored, right = (", ".join(f"{side}.{name}" for name in self.sums) for side in ("stored", "wanted"))
        return f"""
            SET LOCAL statement_timeout = 0;
            SELECT {self.groups}, {stored}, {right} FROM {self.table} stored FULL JOIN ({totals}) wanted
            USING ({self.groups}) WHERE ({stored}) IS DISTINCT FROM ({right}) ORDER BY {self.groups}
        """


def _trigger(service: Service, rollup: Rollup) -> Trigger:
    exists = f"""to_regclass('"{rollup.name}"') IS NOT NULL"""
    return Trigger(f"rollup_{rollup.name}", rollup.source.name, Sql(service, rollup).on_write, exists)


def schema_steps(service: Service, connection: sa.Connection) -> Iterator[Step]:
    """Call it before the tables are created, and apply the steps after that."""
    tx = statements_on(connection)
    for rollup in service.registry.rollups.values():
        words = f"keep {rollup.name} by a trigger on {rollup.source.name}"
        yield from _trigger(service, rollup).steps(connection, tx, words)
        if not is_deployed(service, tx, rollup):
            yield f"fill {rollup.name} while events flow", partial(mark_unfilled, tx, rollup)


def remove_trigger(service: Service, rollup: Rollup, connection: sa.Connection) -> None:
    connection.exec_driver_sql(triggers.drop(_trigger(service, rollup).name))


def mark_unfilled(tx: Statements, rollup: Rollup) -> None:
    tx.run(_SET_FILLED, [rollup.name, False])


def unfilled(service: Service, tx: Statements) -> list[str]:
    return tx.values(_UNFILLED, [list(service.registry.rollups)]) if service.registry.rollups else []


def unkept(service: Service, tx: Statements) -> dict[str, str]:
    """Those that the database does not keep as this process declares them, each with the cause."""
    return {name: cause for name, one in service.registry.rollups.items() if (cause := _fault(service, tx, one))}


def is_deployed(service: Service, tx: Statements, rollup: Rollup) -> bool:
    return _fault(service, tx, rollup) is None


def _fault(service: Service, tx: Statements, rollup: Rollup) -> str | None:
    if not tx.value(_EXISTS, [rollup.name]):
        return "its table is missing"
    return (fault := _trigger(service, rollup).fault(tx)) and f"its trigger on {rollup.source.name} {fault}"


def differences(service: Service, rollup: Rollup) -> list[Change]:
    """From one snapshot, so it works on a replica."""
    if not is_deployed(service, service.database, rollup):
        raise Problem(f"the database does not keep {rollup.name} as this code declares it; run `projections migrate`")
    with service.database.transaction(snapshot=True, by_key=False) as tx:
        found = tx.rows(Sql(service, rollup).differences())
    table, parts, width = rollup.table, len(rollup.groups), len(rollup.sums)
    changes = []
    for record in found:
        key, sides = record[:parts], (record[parts:-width], record[-width:])
        changes.append(Change(table, key, *(None if sums[0] is None else table.row(*key, *sums) for sums in sides)))
    return changes


def mend(service: Service, rollup: Rollup) -> list[Change]:
    """In one process at a time, since two would each add the difference."""
    with service.exclusively(f"mend {rollup.name}", wait=True) as alone:
        assert alone
        changes = differences(alone, rollup)
        for start in range(0, len(changes), _GROUPS_AT_A_TIME):
            _add(alone, rollup, changes[start : start + _GROUPS_AT_A_TIME])
        with alone.database.transaction() as tx:
            tx.run(_LOCK, [rollup.name])  # A migration may be changing its formula.
            if is_deployed(alone, tx, rollup):
                tx.run(_SET_FILLED, [rollup.name, True])
    return changes


def _add(service: Service, rollup: Rollup, changes: list[Change]) -> None:
    sql, columns = Sql(service, rollup), rollup.table.columns
    records = [
        (
            *(str(part) if isinstance(part, float) else part for part in one.key),  # It may be NaN or infinite.
            *(getattr(one.after, name, 0) - getattr(one.before, name, 0) for name in rollup.sums),
        )
        for one in changes
    ]
    sent = [
        arrays.column(values, one.sql_type) for values, one in zip(zip(*records, strict=True), columns, strict=True)
    ]
    unnested = [f"%s::{column.sql_type}[]" for column in columns]
    with service.database.transaction() as tx:
        tx.run(f"SELECT {sql.turn}")
        tx.run(sql.add(f"SELECT * FROM unnest({', '.join(unnested)})"), sent)
        of_these = f"({sql.groups}) IN (SELECT * FROM unnest({', '.join(unnested[: len(rollup.groups)])}))"
        tx.run(f"DELETE FROM {sql.table} WHERE {of_these} AND {sql.is_empty}", sent[: len(rollup.groups)])
