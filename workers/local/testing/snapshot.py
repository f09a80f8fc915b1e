"""Saves the service's tables before any event, and restores them between tests. An app's tables are left alone."""

from tasks.db.catalog import MARK
from tasks.db.database import Database, Statements
from tasks.db.errors import Busy, Problem
from tasks.db.schema import SCHEMA
from tasks.inbox import stale
from workers.local.testing import clock

_TABLES = f"""
    SELECT oid::regclass::text FROM pg_class WHERE relkind = 'r' AND (
        relnamespace = '{SCHEMA}'::regnamespace OR oid = '{clock.TABLE}'::regclass
        OR starts_with(obj_description(oid, 'pg_class'), %s)
    )
"""
_SEQUENCES = f"""
    SELECT format('SELECT setval(''%I.%I'', %s, %L);', schemaname, sequencename, coalesce(last_value, start_value),
                  last_value IS NOT NULL)
    FROM pg_sequences WHERE schemaname = '{SCHEMA}' AND sequencename <> '{stale.IDS}'
"""
# Any write changes the number of rows, or the ids of the transactions that wrote them.
_FINGERPRINT = "(SELECT count(*) || ' ' || coalesce(sum(xmin::text::bigint), 0) FROM {})"


class Snapshot:
    def __init__(self, database: Database) -> None:
        self._restoring: dict[str, str] = {}
        with database.transaction(by_key=False) as tx:
            for number, table in enumerate(tx.values(_TABLES, [MARK])):
                # Unlike TRUNCATE, this does not wait for an app's open transaction, and is quick on small tables.
                self._restoring[table], copy = f"DELETE FROM {table};", f"{clock.SCHEMA}.copy_{number}"
                if tx.value(f"SELECT EXISTS (TABLE {table})"):
                    tx.run(f"CREATE TABLE {copy} AS TABLE {table}")
                    self._restoring[table] += f"INSERT INTO {table} OVERRIDING SYSTEM VALUE TABLE {copy};"
            stale.install(tx, clock.SCHEMA)
            self._sequences = "".join(tx.values(_SEQUENCES))
            self._fingerprints = self._read_fingerprints(tx)

    def restore(self, database: Database) -> None:
        try:
            self._restore(database)
        except Busy:
            raise Problem(
                "the service cannot be reset, as a transaction that an earlier test left open holds a lock on its "
                "tables; roll it back in the teardown of the fixture that has the connection"
            ) from None

    def _restore(self, database: Database) -> None:
        with database.transaction(by_key=False) as tx:
            stale.mark(tx, clock.SCHEMA)
            tx.run("SET LOCAL session_replication_role = replica")  # No trigger fires, nor any foreign key.
            changed = self._read_fingerprints(tx).items() - self._fingerprints.items()
            tx.run("".join(self._restoring[table] for table, _ in changed) + self._sequences)
            fingerprints = self._read_fingerprints(tx)
        self._fingerprints = fingerprints

    def _read_fingerprints(self, tx: Statements) -> dict[str, str]:
        found = tx.row(f"SELECT {', '.join(map(_FINGERPRINT.format, self._restoring))}")
        return dict(zip(self._restoring, found, strict=True))
