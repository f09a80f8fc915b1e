"""Recording row states from Python while a reaction's trigger is disabled or missing.

This cannot wait for the trigger's repair, when nothing would show which rows were deleted or which changes were
history.
"""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import astuple

from models.projection.changes import Change
from models.projection.row import Row, Table
from tasks.db import rows
from tasks.db.database import Transaction
from tasks.projection import rollup_states
from tasks.projection.rollup_states import EditSeries
from tasks.reactions import deployment
from tasks.reactions.outbox import Declared, why_fenced
from tasks.runtime.service import Service


def record_changes(service: Service, tx: Transaction, changes: Sequence[Change]) -> None:
    """The rows are already written, so each `EditSeries` runs backwards, from the new rows to the old."""
    if off := _not_firing(service, tx, tables := {change.table for change in changes}):
        undoing = {
            table: EditSeries(
                {one.key: one.after for one in changes if one.table is table and one.after},
                [{one.key: one.before for one in changes if one.table is table}],
            )
            for table in tables
        }
        for reaction, (after, (before,)) in _courses(service, tx, off, undoing).items():
            _record(service, tx, reaction, before.values(), after.values())


def record_erasure(service: Service, tx: Transaction, table: str, ordering_keys: Sequence[str]) -> None:
    tables = [one for one in service.registry.tables if one.name == table]
    if off := _not_firing(service, tx, tables):
        stored = rows.load_owned(tx, tables, ordering_keys)
        deleting = {one: EditSeries(own, [dict.fromkeys(own)]) for one, own in stored.items()}
        for reaction, (before, (after,)) in _courses(service, tx, off, deleting).items():
            _record(service, tx, reaction, before.values(), after.values())


def _not_firing(service: Service, tx: Transaction, tables: Iterable[Table]) -> list[Declared]:
    return [
        reaction
        for reaction in deployment.changing_with(service, tables)
        if not deployment.trigger(service, reaction).fires(tx)
        and not why_fenced(reaction, deployment.stored_of(tx, reaction.name))
    ]


def _courses(
    service: Service, tx: Transaction, reactions: list[Declared], sources: Mapping[Table, EditSeries]
) -> dict[Declared, EditSeries]:
    chain = rollup_states.leading_to(service, sources, [one.source for one in reactions])
    courses = {**sources, **rollup_states.follow(service, tx, chain, sources)}
    return {one: courses[one.source] for one in reactions if one.source in courses}


def _record(
    service: Service, tx: Transaction, reaction: Declared, before: Iterable[Row | None], after: Iterable[Row | None]
) -> None:
    old, of_old = rows.as_relation(reaction.source, [astuple(row) for row in before if row], "before")
    new, of_new = rows.as_relation(reaction.source, [astuple(row) for row in after if row], "after")
    tx.run(deployment.trigger(service, reaction).action(old, new), of_old | of_new)
