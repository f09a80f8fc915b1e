"""Creating and extending the tables and views that projectors declare."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any
from zlib import crc32

import msgspec
import sqlalchemy as sa
from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy.dialects.postgresql import ARRAY, DOUBLE_PRECISION, JSONB

from models.projection.row import Table
from tasks.db import arrays, catalog, views
from tasks.db.catalog import MARK, Stored
from tasks.db.errors import Problem
from tasks.db.schema import ID, TIME
from tasks.db.schema_changes import statements_on
from tasks.db.triggers import Step

# Room in each page, so that an update usually stays there. A table with one row for each key is updated most often.
FILLFACTOR, BUSY_FILLFACTOR = 70, 50
_TYPES: dict[str, Any] = {
    "text": sa.Text(),
    "bigint": sa.BigInteger(),
    "double precision": DOUBLE_PRECISION(),
    "boolean": sa.Boolean(),
    "timestamptz": TIME,
    "date": sa.Date(),
    "text[]": ARRAY(sa.Text()),
    "bigint[]": ARRAY(sa.BigInteger()),
    "jsonb": JSONB(),
}


def declare(table: Table, metadata: sa.MetaData) -> sa.Table:
    indexed = {name for names in (table.key, *table.indexes, *table.unique) for name in names}
    columns = [
        sa.Column(
            column.name,
            ID if column.sql_type == "text" and column.name in indexed else _TYPES[column.sql_type],
            primary_key=column.name in table.key,
            nullable=column.nullable,
            autoincrement=False,
        )
        for column in table.columns
    ]
    indexes = [sa.Index(name, *names, unique=unique) for name, (names, unique) in _indexes(table).items()]
    return sa.Table(table.name, metadata, *columns, *indexes)


def _indexes(table: Table) -> dict[str, tuple[tuple[str, ...], bool]]:
    """Each one's columns and whether it is unique, by its name."""
    groups = ((False, table.indexes), (True, table.unique))
    return {_index_name(table, names, unique): (names, unique) for unique, group in groups for names in group}


def _index_name(table: Table, names: tuple[str, ...], unique: bool) -> str:
    name = "_".join((table.name, *names, "key" if unique else "idx"))
    return name if len(name) <= 63 else f"{name[:54]}_{crc32(name.encode()):08x}"


def create_missing(connection: sa.Connection, tables: Sequence[Table], queries: Mapping[str, str]) -> list[sa.Index]:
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
    """What the table needs, in words and as a function. Raises `Problem` if it cannot be made to fit."""
    if stored:
        return list(_extensions(connection, table, stored))
    return [(f"create the table {table.name}", partial(_create, connection, table))]


def missing_indexes(table: Table, stored: Stored | None) -> list[sa.Index]:
    """A new table lacks none, since it is created with them."""
    if not stored or _indexes(table).keys() <= stored.indexes:
        return []
    return [index for index in declare(table, sa.MetaData()).indexes if index.name not in stored.indexes]


def as_migrated(connection: sa.Connection, table: Table, stored: Stored | None) -> str | None:
    """A query for what the table will hold after its `steps`. None if it has every column already."""
    found = stored.columns if stored else {}
    if not (new := [column for column in table.columns if column.name not in found]):
        return None
    defaults = (sa.literal(_default(table, column.name) if found else None, sa.Text) for column in new)
    texts = (one.compile(connection, compile_kwargs={"literal_binds": True}) for one in defaults)
    columns = ", ".join(
        f'{text}::{column.sql_type} AS "{column.name}"' for text, column in zip(texts, new, strict=True)
    )
    return f'SELECT *, {columns} FROM "{table.name}"' if found else f"SELECT {columns} WHERE false"


def _create(connection: sa.Connection, table: Table) -> None:
    declared = declare(table, sa.MetaData())
    for column in declared.columns:
        if not column.primary_key and (default := _default(table, column.name)) is not None:
            column.server_default = sa.DefaultClause(default)
    declared.comment = MARK
    declared.create(connection)
    fillfactor = FILLFACTOR if len(table.key) > 1 else BUSY_FILLFACTOR
    connection.exec_driver_sql(f'ALTER TABLE "{table.name}" SET (fillfactor = {fillfactor})')


def _extensions(connection: sa.Connection, table: Table, stored: Stored) -> Iterator[Step]:
    found = stored.columns
    advice = "give it a new table name"
    if stored.key != table.key:
        raise Problem(f"the table {table.name} has another key than {table.row.__name__}; {advice}")
    declared = {column.name: column for column in table.columns}
    for column in table.columns:
        name = f"{table.name}.{column.name}"
        if column.name not in found:
            kind, default = declare(table, sa.MetaData()).columns[column.name].type, _default(table, column.name)
            added = sa.Column(column.name, kind, nullable=column.nullable, server_default=default)
            yield f"add the column {name}", partial(_add_column, connection, table, added)
        elif found[column.name].sql_type != _TYPES[column.sql_type].compile(connection.dialect).lower():
            raise Problem(f"{name} has another type than in {table.row.__name__}; {advice}")
    for name, reflected in found.items():
        optional = declared[name].nullable if name in declared else not reflected.has_default
        if optional and reflected.not_null:
            yield f"let {table.name}.{name} be NULL", partial(_allow_null, connection, table, name)


def _add_column(connection: sa.Connection, table: Table, column: sa.Column[Any]) -> None:
    Operations(MigrationContext.configure(connection)).add_column(table.name, column)


def _allow_null(connection: sa.Connection, table: Table, name: str) -> None:
    Operations(MigrationContext.configure(connection)).alter_column(table.name, name, nullable=True)


def _default(table: Table, name: str) -> str | None:
    """What a column holds in the rows of a release that does not know it, whether an earlier or a later one."""
    value = getattr(table.row(*table.key), name)
    if value is None or isinstance(value, str):
        return value
    return arrays.array(value) if isinstance(value, list) else msgspec.json.encode(value).decode().strip('"')
