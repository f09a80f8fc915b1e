"""Watermarks, by which a lane knows whether it may fold an event onto a key's stored rows.

No applied event of a key sorts after its watermark. A key without a watermark is refolded, so removing one is always
safe. A projector that needs no time order uses watermarks only while a rebuild is owed: a new version or calendar
removes them all, so that no event is folded onto rows that the old code made.
"""

from collections.abc import Collection, Mapping, Sequence

from models.projection.driver import Decoded, time_order
from models.projection.projector import Projector
from tasks.db import arrays
from tasks.db.database import Statements, Transaction

UNORDERED = "~"  # The watermark under a projector that needs no time order. It sorts after every event.

_MARKS = """
    SELECT ordering_key, latest FROM projection_engine.time_marks
    WHERE projector = %s AND ordering_key = ANY(%s::text[])
"""
_RECORD = """
    INSERT INTO projection_engine.time_marks SELECT %s, * FROM unnest(%s::text[], %s::text[])
    ON CONFLICT (projector, ordering_key) DO UPDATE SET latest = excluded.latest
"""
_FORGET = "DELETE FROM projection_engine.time_marks WHERE projector = %s AND ordering_key = ANY(%s::text[])"


def late_keys(tx: Transaction, projector: Projector, decoded: Sequence[Decoded]) -> dict[str, str]:
    """The keys whose events cannot be folded onto their stored rows, each with its watermark or UNORDERED."""
    keys = {entry.ordering_key for entry, _ in decoded}
    stored = dict(tx.rows(_MARKS, [projector.name, arrays.array(keys)]))
    marks = stored.copy()
    for entry, event in decoded if projector.time_order else ():
        if (mark := marks.pop(entry.ordering_key, None)) is not None and (order := time_order(event)) > mark:
            marks[entry.ordering_key] = order
    return {key: stored.get(key, UNORDERED) for key in keys - marks.keys()}


def record(tx: Transaction, projector: Projector, marks: Mapping[str, str]) -> None:
    if marks:
        tx.run(_RECORD, [projector.name, arrays.array(marks), arrays.array(marks.values())])


def forget(tx: Transaction, projector: Projector, keys: Collection[str]) -> None:
    if projector.time_order:
        tx.run(_FORGET, [projector.name, arrays.array(keys)])


def forget_all(tx: Statements, projector: Projector) -> None:
    tx.run("DELETE FROM projection_engine.time_marks WHERE projector = %s", [projector.name])
