"""Queueing projectors' changed rows in the transaction that holds their lane."""

from collections.abc import Collection, Sequence

import msgspec

from models.projection.changes import Change
from tasks.db import arrays
from tasks.db.database import Transaction
from tasks.db.prepared import Frequent

# No row if none of the tables is exported.
_EXPORTED_AND_STAMP = Frequent("""
    SELECT array_agg(name), projection_engine.bq_stamp() FROM unnest(%s::text[]) name
    WHERE name = ANY(%s::text[]) OR (SELECT enabled FROM projection_engine.bq_tables WHERE table_name = name)
    HAVING count(*) > 0
""")
_COPY = """
    COPY projection_engine.bq_sync_queue (table_name, record_id, operation, user_id, payload, stamp) FROM STDIN
"""
_ESCAPES = str.maketrans({"\\": "\\\\", "\t": "\\t", "\n": "\\n", "\r": "\\r"})
_encode = msgspec.json.Encoder().encode


def queue_rows(tx: Transaction, changes: Sequence[Change], sources: Collection[str]) -> None:
    """Queue the changes to `sources`, and to every table that the database says is exported.

    Call it after writing them: the stamp must be drawn while the rows are locked.
    """
    names = {change.table.name for change in changes}
    if names and (found := tx.row(_EXPORTED_AND_STAMP, [arrays.array(names), arrays.array(sources)])):
        exported, stamp = found
        tx.copy(_COPY, b"".join(_line(change, stamp) for change in changes if change.table.name in exported))


def _line(change: Change, stamp: int) -> bytes:
    """In COPY's text format. Of the characters that it escapes, JSON holds only the backslash."""
    table, key, row = change.table, change.key, change.after
    return b"%b\t%b\t%b\t%b\t%b\t%d\n" % (
        table.name.encode(),
        _encode(key).replace(b"\\", b"\\\\"),
        b"DELETE" if row is None else b"INSERT" if change.before is None else b"UPDATE",
        key[0].translate(_ESCAPES).encode() if table.owner == "user_id" else b"\\N",
        _encode(dict(zip(table.key, key, strict=True)) if row is None else row).replace(b"\\", b"\\\\"),
        stamp,
    )
