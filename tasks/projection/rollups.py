"""Rollups. A trigger adds what each statement wrote, after minus before, to the groups in the same transaction.

So a rollup's difference from its GROUP BY never changes by itself. Filling and repairing therefore read that difference
in one snapshot, and add it later, while the lanes go on. The extremes of a group that differs are looked up then.

A group is set to zero before it is deleted, so a trigger on a rollup filters its rows with `existing`.
"""

from collections.abc import Iterable, Iterator, Sequence
from decimal import localcontext
from functools import partial

import sqlalchemy as sa

from models.projection.changes import Change
from models.projection.columns import Column
from models.projection.derived import Derived
from models.projection.formulas import EXACT, quoted
from models.projection.projector import Projector
from models.projection.rollup import Rollup
from models.projection.row import Table
from tasks.db import arrays, triggers
from tasks.db.database import Statements, Transaction
from tasks.db.errors import Problem
from tasks.db.schema_changes import statements_on
from tasks.db.triggers import Step, Trigger
from tasks.projection import outbox
from tasks.projection.rollup_sql import Sql
from tasks.runtime.extension import extensions_of
from tasks.runtime.service import Service

_GROUPS_AT_A_TIME = 5000  # The projector's lanes wait while these are written.

_UNFILLED = "SELECT name FROM projection_engine.rollups WHERE NOT filled AND name = ANY(%s::text[])"
_LOCK = "SELECT FROM projection_engine.rollups WHERE name = %s FOR UPDATE"
_EXISTS = "SELECT to_regclass(quote_ident(%s)) IS NOT NULL"
_INDEXES = """
    SELECT relname FROM pg_class WHERE relname ~ ('^' || %s || '_[0-9a-f]{8}_idx$') AND relkind = 'i'
        AND pg_table_is_visible(oid)
"""
_SET_FILLED = """
    INSERT INTO projection_engine.rollups VALUES (%s, %s) ON CONFLICT (name) DO UPDATE SET filled = excluded.filled
"""


def _trigger(service: Service, rollup: Rollup) -> Trigger:
    exists = f"""to_regclass('"{rollup.name}"') IS NOT NULL"""
    return Trigger(f"rollup_{rollup.name}", rollup.source.name, Sql(service, rollup).on_write, exists)


def schema_steps(service: Service, connection: sa.Connection) -> Iterator[Step]:
    """Call this before the tables are created, and apply the steps afterwards."""
    tx = statements_on(connection)
    for rollup in service.registry.rollups.values():
        words = f"keep {rollup.name} by a trigger on {rollup.source.name}"
        yield from _trigger(service, rollup).steps(connection, tx, words)
        if not is_deployed(service, tx, rollup):
            yield f"fill {rollup.name} while events flow", partial(mark_unfilled, tx, rollup)


def index_steps(service: Service, tx: Statements, rollup: Rollup) -> dict[str, str]:
    """The statements that create and drop the source's indexes for the rollup's extremes, with their descriptions."""
    wanted, stored = dict(Sql(service, rollup).indexes()), tx.values(_INDEXES, [rollup.name])
    steps = {f'DROP INDEX IF EXISTS "{name}"': f"drop the index {name}" for name in stored if name not in wanted}
    for name in sorted(wanted.keys() - stored):
        words = f"build the index {name}, which blocks writes to {rollup.source.name} meanwhile"
        steps[f'CREATE INDEX IF NOT EXISTS "{name}" {wanted[name]}'] = words
    return steps


def remove_trigger(service: Service, rollup: Rollup, connection: sa.Connection) -> None:
    connection.exec_driver_sql(triggers.drop(_trigger(service, rollup).name))


def forget(tx: Statements, name: str) -> None:
    """Drop the trigger and the record of the rollup with that name, if there is one."""
    if tx.run("DELETE FROM projection_engine.rollups WHERE name = %s", [name]).rowcount:
        tx.run(triggers.drop(f"rollup_{name}"))


def mark_unfilled(tx: Statements, rollup: Rollup) -> None:
    tx.run(_SET_FILLED, [rollup.name, False])


def is_any_unfilled(names: Iterable[str]) -> str:
    """An SQL condition for another package's trigger."""
    return f"EXISTS ({_UNFILLED % quoted(arrays.array(names))})"


def existing(service: Service, table: Table, relation: str) -> str:
    """SQL for a trigger's relation. If the table is a rollup, it omits the emptied groups that await deletion."""
    if not (isinstance(rollup := service.registry.maker(table), Rollup) and rollup.exists):
        return relation
    # A join, because it may stand with or without an alias.
    return f'((SELECT * FROM {relation} "Any" WHERE {rollup.exists.sql}) "Existing" CROSS JOIN (SELECT) "One")'


def unfilled(service: Service, tx: Statements) -> list[str]:
    return tx.values(_UNFILLED, [list(service.registry.rollups)]) if service.registry.rollups else []


def unkept(service: Service, tx: Statements) -> dict[str, str]:
    """The rollups whose table or trigger is not as this process declares it, each with the cause."""
    return {name: cause for name, one in service.registry.rollups.items() if (cause := _fault(service, tx, one))}


def stale(service: Service, tx: Statements) -> list[Rollup]:
    """The rollups that may differ from their sources. `migrate` turns unkept into unfilled, so read in that order."""
    names = {*unkept(service, tx), *unfilled(service, tx)}
    return [one for name, one in service.registry.rollups.items() if name in names and tx.value(_EXISTS, [name])]


def is_deployed(service: Service, tx: Statements, rollup: Rollup) -> bool:
    return _fault(service, tx, rollup) is None


def _fault(service: Service, tx: Statements, rollup: Rollup) -> str | None:
    if not tx.value(_EXISTS, [rollup.name]):
        return "its table is missing"
    return (fault := _trigger(service, rollup).fault(tx)) and f"its trigger on {rollup.source.name} {fault}"


def differences(service: Service, rollup: Rollup) -> list[Change]:
    """The groups that differ from the source. This reads one snapshot, so it works on a replica."""
    if not is_deployed(service, service.database, rollup):
        raise Problem(f"the database does not keep {rollup.name} as this code declares it; run `projections migrate`")
    with service.database.transaction(snapshot=True, by_key=False) as tx:
        found = tx.rows(Sql(service, rollup).differences())
    table, parts, width = rollup.table, len(rollup.groups), len(rollup.sums) + len(rollup.extremes)
    changes = []
    for record in found:
        key, sides = record[:parts], (record[parts:-width], record[-width:])
        changes.append(Change(table, key, *(None if sums[0] is None else table.row(*key, *sums) for sums in sides)))
    return changes


def mend(service: Service, rollup: Rollup) -> list[Change]:
    """Repair the rollup. Only one process does so at a time, since two would each add the difference."""
    with service.exclusively(f"mend {rollup.name}", wait=True) as alone:
        assert alone
        changes = differences(alone, rollup)
        for some in arrays.chunks(changes, _GROUPS_AT_A_TIME):
            _add(alone, rollup, some)
        with alone.database.transaction() as tx:
            tx.run(_LOCK, [rollup.name])  # A migration may be changing its formula.
            if is_deployed(alone, tx, rollup):
                tx.run(_SET_FILLED, [rollup.name, True])
                _announce(alone, tx, rollup)
    return changes


def mend_all(service: Service, writer: Projector | Derived) -> int:
    """Repair the rollups that are built on the writer's rows. Returns how many groups differed."""
    kept = [one for one in service.registry.rollups_of(writer) if is_deployed(service, service.database, one)]
    return sum(len(mend(service, one)) for one in kept)


def _add(service: Service, rollup: Rollup, changes: Sequence[Change]) -> None:
    sql, columns, keys = Sql(service, rollup), rollup.table.columns, [one.key for one in changes]
    with localcontext(EXACT):
        records = [
            (*one.key, *(getattr(one.after, name, 0) - getattr(one.before, name, 0) for name in rollup.sums))
            for one in changes
        ]
    with service.database.transaction() as tx:
        outbox.caused_by(tx, outbox.HISTORY)
        lock_for_writing(service, tx, rollup)
        tx.run(sql.mend(unnested(records, columns)))
        of_these = f"({sql.groups}) IN (SELECT * FROM {unnested(keys, columns)})"
        tx.run(f"DELETE FROM {sql.table} WHERE {of_these} AND {sql.is_empty}")
        _announce(service, tx, rollup)


def _announce(service: Service, tx: Transaction, rollup: Rollup) -> None:
    for extension in extensions_of(service):
        extension.on_mend(service, tx, rollup.table)


def lock_for_writing(service: Service, tx: Statements, rollup: Rollup) -> None:
    """Lock this rollup, and the other rollups of its projector or derived table, until the transaction ends."""
    tx.run(f"SELECT {Sql(service, rollup).lock}")


def unnested(records: Sequence[Sequence[object]], columns: Sequence[Column]) -> str:
    """SQL for the records, written as literals because a formula can hold a `%`. A key may be NaN or infinite."""
    sent = [
        arrays.column([str(one) if isinstance(one, float) else one for one in values], column.sql_type)
        for values, column in zip(zip(*records, strict=True), columns, strict=False)
    ]
    typed = (f"{quoted(text)}::{column.sql_type}[]" for text, column in zip(sent, columns, strict=False))
    return f"unnest({', '.join(typed)})"
