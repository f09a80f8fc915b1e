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
from tasks.db import arrays, views
from tasks.db.errors import Problem
from tasks.db.schema import ID, TIME
from tasks.db.triggers import Step

# Room in each page, so that an update usually stays there. A table with one row for each key is updated most often.
FILLFACTOR, BUSY_FILLFACTOR = 70, 50
_MARK = "Kept by a projector."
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
    indexes = [
        sa.Index(_index_name(table, names, unique), *names, unique=unique)
        for unique, group in ((False, table.indexes), (True, table.unique))
        for names in group
    ]
    return sa.Table(table.name, metadata, *columns, *indexes)


def _index_name(table: Table, names: tuple[str, ...], unique: bool) -> str:
    name = "_".join((table.name, *names, "key" if unique else "idx"))
    return name if len(name) <= 63 else f"{name[:54]}_{crc32(name.encode()):08x}"


def create_missing(connection: sa.Connection, tables: Sequence[Table], queries: Mapping[str, str]) -> list[sa.Index]:
    """Add missing tables and columns, and replace views. Nothing is ever dropped or narrowed.

    Returns the indexes that existing tables still lack.
    """
    for table in tables:
        for _, apply in steps(connection, table):
            apply()
    for name, query in queries.items():
        if exists_as_ours(connection, name):
            views.replace(connection, name, query)
        else:
            views.create(connection, name, query)
            connection.exec_driver_sql(f"""COMMENT ON VIEW "{name}" IS '{_MARK}'""")
    return [index for table in tables for index in missing_indexes(connection, table)]


def steps(connection: sa.Connection, table: Table) -> list[Step]:
    """What the table needs, in words and as a function. Raises `Problem` if it cannot be made to fit."""
    declared = declare(table, sa.MetaData())
    if exists_as_ours(connection, table.name):
        return list(_extensions(connection, table, declared))
    return [(f"create the table {table.name}", partial(_create, connection, table, declared))]


def missing_indexes(connection: sa.Connection, table: Table) -> list[sa.Index]:
    inspector = sa.inspect(connection)
    if not inspector.has_table(table.name):
        return []
    found = {index["name"] for index in inspector.get_indexes(table.name)}
    return [index for index in declare(table, sa.MetaData()).indexes if index.name not in found]


def as_migrated(connection: sa.Connection, table: Table) -> str | None:
    """A query for what the table will hold after its `steps`. None if it has every column already."""
    inspector = sa.inspect(connection)
    found = {one["name"] for one in inspector.get_columns(table.name)} if inspector.has_table(table.name) else set()
    if not (new := [column for column in table.columns if column.name not in found]):
        return None
    defaults = (sa.literal(_default(table, column.name) if found else None, sa.Text) for column in new)
    texts = (one.compile(connection, compile_kwargs={"literal_binds": True}) for one in defaults)
    columns = ", ".join(
        f'{text}::{column.sql_type} AS "{column.name}"' for text, column in zip(texts, new, strict=True)
    )
    return f'SELECT *, {columns} FROM "{table.name}"' if found else f"SELECT {columns} WHERE false"


def exists_as_ours(connection: sa.Connection, name: str) -> bool:
    """The database may be shared, and a rebuild would empty a table that only happens to have the same name."""
    inspector = sa.inspect(connection)
    if not inspector.has_table(name):
        return False
    if not (inspector.get_table_comment(name)["text"] or "").startswith(_MARK):
        raise Problem(
            f"the database already has a table or view called {name}; choose another name, "
            f"or hand it over to the projector by giving it the comment '{_MARK}'"
        )
    return True


def _create(connection: sa.Connection, table: Table, declared: sa.Table) -> None:
    for column in declared.columns:
        if not column.primary_key and (default := _default(table, column.name)) is not None:
            column.server_default = sa.DefaultClause(default)
    declared.comment = _MARK
    declared.create(connection)
    fillfactor = FILLFACTOR if len(table.key) > 1 else BUSY_FILLFACTOR
    connection.exec_driver_sql(f'ALTER TABLE "{table.name}" SET (fillfactor = {fillfactor})')


def _extensions(connection: sa.Connection, table: Table, declared: sa.Table) -> Iterator[Step]:
    inspector = sa.inspect(connection)
    found = {column["name"]: column for column in inspector.get_columns(table.name)}
    advice = "give it a new table name, and if it is a projector's, raise the version to fill it"
    if tuple(inspector.get_pk_constraint(table.name)["constrained_columns"]) != table.key:
        raise Problem(f"the table {table.name} has another key than {table.row.__name__}; {advice}")
    operations = Operations(MigrationContext.configure(connection))
    for column in declared.columns:
        name = f"{table.name}.{column.name}"
        if column.name not in found:
            default = _default(table, column.name)
            added = sa.Column(column.name, column.type, nullable=column.nullable, server_default=default)
            yield f"add the column {name}", partial(operations.add_column, table.name, added)
        elif _type_name(connection, found[column.name]["type"]) != _type_name(connection, column.type):
            raise Problem(f"{name} has another type than in {table.row.__name__}; {advice}")
    for name, stored in found.items():
        optional = declared.columns[name].nullable if name in declared.columns else stored["default"] is None
        if optional and not stored["nullable"]:
            yield f"let {table.name}.{name} be NULL", partial(operations.alter_column, table.name, name, nullable=True)


def _type_name(connection: sa.Connection, kind: Any) -> str:
    return str(kind.compile(connection.dialect)).partition(" COLLATE")[0]


def _default(table: Table, name: str) -> str | None:
    """What a column holds in the rows of a release that does not know it, whether an earlier or a later one."""
    value = getattr(table.row(*table.key), name)
    if value is None or isinstance(value, str):
        return value
    return arrays.array(value) if isinstance(value, list) else msgspec.json.encode(value).decode().strip('"')
