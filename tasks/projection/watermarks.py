"""For a projector that needs time order: noticing that an event is late.

No applied event of a key sorts after its mark. A key without a mark is refolded, so removing one is always safe.
"""

from collections.abc import Collection, Mapping, Sequence

from models.event import Event
from models.folding import Entry, time_order
from models.projector import Projector
from tasks import arrays
from tasks.database import Transaction

_MARKS = """
    SELECT ordering_key, latest FROM projection_engine.time_marks
    WHERE projector = %s AND ordering_key = ANY(%s::text[])
"""
_RECORD = """
    INSERT INTO projection_engine.time_marks SELECT %s, * FROM unnest(%s::text[], %s::text[])
    ON CONFLICT (projector, ordering_key) DO UPDATE SET latest = excluded.latest
"""
_FORGET = "DELETE FROM projection_engine.time_marks WHERE projector = %s AND ordering_key = ANY(%s::text[])"


def late_keys(tx: Transaction, projector: Projector, decoded: Sequence[tuple[Entry, Event]]) -> set[str]:
    keys = {entry.ordering_key for entry, _ in decoded}
    marks = dict(tx.rows(_MARKS, [projector.name, arrays.array(keys)]))
    for entry, event in decoded:
        if (mark := marks.pop(entry.ordering_key, None)) is not None and (order := time_order(event)) > mark:
            marks[entry.ordering_key] = order
    return keys - marks.keys()


def advance(tx: Transaction, projector: Projector, applied: Sequence[tuple[Entry, Event]]) -> None:
    record(tx, projector, {entry.ordering_key: time_order(event) for entry, event in applied})


def record(tx: Transaction, projector: Projector, marks: Mapping[str, str]) -> None:
    if marks:
        tx.run(_RECORD, [projector.name, arrays.array(marks), arrays.array(marks.values())])


def forget(tx: Transaction, projector: Projector, keys: Collection[str]) -> None:
    if projector.time_order:
        tx.run(_FORGET, [projector.name, arrays.array(keys)])
