"""Returning the space that archived events have freed to the operating system, while appends go on.

VACUUM can only truncate the end of a table, where the newest events are. So an UPDATE that changes nothing first moves
them to the free space at the front. Bloated indexes are then rebuilt concurrently.
"""

from contextlib import closing
from time import sleep

from tasks.db.database import DECLARE_FORMAT, Database, Statements, Transaction

_TABLE = "projection_engine.journal"
_PAGES_AT_ONCE = 200
_MOST_TRIES = 50
_PAUSES = (0.1, 0.5, 2)  # Seconds. VACUUM keeps a moved event's old version while any transaction can see it.

# Left to itself, VACUUM skips the indexes if few rows are dead, and then cannot shorten the table.
_VACUUM = f"VACUUM (INDEX_CLEANUP ON) {_TABLE}"
_SIZE = f"""
    SELECT sum(pg_total_relation_size(name::regclass))::bigint
    FROM unnest(ARRAY['{_TABLE}', 'projection_engine.segments', 'projection_engine.archived_ids']) name
"""
# The table's pages, and about how many its events would fill.
_PAGES = f"""
    SELECT relpages, ceil(1.1 * reltuples * (
        SELECT coalesce(avg(pg_column_size(sample.*)), 0) + 8
        FROM (SELECT * FROM {_TABLE} ORDER BY position DESC LIMIT 1000) sample
    ) / current_setting('block_size')::int)::int FROM pg_class WHERE oid = '{_TABLE}'::regclass
"""
_MOVE = f"""
    UPDATE {_TABLE} SET slot = slot WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM {_TABLE} WHERE ctid >= %(from)s::tid AND ctid < %(to)s::tid FOR NO KEY UPDATE SKIP LOCKED
    )) RETURNING (ctid::text::point)[0]::int
"""
# REINDEX TABLE would include the TOAST table's index, and only a superuser can drop what a kill leaves in pg_toast.
_INDEXES = f"SELECT indexrelid::regclass::text FROM pg_index WHERE indrelid = '{_TABLE}'::regclass"
_VALID = f"{_INDEXES} AND indisvalid ORDER BY pg_relation_size(indexrelid)"
_LEFT_BY_A_KILL = f"{_INDEXES} AND NOT indisvalid AND indexrelid::regclass::text ~ '_cc(new|old)[0-9]*$'"
_BUILDING = (
    f"SELECT FROM pg_stat_progress_create_index WHERE relid = '{_TABLE}'::regclass AND datname = current_database()"
)
_INDEX_BYTES_PER_EVENT = (
    f"SELECT pg_indexes_size(oid) / (reltuples + 500) FROM pg_class WHERE oid = '{_TABLE}'::regclass"
)
_BLOATED_INDEX_BYTES = 400  # Several times what usual ids and keys take.


def size(tx: Statements) -> int:
    """The bytes of the journal and the archive, with their indexes."""
    return int(tx.value(_SIZE))


def compact(database: Database) -> None:
    """Shrink the table if over half of it is free. Less free space is left for new events to use."""
    with closing(database.connect()) as connection:
        connection.autocommit, session = True, Transaction(connection)
        if session.row(_BUILDING) is not None:
            return
        for index in session.values(_LEFT_BY_A_KILL):
            session.run(f"DROP INDEX CONCURRENTLY IF EXISTS {index}")
        session.run(_VACUUM)
        for pause in _PAUSES:
            pages, needed = session.row(_PAGES)
            if pages <= 2 * needed + _PAGES_AT_ONCE // 4:
                break
            _move_forward(session, pages, needed)
            sleep(pause)
            session.run(_VACUUM)
        if session.value(_INDEX_BYTES_PER_EVENT) > _BLOATED_INDEX_BYTES:
            for index in session.values(_VALID):  # Largest last, so that a run after a kill still sees the bloat.
                session.run(f"REINDEX INDEX CONCURRENTLY {index}")


def _move_forward(session: Transaction, pages: int, needed: int) -> None:
    """Move the rows beyond page `needed` to the front, starting at the table's end.

    PostgreSQL puts a row's new version on the same page while that page has room, so each update is repeated.
    """
    for end in range(pages + _PAGES_AT_ONCE, needed, -_PAGES_AT_ONCE):
        start = max(end - _PAGES_AT_ONCE, needed)
        session.run(f"BEGIN; {DECLARE_FORMAT}")
        for _ in range(_MOST_TRIES):
            landed = session.values(_MOVE, {"from": f"({start},0)", "to": f"({end},0)"})
            if not any(start <= page < end for page in landed):
                break
        session.run("COMMIT")
