"""Marking the new events at which a lane must refold their key, instead of folding them onto its rows."""

from collections import Counter
from collections.abc import Mapping, Sequence

from models.events.corrections import AMENDED, MERGED, MOVED, VOIDED
from models.events.notices import SHARED_ID
from models.events.parsed import DISCARDED_BY, Parsed
from models.projection.row import NAME
from tasks.db.database import Transaction
from tasks.journal import corrections, lookup
from tasks.journal.append_lock import Head
from tasks.projection import discards

_MARKED_TYPES = frozenset({VOIDED, AMENDED, MERGED, MOVED})


def mark(tx: Transaction, locked: Head, new: Sequence[Parsed]) -> dict[int, Parsed]:
    """Mark corrections, their targets, possible duplicates and imported discards. Returns them by position."""
    named = {parsed.target_id for parsed in new if parsed.target_id}
    if locked.awaits_targets:
        named |= corrections.awaited(tx, [parsed.event.event_id for parsed in new])
    repeated = _repeated(tx, new)
    marked = {
        parsed.position: parsed
        for parsed in new
        if parsed.event_type in _MARKED_TYPES
        or (named and parsed.event.event_id in named)
        or (repeated and (parsed.ordering_key, parsed.event.event_id) in repeated)
        or (parsed.message.attributes and _discarded_by(parsed))
    }
    for parsed in marked.values():
        parsed.refolds = True
    return marked


def _repeated(tx: Transaction, new: Sequence[Parsed]) -> set[tuple[str, str]]:
    """The pairs of key and event_id that more than one event has."""
    if not (shared := {(one.ordering_key, one.event.event_id) for one in new if SHARED_ID in one.notices}):
        return shared
    counts = Counter((one.ordering_key, one.event.event_id) for one in new)
    counts.update((one.ordering_key, one.event_id) for one in lookup.identities_under(tx, shared))
    return {pair for pair in shared if counts[pair] > 1}


def record(tx: Transaction, marked: Mapping[int, Parsed]) -> None:
    """Store the marked events' corrections and discards, once the events are in the journal."""
    corrections.record(tx, marked)
    discards.add(tx, [(name, one.ordering_key, at) for at, one in marked.items() for name in _discarded_by(one)])


def _discarded_by(parsed: Parsed) -> list[str]:
    names = (parsed.message.attributes or {}).get(DISCARDED_BY) if parsed.message.imported else None
    return list(filter(NAME.fullmatch, names.split(","))) if names else []
