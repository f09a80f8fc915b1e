"""Triggers on a table, by which rollups and reactions follow its rows.

They are in the database so that every writer obeys them, also a process that was deployed before they were declared.
"""

from collections.abc import Callable, Iterator
from functools import partial

import sqlalchemy as sa

from models.projection.row import Table
from tasks.db.database import Statements
from tasks.db.prepared import Frequent
from tasks.db.schema import SCHEMA

Step = tuple[str, Callable[[], object]]  # A change to the schema, in words and as a function.
# Given the relations that hold the rows before and after a statement, where there are any, it gives PL/pgSQL.
Action = Callable[[str | None, str | None], str]

_EVENTS = {
    "INSERT": ("AFTER", "REFERENCING NEW TABLE AS new_rows"),
    "UPDATE": ("AFTER", "REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows"),
    "DELETE": ("AFTER", "REFERENCING OLD TABLE AS old_rows"),
    "TRUNCATE": ("BEFORE", ""),
}
_PREAMBLE = "#variable_conflict use_column"
# A function's comment is its seal: its oid, and the schema and row version of each of its triggers. Switching a trigger
# off and on again changes that version. A restore changes the oid too, and leaves no seal until the next migration.
_FUNCTIONS = f"""
    SELECT pg_proc.oid, proname, prosrc, obj_description(pg_proc.oid, 'pg_proc') AS seal, array_agg(tgrelid) AS tables,
           pg_proc.oid || ' ' || string_agg(
               (SELECT relnamespace::regnamespace FROM pg_class WHERE oid = tgrelid) || ' ' || pg_trigger.xmin,
               ' ' ORDER BY tgname
           ) AS present
    FROM pg_proc JOIN pg_trigger ON tgfoid = pg_proc.oid
    WHERE pronamespace = to_regnamespace('{SCHEMA}') AND {{}} GROUP BY 1, 2, 3
"""
_SEALED = "coalesce(starts_with(seal, functions.oid || ' '), false)"
_STORED = f"""
    SELECT prosrc, source IS NULL OR source::oid <> ANY(tables), {_SEALED} AND seal <> present
    FROM ({_FUNCTIONS.format("proname = %(name)s")}) functions, to_regclass(quote_ident(%(table)s)) source
"""
_UNSEALED = f"""
    SELECT proname, present FROM ({_FUNCTIONS.format(f"starts_with(prosrc, '{_PREAMBLE}')")}) functions
    WHERE NOT {_SEALED} AND (SELECT pg_has_role(proowner, 'USAGE') FROM pg_proc WHERE oid = functions.oid)
"""
_FIRES = Frequent(f"""
    SELECT count(*) = {len(_EVENTS)} FROM pg_trigger
    WHERE tgrelid = to_regclass(quote_ident(%s)) AND tgenabled IN ('O', 'A') AND tgqual IS NULL
      AND tgfoid = (SELECT oid FROM pg_proc WHERE oid = to_regproc('{SCHEMA}.' || quote_ident(%s)) AND prosrc = %s)
""")
_DEFINE = """
    CREATE OR REPLACE FUNCTION {function}() RETURNS trigger LANGUAGE plpgsql
    SET search_path FROM CURRENT SET timezone = 'UTC' SET intervalstyle = postgres SET extra_float_digits = 1
    AS %s
"""


class Trigger:
    """`needs` is an SQL condition. Where it fails, as after its target was dropped, the trigger does nothing."""

    def __init__(self, name: str, table: str, action: Action, needs: str = "true") -> None:
        self.name, self.table, self.action = name, table, action
        sides = {
            "INSERT": (None, "new_rows"),
            "UPDATE": ("old_rows", "new_rows"),
            "DELETE": ("old_rows", None),
            "TRUNCATE": (f'"{table}"', None),
        }
        cases = "".join(f"WHEN '{event}' THEN {action(*own)}\n" for event, own in sides.items())
        chosen = f"IF {needs} THEN CASE TG_OP\n{cases}END CASE; END IF;"
        self.body = f"{_PREAMBLE}\nBEGIN {chosen} RETURN NULL; END"

    def fault(self, tx: Statements) -> str | None:
        """Why it may not have followed every write as this process declares it. The words follow "the trigger"."""
        body, elsewhere, was_changed = self._stored(tx)
        if body not in (None, self.body):
            return "differs from what this code declares"
        if elsewhere or not self.fires(tx):
            return "is missing or disabled"
        return "was disabled or changed after the last migration" if was_changed else None

    def fires(self, tx: Statements) -> bool:
        """Whether it follows writes now, whatever it may have missed before."""
        return bool(tx.value(_FIRES, [self.table, self.name, self.body]))

    def _stored(self, tx: Statements) -> tuple[str | None, bool, bool]:
        return tx.row(_STORED, {"table": self.table, "name": self.name}) or (None, False, False)

    def steps(self, connection: sa.Connection, tx: Statements, words: str) -> Iterator[Step]:
        if self.fault(tx):
            yield words, partial(self._install, connection, tx)

    def _install(self, connection: sa.Connection, tx: Statements) -> None:
        """It waits for the table's writers, so each of their transactions is wholly before or wholly after it."""
        function = f'{SCHEMA}."{self.name}"'
        if self._stored(tx)[1]:  # It is on another table.
            connection.exec_driver_sql(drop(self.name))
        connection.exec_driver_sql(_DEFINE.format(function=function), (self.body,))
        connection.exec_driver_sql(f"COMMENT ON FUNCTION {function} IS NULL")
        for event, (when, relations) in _EVENTS.items():
            connection.exec_driver_sql(
                f'CREATE OR REPLACE TRIGGER "{self.name}_{event[0].lower()}" {when} {event} ON "{self.table}" '
                f"{relations} FOR EACH STATEMENT EXECUTE FUNCTION {function}()"
            )


def ordering_key(table: Table) -> str:
    """SQL for that of the row which a statement is at. It is empty for a row that has no owner."""
    return f"""'{table.prefix}' || "{table.owner}\"""" if table.is_owned else "''"


def seal(tx: Statements) -> None:
    """Note the present state of the triggers that were just installed, or that have no seal for another reason."""
    for name, state in tx.rows(_UNSEALED):
        tx.run(f'COMMENT ON FUNCTION {SCHEMA}."{name}" IS %s', [state])


def drop(name: str) -> str:
    return f'DROP FUNCTION IF EXISTS {SCHEMA}."{name}" CASCADE'
