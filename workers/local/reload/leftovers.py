"""Drops the read models that `migrate` would refuse or leave behind. The journal can rebuild all of them."""

from collections.abc import Iterator, Mapping

import sqlalchemy as sa

from models.projection.projector import Projector
from models.projection.rollup import Rollup
from models.projection.row import Table
from tasks.db import catalog, row_tables, views
from tasks.db.database import Statements
from tasks.db.errors import Problem
from tasks.db.schema_changes import statements_on
from tasks.derived import records
from tasks.projection import projector_state, rollups
from tasks.reactions import deployment as reactions
from tasks.refold import rebuild_jobs
from tasks.runtime.service import Service

_MARKED = """
    SELECT relname, relkind = 'v' FROM pg_class
    WHERE relkind IN ('r', 'v') AND pg_table_is_visible(oid) AND starts_with(obj_description(oid, 'pg_class'), %s)
"""
_BUILT_BY_OTHERS = """
    SELECT 'the view ' || oid::regclass FROM pg_class
    WHERE relkind IN ('v', 'm') AND starts_with(obj_description(oid, 'pg_class'), %s) IS NOT TRUE
    UNION ALL SELECT 'the foreign key ' || conname FROM pg_constraint WHERE contype = 'f'
"""


def read_models(tx: Statements) -> dict[str, bool]:
    """Map the name of each stored read model to whether it is a view."""
    return dict(tx.rows(_MARKED, [catalog.MARK]))


def drop_leftovers(service: Service, connection: sa.Connection) -> None:
    """Run this in the migration's transaction, which then creates whatever is declared but missing."""
    tx, registry = statements_on(connection), service.registry
    of_others = set(tx.values(_BUILT_BY_OTHERS, [catalog.MARK]))
    is_view = read_models(tx)
    stored = catalog.read(tx, [name for name in is_view if not is_view[name]])
    fitting = {table for table in registry.tables if table.name in stored and _fits(service, tx, table, stored)}
    kept = fitting - {one for table in set(registry.tables) - fitting for one in registry.downstream(table)}
    dropped = stored.keys() - {table.name for table in kept}
    for name in reactions.deployed(tx):
        if name not in registry.reactions or registry.reactions[name].source.name in dropped:
            reactions.remove(name, connection)
    for name in dropped:
        tx.run(f'DROP TABLE "{name}" CASCADE')
        rollups.forget(tx, name)
    projector_state.disown(tx, dropped)
    for table in kept:
        for statement in _drop_statements(table, stored[table.name]):
            tx.run(statement)
    for name in filter(is_view.get, is_view):
        if name not in registry.views or not views.has_columns_of(connection, name, registry.views[name]):
            tx.run(f'DROP VIEW IF EXISTS "{name}" CASCADE')
    for name, state in projector_state.of_all(tx).items():
        # A projector without columns feeds a sink, and keeps its checkpoint while that sink is switched off.
        if name not in registry.projectors and state.columns:
            rebuild_jobs.cancel_all(tx, name)
            projector_state.forget(tx, name)
    if lost := of_others - set(tx.values(_BUILT_BY_OTHERS, [catalog.MARK])):
        raise Problem(f"this edit would drop {min(lost)}, which no projector made; drop it yourself, and save again")


def _fits(service: Service, tx: Statements, table: Table, stored: Mapping[str, catalog.Stored]) -> bool:
    """Whether the stored table can be kept. A projector's table is kept if its key and its projector are unchanged."""
    maker, found = service.registry.maker(table), stored[table.name]
    unfit = _unfit_columns(table, found)
    owners = [name for name, state in projector_state.of_all(tx).items() if table.name in state.owners]
    if found.key != table.key or (records.of(tx, table.name) is None) != isinstance(maker, Projector | Rollup):
        return False
    if isinstance(maker, Projector):
        return owners == [maker.name] and not unfit.intersection(table.key)
    return not owners and not unfit


def _unfit_columns(table: Table, stored: catalog.Stored) -> set[str]:
    return stored.columns.keys() - {one.name for one in table.columns if row_tables.has_column(stored, one)}


def _drop_statements(table: Table, stored: catalog.Stored) -> Iterator[str]:
    for name in _unfit_columns(table, stored):
        yield f'ALTER TABLE "{table.name}" DROP "{name}" CASCADE'
    for name in stored.indexes - {index.name for index in row_tables.indexes_of(table)}:
        if name.startswith(f"{table.name}_") and name.endswith("_key"):  # A unique index would still refuse rows.
            yield f'DROP INDEX IF EXISTS "{name}"'
