"""Triggers on a table, by which rollups and reactions follow its rows.

They are in the database so that every writer obeys them, also a process that was deployed before they were declared.
"""

from collections.abc import Callable, Iterator
from functools import partial

import sqlalchemy as sa

from tasks.db.database import Statements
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
_INSTALLED = f"""
    SELECT prosrc, count(*) FILTER (WHERE tgrelid = to_regclass(quote_ident(%s)) AND tgenabled <> 'D'), count(tgname)
    FROM pg_proc LEFT JOIN pg_trigger ON tgfoid = pg_proc.oid
    WHERE pronamespace = to_regnamespace('{SCHEMA}') AND proname = %s GROUP BY prosrc
"""
_DEFINE = """
    CREATE OR REPLACE FUNCTION {function}() RETURNS trigger LANGUAGE plpgsql
    SET search_path FROM CURRENT SET timezone = 'UTC' SET extra_float_digits = 1 AS %s
"""


class Trigger:
    """`needs` is an SQL condition. Where it fails, as after its target was dropped, the trigger does nothing."""

    def __init__(self, name: str, table: str, action: Action, needs: str = "true") -> None:
        self.name, self.table = name, table
        sides = {
            "INSERT": (None, "new_rows"),
            "UPDATE": ("old_rows", "new_rows"),
            "DELETE": ("old_rows", None),
            "TRUNCATE": (f'"{table}"', None),
        }
        cases = "".join(f"WHEN '{event}' THEN {action(*own)}\n" for event, own in sides.items())
        chosen = f"IF {needs} THEN CASE TG_OP\n{cases}END CASE; END IF;"
        self.body = f"#variable_conflict use_column\nBEGIN {chosen} RETURN NULL; END"

    def is_installed(self, tx: Statements) -> bool:
        return bool(tx.row(_INSTALLED, [self.table, self.name]) == (self.body, len(_EVENTS), len(_EVENTS)))

    def steps(self, connection: sa.Connection, tx: Statements, words: str) -> Iterator[Step]:
        if not self.is_installed(tx):
            yield words, partial(self._install, connection, tx)

    def _install(self, connection: sa.Connection, tx: Statements) -> None:
        """It waits for the table's writers, so each of their transactions is wholly before or wholly after it."""
        function = f'{SCHEMA}."{self.name}"'
        if (found := tx.row(_INSTALLED, [self.table, self.name])) and found[1] < found[2]:  # It is on another table.
            connection.exec_driver_sql(drop(self.name))
        connection.exec_driver_sql(_DEFINE.format(function=function), (self.body,))
        for event, (when, relations) in _EVENTS.items():
            connection.exec_driver_sql(
                f'CREATE OR REPLACE TRIGGER "{self.name}_{event[0].lower()}" {when} {event} ON "{self.table}" '
                f"{relations} FOR EACH STATEMENT EXECUTE FUNCTION {function}()"
            )


def drop(name: str) -> str:
    return f'DROP FUNCTION IF EXISTS {SCHEMA}."{name}" CASCADE'
