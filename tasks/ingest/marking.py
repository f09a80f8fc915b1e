"""Marking the new events at which a lane must refold their key, instead of folding them onto its rows."""

from collections.abc import Mapping, Sequence

from models.events.corrections import AMENDED, MERGED, MOVED, VOIDED
from models.events.parsed import DISCARDED_BY, Parsed
from models.projection.row import NAME
from tasks.db import arrays
from tasks.db.database import Transaction
from tasks.journal import corrections
from tasks.journal.append_lock import Head

_MARKED_TYPES = frozenset({VOIDED, AMENDED, MERGED, MOVED})
_DISCARD = """
    INSERT INTO projection_engine.discards (projector, ordering_key, position)
    SELECT * FROM unnest(%s::text[], %s::text[], %s::bigint[]) ON CONFLICT DO NOTHING
"""


def mark(tx: Transaction, locked: Head, new: Sequence[Parsed]) -> dict[int, Parsed]:
    """Corrections, the events that they name, and those that an export says were discarded. By their positions."""
    named = {parsed.target_id for parsed in new if parsed.target_id}
    if locked.awaits_targets:
        named |= corrections.awaited(tx, [parsed.event.event_id for parsed in new])
    marked = {
        position: parsed
        for position, parsed in enumerate(new, locked.position + 1)
        if parsed.event_type in _MARKED_TYPES
        or (named and parsed.event.event_id in named)
        or (parsed.message.attributes and _discarded_by(parsed))
    }
    for parsed in marked.values():
        parsed.refolds = True
    return marked


def record(tx: Transaction, marked: Mapping[int, Parsed]) -> None:
    """Once they are in the journal."""
    corrections.record(tx, marked)
    if discards := [
        (name, parsed.ordering_key, position) for position, parsed in marked.items() for name in _discarded_by(parsed)
    ]:
        tx.run(_DISCARD, arrays.columns(discards))


def _discarded_by(parsed: Parsed) -> list[str]:
    names = (parsed.message.attributes or {}).get(DISCARDED_BY) if parsed.message.imported else None
    return list(filter(NAME.fullmatch, names.split(","))) if names else []
