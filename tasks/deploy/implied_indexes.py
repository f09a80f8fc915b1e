"""The indexes that derived tables and groups need on the tables that they read."""

from collections.abc import Iterator

from models.projection.group import Group
from tasks.db import catalog
from tasks.db.database import Statements
from tasks.db.row_tables import Index
from tasks.derived import sources
from tasks.queries import relations
from tasks.runtime.service import Service


def missing(service: Service, tx: Statements) -> list[Index]:
    of_derived = (index for one in service.registry.derived.values() for index in sources.indexes(one))
    of_groups = (index for one in service.registry.groups.values() for index in _group_indexes(service, one))
    wanted = {index.name: index for index in (*of_derived, *of_groups)}
    stored = catalog.read(tx, {index.table.name for index in wanted.values()}) if wanted else {}
    built = {name for table in stored.values() for name in table.indexes}
    return [index for name, index in wanted.items() if name not in built]


def _group_indexes(service: Service, group: Group) -> Iterator[Index]:
    """Indexes to list the group's members and to find its rows, where no declared index starts with that column."""
    for table in service.registry.tables:
        leading = {names[0] for names in (table.key, *table.indexes, *table.unique) if names}
        if table is group.table and group.by not in leading:
            yield Index(table, (group.by, "user_id"), unique=False)
        elif (names := relations.named(service, table.name).columns_for(group)) and leading.isdisjoint(names):
            yield Index(table, names, unique=False)
