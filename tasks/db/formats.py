"""Stored formats, and the fence by which PostgreSQL refuses the writes of a process that would misread the data.

Every transaction of the service declares `FORMAT`. A trigger on each table compares that with the recorded formats,
and so does the view `alembic_version`, which a process reads when it starts and before it migrates.
Sessions with another application name, such as an operator's or an app's, are not checked.

Raising the format needs no lock. A process can misread new data only after its commit, and the trigger of any write
that follows sees the record, which was committed with the data.
"""

from collections.abc import Iterable

from tasks.db import arrays
from tasks.db.database import FORMAT, Statements, Transaction
from tasks.db.schema import SCHEMA

_REQUIRE = """
    INSERT INTO projection_engine.formats (format, cause) SELECT %(format)s, %(cause)s
    WHERE NOT EXISTS (SELECT FROM projection_engine.formats WHERE format >= %(format)s)
"""
# The engine's tables, and the named ones.
_UNFENCED = f"""
    SELECT oid::regclass::text, oid IN (
        SELECT relation FROM pg_locks WHERE pid = pg_backend_pid() AND mode = 'AccessExclusiveLock'
    )
    FROM pg_class WHERE relkind IN ('r', 'p') AND (relnamespace = '{SCHEMA}'::regnamespace OR oid IN (
        SELECT to_regclass(quote_ident(name)) FROM unnest(%s::text[]) name
    )) AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = pg_class.oid AND tgname = 'fence' AND tgenabled <> 'D')
    ORDER BY 1
"""
_FENCE = """
    CREATE OR REPLACE TRIGGER fence BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON {}
    FOR EACH STATEMENT EXECUTE FUNCTION projection_engine.fence()
"""


def require(tx: Transaction, cause: str) -> None:
    """Call this in the transaction that stores what a release would misread. `cause` follows the word "because"."""
    tx.run(_REQUIRE, {"format": FORMAT, "cause": cause})


def missing_fences(tx: Statements, row_tables: Iterable[str]) -> dict[str, bool]:
    """The statement for each table that has no fence, and whether this transaction has locked that table already."""
    return {_FENCE.format(table): locked for table, locked in tx.rows(_UNFENCED, [arrays.array(row_tables)])}
