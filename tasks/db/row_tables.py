"""Creating and extending the tables and views that projectors declare."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple
from zlib import crc32

import sqlalchemy as sa

from models.projection.columns import Column
from models.projection.row import Table
from tasks.db import arrays, catalog, views
from tasks.db.catalog import MARK, Stored
from tasks.db.errors import Problem
from tasks.db.schema_changes import statements_on
from tasks.db.triggers import Step

# Room in each page, so that an update usually stays there. A table with one row for each key is updated most often.
FILLFACTOR, BUSY_FILLFACTOR = 70, 50


class Index(NamedTuple):
    table: Table
    columns: tuple[str, ...]
    unique: bool

    @property
    def name(self) -> str:
        name = "_".join((self.table.name, *self.columns, "key" if self.unique else "idx"))
        return name if len(name) <= 63 else f"{name[:54]}_{crc32(name.encode()):08x}"

    def create(self, connection: sa.Connection) -> None:
        """Build the index unless it exists. IF NOT EXISTS would be fooled by another table's index of that name."""
        table, kind = self.table.name, "UNIQUE INDEX" if self.unique else "INDEX"
        if self.name not in catalog.read(statements_on(connection), [table])[table].indexes:
            connection.exec_driver_sql(f'CREATE {kind} "{self.name}" ON "{table}" ({listed(self.columns)})')


def indexes_of(table: Table) -> list[Index]:
    groups = ((False, table.indexes), (True, table.unique))
    return [Index(table, names, unique) for unique, group in groups for names in dict.fromkeys(group)]


def listed(names: Iterable[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)


def create_missing(connection: sa.Connection, tables: Sequence[Table], queries: Mapping[str, str]) -> list[Index]:
    """Add missing tables and columns, and replace views. Nothing is ever dropped or narrowed.

    Returns the indexes that existing tables still lack.
    """
    stored = catalog.read(statements_on(connection), [*(table.name for table in tables), *queries])
    for table in tables:
        for _, apply in steps(connection, table, stored.get(table.name)):
            apply()
    for name, query in queries.items():
        if name in stored:
            views.replace(connection, name, query)
        else:
            views.create(connection, name, query)
            connection.exec_driver_sql(f"""COMMENT ON VIEW "{name}" IS '{MARK}'""")
    return [index for table in tables for index in missing_indexes(table, stored.get(table.name))]


def steps(connection: sa.Connection, table: Table, stored: Stored | None) -> list[Step]:
    """The steps that create or extend the table. Raises `Problem` if it cannot be made to fit its row class."""
    if stored:
        return list(_alterations(connection, table, stored))
    return [(f"create the table {table.name}", partial(_create, connection, table))]


def missing_indexes(table: Table, stored: Stored | None) -> list[Index]:
    """The indexes that an existing table lacks. A new table is created with its indexes."""
    return [index for index in indexes_of(table) if stored and index.name not in stored.indexes]


def as_migrated(connection: sa.Connection, table: Table, stored: Stored | None) -> str | None:
    """A query for what the table will hold after its `steps`. None if it already has every column."""
    found = stored.columns if stored else {}
    if not (new := [column for column in table.columns if column.name not in found]):
        return None
    defaults = {column: _default(connection, table, column) if found else "NULL" for column in new}
    columns = ", ".join(f'{text}::{column.sql_type} AS "{column.name}"' for column, text in defaults.items())
    return f'SELECT *, {columns} FROM "{table.name}"' if found else f"SELECT {columns} WHERE false"


def _create(connection: sa.Connection, table: Table) -> None:
    columns = ", ".join(_definition(connection, table, column) for column in table.columns)
    fillfactor = FILLFACTOR if len(table.key) > 1 else BUSY_FILLFACTOR
    connection.exec_driver_sql(
        f'CREATE TABLE "{table.name}" ({columns}, PRIMARY KEY ({listed(table.key)})) WITH (fillfactor = {fillfactor})'
    )
    connection.exec_driver_sql(f"""COMMENT ON TABLE "{table.name}" IS '{MARK}'""")
    for index in indexes_of(table):
        index.create(connection)


def has_column(stored: Stored, column: Column) -> bool:
    """Whether the table has a column of that name and type."""
    found = stored.columns.get(column.name)
    return found is not None and found.sql_type == column.sql_type.replace("timestamptz", "timestamp with time zone")


def _alterations(connection: sa.Connection, table: Table, stored: Stored) -> Iterator[Step]:
    found, alter = stored.columns, partial(_alter, connection, table)
    advice = "give it a new table name"
    if stored.key != table.key:
        raise Problem(f"the table {table.name} has another key than {table.row.__name__}; {advice}")
    declared = {column.name: column for column in table.columns}
    for column in table.columns:
        name = f"{table.name}.{column.name}"
        if column.name not in found:
            yield f"add the column {name}", partial(alter, f"ADD {_definition(connection, table, column)}")
        elif not has_column(stored, column):
            raise Problem(f"{name} has another type than in {table.row.__name__}; {advice}")
    for name, reflected in found.items():
        optional = declared[name].nullable if name in declared else not reflected.has_default
        if optional and reflected.not_null:
            quoted = connection.dialect.identifier_preparer.quote(name)  # Another tool may have named it.
            yield f"let {table.name}.{name} be NULL", partial(alter, f"ALTER {quoted} DROP NOT NULL")


def _alter(connection: sa.Connection, table: Table, change: str) -> None:
    connection.exec_driver_sql(f'ALTER TABLE "{table.name}" {change}')


def _definition(connection: sa.Connection, table: Table, column: Column) -> str:
    is_indexed = any(column.name in names for names in (table.key, *table.indexes, *table.unique))
    collation = ' COLLATE "C"' if is_indexed and column.sql_type == "text" else ""
    default = "" if column.name in table.key else f" DEFAULT {_default(connection, table, column)}"
    return f'"{column.name}" {column}{collation}{default}'


def _default(connection: sa.Connection, table: Table, column: Column) -> str:
    """The column's default as SQL. It fills the rows written by any release that does not know the column."""
    value = getattr(table.row(*table.key), column.name)
    value = None if value is None else arrays.text(value, column.sql_type)
    return str(statements_on(connection).value("SELECT quote_nullable(%s::text)", [value])).replace("%", "%%")
