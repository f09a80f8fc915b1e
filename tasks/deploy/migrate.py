"""Bringing a database up to date, in steps that keep no reader waiting for long."""

from collections.abc import Callable
from functools import partial
from operator import methodcaller

import sqlalchemy as sa

from tasks.db import formats, migrations, row_tables, schema_changes, search_path, triggers
from tasks.db.database import Statements
from tasks.db.errors import Outage, Problem, Unwritable, without_values
from tasks.db.triggers import Step
from tasks.deploy import implied_indexes, misfits, registration
from tasks.derived import deployment
from tasks.projection import calendar, columns, projector_state, rollups
from tasks.runtime.extension import extensions_of
from tasks.runtime.service import Service


def migrate(
    service: Service,
    *,
    adopt_calendar: bool = False,
    lock_wait: float = schema_changes.DEADLINE_SECONDS,
    first: Callable[[sa.Connection], object] = lambda _: None,
) -> None:
    """`lock_wait` is how many seconds each step may keep trying for its locks.

    `first` runs in the transaction that changes the read models' schema, before those changes.
    """
    database, failure = service.database, "the migration failed and changed nothing"
    for index in schema_changes.apply(database, partial(_change_schema, service, first), lock_wait, failure):
        _build_index(service, index, lock_wait)
    _add_fences(service, lock_wait)
    calendar.record(service)
    registration.register(service)
    registration.record_checked_types(service)
    if adopt_calendar:
        registration.adopt_calendar(service)
    registration.check(service)
    _fill_rollups(service, lock_wait)
    deployment.fill(service)


def _change_schema(
    service: Service, first: Callable[[sa.Connection], object], connection: sa.Connection
) -> list[row_tables.Index]:
    tx = schema_changes.statements_on(connection)
    if (encoding := tx.value("SHOW server_encoding")) != "UTF8":
        raise Problem(f"the database's encoding is {encoding}, and events can hold any text; create it as UTF8")
    search_path.check_for_migration(tx)
    if not migrations.up_to_date(tx):
        migrations.upgrade(connection)
    first(connection)
    steps, created = trigger_steps(service, connection), columns.missing(tx, service.registry.with_rows())
    indexes = row_tables.create_missing(connection, service.registry.tables, service.registry.views)
    for _, apply in steps:
        apply()
    triggers.seal(tx)
    columns.record_migration(tx, created)
    for statement, is_locked in _missing_fences(service, tx).items():
        if is_locked:
            tx.run(statement)
    return [*indexes, *implied_indexes.missing(service, tx)]


def _build_index(service: Service, index: row_tables.Index, lock_wait: float) -> None:
    """In its own transaction, the build blocks only writers. After an ALTER TABLE, it would block readers too."""
    failure = f"the migration made its other changes to the schema, but not the index {index.name}"
    try:
        schema_changes.apply(service.database, index.create, lock_wait, failure)
    except Problem as error:
        if isinstance(error, Outage) or not (misfit := misfits.of_index(service, index)):
            raise
        raise Problem(f"the migration made its other changes to the schema, but {misfit}") from None


def _fill_rollups(service: Service, lock_wait: float) -> None:
    """If a rollup cannot hold a stored row, remove its trigger, which would otherwise fail each change to that row."""
    causes = []
    for rollup in service.registry.rollups.values():
        try:
            for statement, words in rollups.index_steps(service, service.database, rollup).items():
                change = methodcaller("exec_driver_sql", statement.replace("%", "%%"))
                schema_changes.apply(service.database, change, lock_wait, f"the migration could not {words}")
            if rollup.name in rollups.unfilled(service, service.database):
                rollups.mend(service, rollup)
        except (Problem, Unwritable) as error:
            misfit = None if isinstance(error, Outage) else misfits.of_rollup(service, rollup)
            if not misfit and isinstance(error, Problem):
                raise
            failure = f"the rollup {rollup.name} cannot be filled ({without_values(str(error))})"
            schema_changes.apply(service.database, partial(rollups.remove_trigger, service, rollup), lock_wait, failure)
            causes.append(misfit or failure)
    if causes:
        raise Problem(f"the migration did everything else, but {'. Also, '.join(causes)}. Then migrate again")


def _missing_fences(service: Service, tx: Statements) -> dict[str, bool]:
    """Includes the tables of projectors that this code no longer declares."""
    registered = (table for one in projector_state.of_all(tx).values() for table in one.owners)
    return formats.missing_fences(tx, [*(table.name for table in service.registry.tables), *registered])


def _add_fences(service: Service, lock_wait: float) -> None:
    """Add the stored-format triggers one table at a time. Locking all tables would deadlock with running workers."""
    failure = "the migration made its other changes to the schema, but older processes are not fenced off yet"
    for statement in _missing_fences(service, service.database):
        schema_changes.apply(service.database, methodcaller("exec_driver_sql", statement), lock_wait, failure)


def trigger_steps(service: Service, connection: sa.Connection) -> list[Step]:
    of_extensions = (step for one in extensions_of(service) for step in one.schema_steps(service, connection))
    return [*rollups.schema_steps(service, connection), *of_extensions]
