"""The indexes that derived tables and groups need on tables that others declare."""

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
    of_groups = (index for one in service.registry.groups.values() for index in _of_group(service, one))
    wanted = {index.name: index for index in (*of_derived, *of_groups)}
    stored = catalog.read(tx, {index.table.name for index in wanted.values()}) if wanted else {}
    built = {name for table in stored.values() for name in table.indexes}
    return [index for name, index in wanted.items() if name not in built]


def _of_group(service: Service, group: Group) -> Iterator[Index]:
    """To list its members, and to find its rows in each table, unless an index starts with such a column."""
    for table in service.registry.tables:
        leading = {names[0] for names in (table.key, *table.indexes, *table.unique) if names}
        if table is group.table and group.by not in leading:
            yield Index(table, (group.by, "user_id"), unique=False)
        elif (names := relations.named(service, table.name).columns_for(group)) and leading.isdisjoint(names):
            yield Index(table, names, unique=False)
