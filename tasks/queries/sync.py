"""What a client that was offline must change to hold the present rows. It is one full read of each watch."""

from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic

import msgspec

from tasks.db.errors import Problem
from tasks.queries import row_watches, sync_cursors
from tasks.queries.row_watches import Watch
from tasks.runtime.service import Service


@dataclass
class Difference:
    rows: dict[str, msgspec.Raw]
    deleted: list[str]


@dataclass
class Synced:
    cursor: str
    tables: dict[str, Difference]


def since(service: Service, watches: Sequence[Watch], given: str | None) -> Synced:
    cursor, tables, room = sync_cursors.read(given), dict[str, Difference](), row_watches.MAX_BYTES
    # A client may keep or drop the rows of a table that it no longer asks for. The cursor keeps their ids but not their
    # digests, so when the table is asked for again, all its rows are sent and the deleted rows are still named.
    for name in cursor.tables.keys() - {watch.relation.name for watch in watches}:
        cursor.tables[name] = dict.fromkeys(cursor.tables[name], sync_cursors.UNKNOWN)
    with service.database.transaction(snapshot=True, by_key=False) as tx:
        tx.limit_statements(service.timing.table_read)
        tx.deadline = monotonic() + service.timing.http_read
        rolls = row_watches.rolls_in(service, tx)
        for watch in watches:
            watch.known = cursor.tables.setdefault(watch.relation.name, {})
            watch.take(update := row_watches.whole(service, tx, watch, rolls))
            if (room := room - sum(map(len, update.rows.values()))) < 0 and tables:
                raise Problem(f"the answer would have over {row_watches.MAX_BYTES >> 20} MB; ask for fewer tables")
            tables[update.table] = Difference(update.rows, update.deleted)
    return Synced(cursor.whole(), tables)
