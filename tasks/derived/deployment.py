"""Deploying a derived table. Its triggers are committed together with the entry that requests its fill."""

from collections.abc import Iterator
from functools import partial

import sqlalchemy as sa

from models.projection.derived import Derived
from tasks.db import triggers
from tasks.db.database import Statements
from tasks.db.errors import Problem
from tasks.db.schema_changes import statements_on
from tasks.db.triggers import Step
from tasks.derived import failed, owed, records, sink
from tasks.derived.records import Record
from tasks.outbox import records as paces
from tasks.projection import projector_state
from tasks.refold import rebuild_jobs
from tasks.runtime.service import Service


def why_filled(service: Service, tx: Statements, derived: Derived, record: Record | None) -> str | None:
    """Why `migrate` will recompute every row, or None. A new calendar does not count until it is adopted."""
    if record is None:
        return "it is new"
    changed = [words for part, words in records.changes(service, derived, record).items() if part != "calendar"]
    return next(iter(changed), None) or trigger_fault(service, tx, derived)


def trigger_fault(service: Service, tx: Statements, derived: Derived) -> str | None:
    faults = ((table, owed.trigger(service, derived, number).fault(tx)) for number, table in enumerate(derived.inputs))
    return next((f"its trigger on {table.name} {fault}" for table, fault in faults if fault), None)


def schema_steps(service: Service, connection: sa.Connection) -> Iterator[Step]:
    tx = statements_on(connection)
    for name, inputs in records.dropped(tx):
        yield f"forget the derived table {name}, which was dropped", partial(_forget, tx, name, len(inputs))
    for name, derived in service.registry.derived.items():
        if not (record := records.of(tx, name)):
            _check_unused(tx, name)
        reason = why_filled(service, tx, derived, record)
        for number, table in enumerate(derived.inputs):
            yield from owed.trigger(service, derived, number).steps(
                connection, tx, f"feed {name} by a trigger on {table.name}"
            )
        if reason:
            yield f"fill {name} while events flow, as {reason}", partial(_deploy, service, tx, derived, record)
        elif record and record.watched != (watched := records.is_watched(service, derived)):
            words = f"record {'the' if watched else 'no'} states of rows for the reactions that are built on {name}"
            yield words, partial(records.update, tx, name, watched=watched)


def _check_unused(tx: Statements, name: str) -> None:
    for projector in projector_state.of_all(tx).values():
        if name in projector.existing_tables:
            raise Problem(f"{name} is a table of the projector {projector.name}; give the derived table another name")


def _deploy(service: Service, tx: Statements, derived: Derived, record: Record | None) -> None:
    inputs, had = [table.name for table in derived.inputs], record.inputs if record else []
    records.deploy(service, tx, derived)
    if had != inputs:
        _drop_triggers(tx, derived.name, range(len(inputs), len(had)))
        if had[:1] == inputs[:1]:
            owed.drop(tx, derived.name, keep_source=True)
        else:
            _drop_work(tx, derived.name)
    owed.restart_fill(tx, derived.name)


def _drop_triggers(tx: Statements, name: str, numbers: range) -> None:
    for number in numbers:
        tx.run(triggers.drop(owed.trigger_name(name, number)))


def _drop_work(tx: Statements, name: str) -> None:
    """Drops all pending work that refers to rows of the table's source."""
    owed.drop(tx, name)
    failed.drop(tx, name)
    rebuild_jobs.cancel_all(tx, name)


def _forget(tx: Statements, name: str, inputs: int) -> None:
    _drop_triggers(tx, name, range(inputs))
    records.forget(tx, name)
    _drop_work(tx, name)
    paces.forget(tx, sink.sink_name(name))


def fill(service: Service) -> None:
    """Catches up the first unfilled table and every later one. If this process dies, the workers finish the job."""
    started = False
    for derived in service.registry.derived.values():
        with service.database.transaction() as tx:
            record = records.of(tx, derived.name)
            if record and records.changes(service, derived, record).keys() == {"calendar"}:
                _deploy(service, tx, derived, record)
            started |= not records.require(service, tx, derived).filled
        if started:
            sink.catch_up(service, derived)
