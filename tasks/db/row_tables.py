"""Creating and extending the tables and views that projectors declare."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from zlib import crc32

import msgspec
import sqlalchemy as sa
from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy.dialects.postgresql import ARRAY, DOUBLE_PRECISION, JSONB
from sqlalchemy.engine import ObjectKind, ObjectScope
from sqlalchemy.engine.interfaces import ReflectedColumn

from models.projection.row import Table
from tasks.db import arrays, views
from tasks.db.errors import Problem
from tasks.db.schema import ID, TIME
from tasks.db.triggers import Step

T = TypeVar("T")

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


@dataclass(frozen=True)
class Stored:
    """A table as the database has it."""

    columns: dict[str, ReflectedColumn]
    key: tuple[str, ...]
    indexes: set[str | None]


def existing(connection: sa.Connection, names: Iterable[str]) -> list[str]:
    """Those of the tables or views that exist. Raises `Problem` if one is not a projector's.

    The database may be shared, and a rebuild would empty a table that only happens to have the same name.
    """
    names = list(names)
    comments = _read(sa.inspect(connection).get_multi_table_comment, names)
    found = [name for name in names if name in comments]
    for name in found:
        if not (comments[name]["text"] or "").startswith(_MARK):
            raise Problem(
                f"the database already has a table or view called {name}; choose another name, "
                f"or hand it over to the projector by giving it the comment '{_MARK}'"
            )
    return found


def reflect(connection: sa.Connection, tables: Sequence[Table]) -> dict[str, Stored]:
    """The `existing` tables by name, in a few queries however many they are."""
    inspector, names = sa.inspect(connection), existing(connection, (table.name for table in tables))
    columns = _read(inspector.get_multi_columns, names)
    keys = _read(inspector.get_multi_pk_constraint, names)
    indexes = _read(inspector.get_multi_indexes, names)
    return {
        name: Stored(
            {column["name"]: column for column in columns[name]},
            tuple(keys[name]["constrained_columns"]),
            {index["name"] for index in indexes[name]},
        )
        for name in names
    }


def _read(get_multi: Callable[..., Mapping[Any, T]], names: list[str]) -> dict[str, T]:
    if not names:
        return {}  # SQLAlchemy would take no names to mean all.
    found = get_multi(filter_names=names, kind=ObjectKind.ANY, scope=ObjectScope.ANY)
    return {name: value for (_, name), value in found.items()}


def create_missing(connection: sa.Connection, tables: Sequence[Table], queries: Mapping[str, str]) -> list[sa.Index]:
    """Add missing tables and columns, and replace views. Nothing is ever dropped or narrowed.

    Returns the indexes that existing tables still lack.
    """
    stored, stored_views = reflect(connection, tables), existing(connection, queries)
    for table in tables:
        for _, apply in steps(connection, table, stored.get(table.name)):
            apply()
    for name, query in queries.items():
        if name in stored_views:
            views.replace(connection, name, query)
        else:
            views.create(connection, name, query)
            connection.exec_driver_sql(f"""COMMENT ON VIEW "{name}" IS '{_MARK}'""")
    return [index for table in tables for index in missing_indexes(table, stored.get(table.name))]


def steps(connection: sa.Connection, table: Table, stored: Stored | None) -> list[Step]:
    """What the table needs, in words and as a function. Raises `Problem` if it cannot be made to fit."""
    declared = declare(table, sa.MetaData())
    if stored:
        return list(_extensions(connection, table, declared, stored))
    return [(f"create the table {table.name}", partial(_create, connection, table, declared))]


def missing_indexes(table: Table, stored: Stored | None) -> list[sa.Index]:
    """A new table lacks none, since it is created with them."""
    return [index for index in declare(table, sa.MetaData()).indexes if stored and index.name not in stored.indexes]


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


def _create(connection: sa.Connection, table: Table, declared: sa.Table) -> None:
    for column in declared.columns:
        if not column.primary_key and (default := _default(table, column.name)) is not None:
            column.server_default = sa.DefaultClause(default)
    declared.comment = _MARK
    declared.create(connection)
    fillfactor = FILLFACTOR if len(table.key) > 1 else BUSY_FILLFACTOR
    connection.exec_driver_sql(f'ALTER TABLE "{table.name}" SET (fillfactor = {fillfactor})')


def _extensions(connection: sa.Connection, table: Table, declared: sa.Table, stored: Stored) -> Iterator[Step]:
    found = stored.columns
    advice = "give it a new table name, and if it is a projector's, raise the version to fill it"
    if stored.key != table.key:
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
    for name, reflected in found.items():
        optional = declared.columns[name].nullable if name in declared.columns else reflected["default"] is None
        if optional and not reflected["nullable"]:
            yield f"let {table.name}.{name} be NULL", partial(operations.alter_column, table.name, name, nullable=True)


def _type_name(connection: sa.Connection, kind: Any) -> str:
    return str(kind.compile(connection.dialect)).partition(" COLLATE")[0]


def _default(table: Table, name: str) -> str | None:
    """What a column holds in the rows of a release that does not know it, whether an earlier or a later one."""
    value = getattr(table.row(*table.key), name)
    if value is None or isinstance(value, str):
        return value
    return arrays.array(value) if isinstance(value, list) else msgspec.json.encode(value).decode().strip('"')
