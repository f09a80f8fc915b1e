"""Row classes as SQL tables, and creating those of projectors that live outside the package."""

from collections.abc import Sequence
from typing import Any
from zlib import crc32

import msgspec
import sqlalchemy as sa
from alembic.migration import MigrationContext
from alembic.operations import Operations
from psycopg2.errors import InvalidTableDefinition
from sqlalchemy.dialects.postgresql import ARRAY, DOUBLE_PRECISION, JSONB

from models.projector import Projector
from models.row import Table
from tasks import arrays
from tasks.errors import Problem
from tasks.schema import ID, TIME

FILLFACTOR = 70  # Room in each page, so that an update usually stays there.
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
    indexed = {name for names in (table.key, *table.row.indexes, *table.row.unique) for name in names}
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
        for unique, group in ((False, table.row.indexes), (True, table.row.unique))
        for names in group
    ]
    return sa.Table(table.name, metadata, *columns, *indexes)


def _index_name(table: Table, names: tuple[str, ...], unique: bool) -> str:
    name = "_".join((table.name, *names, "key" if unique else "idx"))
    return name if len(name) <= 63 else f"{name[:54]}_{crc32(name.encode()):08x}"


def create_missing(connection: sa.Connection, projectors: Sequence[Projector]) -> None:
    """Add missing tables, columns and indexes, and replace views. Nothing is ever dropped or narrowed."""
    for projector in projectors:
        for table in projector.tables:
            declared = declare(table, sa.MetaData())
            if _exists_as_ours(connection, table.name):
                _extend(connection, table, declared)
            else:
                _create(connection, table, declared)
    for projector in projectors:
        for name, query in projector.views.items():
            _replace_view(connection, name, query)


def _exists_as_ours(connection: sa.Connection, name: str) -> bool:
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
    connection.exec_driver_sql(f'ALTER TABLE "{table.name}" SET (fillfactor = {FILLFACTOR})')


def _replace_view(connection: sa.Connection, name: str, query: str) -> None:
    existed = _exists_as_ours(connection, name)
    try:
        connection.exec_driver_sql(f'CREATE OR REPLACE VIEW "{name}" AS {query}'.replace("%", "%%"))
    except sa.exc.ProgrammingError as error:
        reshaped = isinstance(error.orig, InvalidTableDefinition)
        advice = "add new columns at its end, or drop the view first" if reshaped else "correct its query"
        raise Problem(f"the view {name} cannot be created: {str(error.orig).splitlines()[0]}; {advice}") from None
    if not existed:
        connection.exec_driver_sql(f"""COMMENT ON VIEW "{name}" IS '{_MARK}'""")


def _extend(connection: sa.Connection, table: Table, declared: sa.Table) -> None:
    inspector = sa.inspect(connection)
    found = {column["name"]: column for column in inspector.get_columns(table.name)}
    advice = "give the row class a new table name, and raise the projector's version to fill it"
    if tuple(inspector.get_pk_constraint(table.name)["constrained_columns"]) != table.key:
        raise Problem(f"the table {table.name} has another key than {table.row.__name__}; {advice}")
    operations = Operations(MigrationContext.configure(connection))
    for column in declared.columns:
        if column.name not in found:
            default = _default(table, column.name)
            operations.add_column(
                table.name, sa.Column(column.name, column.type, nullable=column.nullable, server_default=default)
            )
        elif _type_name(connection, found[column.name]["type"]) != _type_name(connection, column.type):
            raise Problem(f"{table.name}.{column.name} has another type than in {table.row.__name__}; {advice}")
        elif column.nullable and not found[column.name]["nullable"]:
            operations.alter_column(table.name, column.name, nullable=True)
    for name in found.keys() - declared.columns.keys():
        if not found[name]["nullable"] and found[name]["default"] is None:
            operations.alter_column(table.name, name, nullable=True)
    for index in declared.indexes:
        index.create(connection, checkfirst=True)


def _type_name(connection: sa.Connection, kind: Any) -> str:
    return str(kind.compile(connection.dialect)).partition(" COLLATE")[0]


def _default(table: Table, name: str) -> str | None:
    """What a column holds in the rows of a release that does not know it, whether an earlier or a later one."""
    value = getattr(table.row(*table.key), name)
    if value is None or isinstance(value, str):
        return value
    return arrays.array(value) if isinstance(value, list) else msgspec.json.encode(value).decode().strip('"')
