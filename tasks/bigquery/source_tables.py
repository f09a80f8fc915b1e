"""What PostgreSQL's catalog says of an export's source table."""

from dataclasses import dataclass

from models.projection.exports import Export
from tasks.db.database import Statements

_DESCRIBE = """
    SELECT oid::regclass::text,
           coalesce(array_agg(attname::text ORDER BY place) FILTER (WHERE place IS NOT NULL), '{}'),
           min(format_type(atttypid, -1)) FILTER (WHERE place IS NOT NULL),
           bool_or(attname = 'user_id'), bool_or(attname = 'synced_to_bq')
    FROM pg_class JOIN pg_attribute ON attrelid = oid LEFT JOIN pg_index ON indrelid = oid AND indisprimary,
         array_position(indkey::int2[], attnum) place
    WHERE oid = to_regclass(%s) GROUP BY oid
"""
_OPEN_TRANSACTIONS = """
    SELECT virtualtransaction, pid FROM pg_locks LEFT JOIN pg_stat_activity USING (pid)
    WHERE pid IS DISTINCT FROM pg_backend_pid() AND (
        relation = %s::regclass AND mode = 'RowExclusiveLock'
            AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
        OR %s AND datname = current_database() AND backend_xmin IS NOT NULL AND usename IS NOT NULL
    )
"""


@dataclass(frozen=True)
class Source:
    relation: str  # Quoted, where it needs to be.
    key: list[str]
    key_type: str | None
    has_user: bool
    has_flag: bool

    @property
    def key_columns(self) -> list[str]:
        return ['source."{}"'.format(name.replace('"', '""').replace("%", "%%")) for name in self.key]


def describe(tx: Statements, export: Export) -> Source | None:
    """None if there is no such table."""
    found = tx.row(_DESCRIBE, [export.source])
    return Source(*found) if found else None


def open_transactions(tx: Statements, source: Source, *, readers: bool = False) -> dict[str, int | None]:
    """The pid of each open transaction that has written the table. `readers` adds all that hold a snapshot."""
    return dict(tx.rows(_OPEN_TRANSACTIONS, [source.relation, readers]))
