"""Queueing projectors' changed rows and the journal's events, in the transaction that holds their lane."""

from collections.abc import Collection, Sequence

import msgspec

from models.exports_built_in import EVENTS
from models.folding import Change, Entry
from models.keys import PREFIXES
from tasks import arrays
from tasks.database import Transaction

ANALYTICS = "analytics"

_USER = PREFIXES["user_id"]
EVENT_USER = f"CASE WHEN starts_with(ordering_key, '{_USER}') THEN substr(ordering_key, {len(_USER) + 1}) END"
# An event gets no payload: it never changes, so the flush reads it from the journal, which halves the cost here.
_QUEUE_EVENTS = f"""
    INSERT INTO projection_engine.bq_sync_queue (table_name, record_id, operation, user_id, stamp)
    SELECT '{EVENTS.source}', event_id, 'INSERT', {EVENT_USER}, (SELECT projection_engine.bq_stamp())
    FROM projection_engine.journal WHERE position = ANY(%s::bigint[])
"""
# No row if none of the tables is exported.
_EXPORTED_AND_STAMP = """
    SELECT array_agg(name), projection_engine.bq_stamp() FROM unnest(%s::text[]) name
    WHERE name = ANY(%s::text[]) OR (SELECT enabled FROM projection_engine.bq_tables WHERE table_name = name)
    HAVING count(*) > 0
"""
_COPY = """
    COPY projection_engine.bq_sync_queue (table_name, record_id, operation, user_id, payload, stamp) FROM STDIN
"""
_ESCAPES = str.maketrans({"\\": "\\\\", "\t": "\\t", "\n": "\\n", "\r": "\\r"})
_encode = msgspec.json.Encoder().encode


def queue_events(tx: Transaction, entries: Sequence[Entry]) -> None:
    tx.run(_QUEUE_EVENTS, [arrays.array([entry.position for entry in entries])])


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
