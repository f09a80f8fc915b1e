"""Creating and replacing projectors' views. A view is never dropped, so its grants and dependent views survive.

PostgreSQL lets a view gain columns only at its end, and lose none. So a view keeps its columns in their order, and a
column that the query no longer gives, as after a rollback, is NULL.
"""

import logging
from dataclasses import dataclass

import sqlalchemy as sa
from psycopg2.errors import InvalidTableDefinition

from tasks.db.errors import Problem
from tasks.db.schema import SCHEMA
from tasks.db.schema_changes import statements_on

log = logging.getLogger(__name__)

_COLUMNS = """
    SELECT quote_ident(attname),
           'NULL::' || format_type(atttypid, atttypmod)
           || coalesce(' COLLATE ' || nullif(attcollation, 0)::regcollation, '')
    FROM pg_attribute WHERE attrelid = %s::regclass AND attnum > 0 ORDER BY attnum
"""
_RESHAPE = "a column can be neither renamed nor given another type, so add a new one, or drop the view first"


@dataclass(frozen=True)
class _Definition:
    query: str  # As PostgreSQL prints it, with one column to a line.
    columns: dict[str, str]  # Each quoted name, and a NULL of its type.

    def is_null(self, column: str) -> bool:
        lines = (line.removeprefix(" SELECT").strip(" (,") for line in self.query.splitlines())
        return any(line.startswith("NULL::") and line.endswith(f" AS {column}") for line in lines)


def create(connection: sa.Connection, name: str, query: str) -> None:
    _define(connection, name, f'CREATE OR REPLACE VIEW "{name}" AS {query}')


def replace(connection: sa.Connection, name: str, query: str) -> None:
    """Replace the view only if it differs from the query, since replacing it waits for all its readers."""
    stored, wanted = _definition(connection, f'"{name}"'), _tried(connection, name, query)
    missing = [column for column in stored.columns if column not in wanted.columns]
    if list(wanted.columns)[: len(stored.columns)] != list(stored.columns):
        lost = [column for column in missing if not stored.is_null(column)]
        if lost and wanted.columns.keys() - stored.columns.keys():
            raise Problem(
                f"the view {name} cannot be created: it would lose {', '.join(lost)} and gain others; {_RESHAPE}"
            )
        query = _fitted(wanted, stored)
        wanted = _tried(connection, name, query)
    if wanted.query != stored.query:
        create(connection, name, query)
        if missing:
            log.warning("the query of the view %s does not give %s, which will be NULL", name, ", ".join(missing))


def has_columns_of(connection: sa.Connection, name: str, query: str) -> bool:
    """Whether the view exists with exactly the query's columns. False if the query cannot run before migrating."""
    try:
        wanted = _tried(connection, name, query).columns
    except Problem:
        return False
    exists = statements_on(connection).value("SELECT to_regclass(quote_ident(%s))", [name])
    return bool(exists) and list(_definition(connection, f'"{name}"').columns.items()) == list(wanted.items())


def _fitted(wanted: _Definition, stored: _Definition) -> str:
    columns = (
        column if column in wanted.columns else f"{null} AS {column}"
        for column, null in (stored.columns | wanted.columns).items()
    )
    return f"SELECT {', '.join(columns)} FROM ({wanted.query.removesuffix(';')}) declared"


def _tried(connection: sa.Connection, name: str, query: str) -> _Definition:
    """The definition that a view of this query would have. PostgreSQL rewrites the text, so a trial view is made."""
    with connection.begin_nested() as trial:
        _define(connection, name, f"CREATE VIEW {SCHEMA}.trial AS {query}")
        definition = _definition(connection, f"{SCHEMA}.trial")
        trial.rollback()
    return definition


def _definition(connection: sa.Connection, view: str) -> _Definition:
    query = connection.exec_driver_sql(f"SELECT pg_get_viewdef('{view}')").scalar_one()
    return _Definition(query, dict(statements_on(connection).rows(_COLUMNS, [view])))


def _define(connection: sa.Connection, name: str, statement: str) -> None:
    try:
        connection.exec_driver_sql(statement.replace("%", "%%"))
    except sa.exc.ProgrammingError as error:
        advice = _RESHAPE if isinstance(error.orig, InvalidTableDefinition) else "correct its query"
        raise Problem(f"the view {name} cannot be created: {str(error.orig).splitlines()[0]}; {advice}") from None


def seems_unchanged(connection: sa.Connection, name: str, query: str) -> bool:
    """Whether the view has the same columns and plan as the query. Unlike `replace`, this writes nothing."""

    def described(sql: str) -> tuple[list[str], list[str]]:
        columns = list(connection.exec_driver_sql(f"SELECT * FROM ({sql}) it LIMIT 0").keys())
        plan = connection.exec_driver_sql(f"EXPLAIN (VERBOSE, COSTS off) SELECT * FROM ({sql}) it").scalars()
        return columns, [line for line in plan if not line.startswith("Query Identifier")]

    try:
        with connection.begin_nested():
            return described(_definition(connection, f'"{name}"').query.rstrip(";").replace("%", "%%")) == described(
                query.strip().rstrip(";").replace("%", "%%")
            )
    except sa.exc.ProgrammingError:  # It needs a table or column that the migration has yet to add.
        return False
