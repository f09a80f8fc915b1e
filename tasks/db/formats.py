"""Stored formats, and the fence by which PostgreSQL refuses the writes of a process that would misread the data.

The table `formats` records the lowest format that a process must understand. `migrate` does not raise it, so a rollback
of the code works until the first write that older code would misread calls `require`. A release that adds a format
raises `FORMAT` in `tasks.db.database`.

Every transaction of the service declares `FORMAT`. The fence, a trigger on each table, compares that with the record.
So does the view `alembic_version`, which a process reads when it starts and before it migrates. The refusal has
SQLSTATE 25006, which every release treats as an outage. Sessions with another application name, such as an operator's
or an app's, are not checked.

Formats 1 (release a8baeaa) and 2 (577a331) declare nothing. Format 1 is recognised by setting no `lock_timeout`, so it
passes for format 2 if its role has a default one. Format 2 records nothing either, so the fence looks for archived,
corrected or merged events itself.

Raising the format needs no lock. A process can misread new data only after that data is committed, and the trigger of
its next write then sees the record, which was committed with the data.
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
    """Raise the recorded format, in the transaction that stores data which an older release would misread.

    `cause` completes a sentence after the word "because".
    """
    tx.run(_REQUIRE, {"format": FORMAT, "cause": cause})


def missing_fences(tx: Statements, row_tables: Iterable[str]) -> dict[str, bool]:
    """Map the statement that creates each missing fence to whether this transaction has locked its table already."""
    return {_FENCE.format(table): locked for table, locked in tx.rows(_UNFENCED, [arrays.array(row_tables)])}
