"""The statement triggers through which rollups, derived tables and reactions follow a table's rows.

They run in the database so that they see every write, even by a process deployed before they were declared.
"""

from collections.abc import Callable, Iterator
from functools import partial

import sqlalchemy as sa

from models.projection.row import Table
from tasks.db.database import Statements
from tasks.db.prepared import Frequent
from tasks.db.schema import SCHEMA

Step = tuple[str, Callable[[], object]]  # A change to the schema: its description, and the function that makes it.
# Returns PL/pgSQL, given the names of the relations with the rows before and after a statement (or None).
Action = Callable[[str | None, str | None], str]

_EVENTS = {
    "INSERT": ("AFTER", "REFERENCING NEW TABLE AS new_rows"),
    "UPDATE": ("AFTER", "REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows"),
    "DELETE": ("AFTER", "REFERENCING OLD TABLE AS old_rows"),
    "TRUNCATE": ("BEFORE", ""),
}
_PREAMBLE = "#variable_conflict use_column"
# A trigger function's comment is its seal, which shows whether its triggers were touched since `migrate`. It holds the
# function's oid, and the schema and row version of each trigger. Disabling and enabling a trigger changes the row
# version. A restore changes the oid too, so the function counts as unsealed until the next migration.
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
    """`needs` is an SQL condition. While it is false, as when the target table is gone, the trigger does nothing."""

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
        """Why the trigger may have missed or mishandled a write, in words that follow "the trigger". None if sound."""
        body, elsewhere, was_changed = self._stored(tx)
        if body not in (None, self.body):
            return "differs from what this code declares"
        if elsewhere or not self.fires(tx):
            return "is missing or disabled"
        return "was disabled or changed after the last migration" if was_changed else None

    def fires(self, tx: Statements) -> bool:
        """Whether the trigger is active now, whatever it may have missed before."""
        return bool(tx.value(_FIRES, [self.table, self.name, self.body]))

    def _stored(self, tx: Statements) -> tuple[str | None, bool, bool]:
        return tx.row(_STORED, {"table": self.table, "name": self.name}) or (None, False, False)

    def steps(self, connection: sa.Connection, tx: Statements, words: str) -> Iterator[Step]:
        if self.fault(tx):
            yield words, partial(self._install, connection, tx)

    def _install(self, connection: sa.Connection, tx: Statements) -> None:
        """This waits for the table's writers, so each transaction has the trigger for all its writes or for none."""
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
    """SQL for the ordering key of the current row. It gives empty text for a row that has no owner."""
    return f"""'{table.prefix}' || "{table.owner}\"""" if table.is_owned else "''"


def seal(tx: Statements) -> None:
    """Seal the triggers that have no seal, such as those that were just installed."""
    for name, state in tx.rows(_UNSEALED):
        tx.run(f'COMMENT ON FUNCTION {SCHEMA}."{name}" IS %s', [state])


def drop(name: str) -> str:
    return f'DROP FUNCTION IF EXISTS {SCHEMA}."{name}" CASCADE'
