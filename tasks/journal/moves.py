"""Moving stored events to the users that they belong to, after a merge or its void."""

from collections.abc import Collection, Iterator, Mapping

from models.events.keys import slot_of
from models.events.parsing import Parser
from tasks.db import arrays
from tasks.db.database import Statements, Transaction
from tasks.journal import browsing, corrections, lookup, packing
from tasks.journal.merges import OF_A_MERGE, Plan

Moved = dict[int, tuple[str, str, str]]  # By position: the event's id, its old key and its new one.

_AT_ONCE = 10_000
_EVENT_BYTES = 4096  # A larger event counts as several.

_SIZE = f"""
    SELECT coalesce(sum(events), 0) FROM (
        SELECT events FROM unnest(%s::text[]) key, LATERAL (
            SELECT 1 + octet_length(data) / {_EVENT_BYTES} FROM projection_engine.journal WHERE ordering_key = key
            UNION ALL SELECT cardinality(offsets) FROM projection_engine.segments WHERE ordering_key = key
        ) own (events) LIMIT %s
    ) counted
"""
_MOVABLE = f"""
    SELECT position, key FROM unnest(%s::text[], %s::bigint[]) wanted (key, after), LATERAL (
        SELECT position FROM projection_engine.journal
        WHERE ordering_key = key AND position + 0 > after AND NOT {OF_A_MERGE} OFFSET 0
    ) own ORDER BY position
"""
_MOVE = """
    UPDATE projection_engine.journal SET ordering_key = new, slot = moves.slot
    FROM unnest(%s::bigint[], %s::text[], %s::text[], %s::int[]) moves (at, old, new, slot)
    WHERE position = at AND ordering_key || '' = old RETURNING position, event_id, old, new
"""
# Without the mark, a lane that is behind would fold these events uncorrected, and show wrong rows until the merge.
_MARK = f"""
    UPDATE projection_engine.journal SET refolds = true WHERE refolds IS NULL AND position = ANY(ARRAY(
        SELECT unnest(alike) FROM unnest(%s::text[], %s::text[]) wanted (key, id),
            LATERAL (SELECT array_agg(position) FROM projection_engine.journal WHERE {lookup.UNDER_KEY}) own (alike)
        WHERE cardinality(alike) > 1
           OR EXISTS (SELECT FROM projection_engine.corrections WHERE ordering_key = key AND target_id = id OFFSET 0)
    ))
"""


class Move:
    """The move of the events whose owner a plan changes. With `suspect`, it also moves events under a wrong key."""

    def __init__(self, parser: Parser, plan: Plan, *, suspect: bool = False) -> None:
        self._parser, self._owners = parser, plan.after
        self.keys = set(plan.before) if suspect else {plan.before[key] for key in plan.changed}
        # Only a key whose events go to different owners needs its events read. Other keys' events all move together.
        splitting = {owner for key, owner in plan.before.items() if plan.after[key] != plan.after[owner]}
        self._splitting = self.keys if suspect else splitting

    def is_longer_than(self, tx: Statements, events: int) -> bool:
        return bool(self.keys and tx.value(_SIZE, [arrays.array(self.keys), events + 1]) > events)

    def run(self, tx: Transaction, seen: int = 0) -> Iterator[Moved]:
        """Move the events, and yield each batch once it has moved.

        `seen` is the position up to which this transaction has already sorted the events.
        """
        spans = {key: seen if key in self._splitting else 0 for key in self.keys}
        recent = tx.rows(_MOVABLE, [arrays.array(spans), arrays.array(spans.values())]) if spans else []
        for some in arrays.chunks(recent, _AT_ONCE):
            if moves := self._of_recent(tx, dict(some)):
                yield _relinked(tx, {row[0]: row[1:] for row in tx.rows(_MOVE, arrays.columns(moves))})
        for moved in packing.rekey(tx, spans, self._owner):  # Last, to catch events archived meanwhile.
            yield _relinked(tx, moved)

    def _of_recent(self, tx: Statements, keys: Mapping[int, str]) -> list[tuple[int, str, str, int]]:
        owners = {position: self._owners[key] for position, key in keys.items() if key not in self._splitting}
        for one in browsing.at(tx, keys.keys() - owners.keys()):
            owners[one.position] = self._owner(keys[one.position], one.event_type, one.text)
        return [(at, keys[at], owner, slot_of(owner)) for at, owner in owners.items() if owner != keys[at]]

    def _owner(self, key: str, event_type: str, text: str) -> str:
        """An event's new key. An event that names none of the plan's users follows its present key."""
        named = self._parser.named_key(event_type, text) if key in self._splitting else None
        return self._owners.get(named or key, self._owners[key])


def _relinked(tx: Transaction, moved: Moved) -> Moved:
    """Link corrections again after a move, and mark the events whose meaning the move has changed.

    Returns `moved`, plus the events whose correction has moved away, since those now count differently.
    """
    left = lookup.identities(tx, set(corrections.targets_of(tx, moved)) - moved.keys())
    unmoved = {one.position: (one.event_id, one.ordering_key, one.ordering_key) for one in left}
    named = corrections.rekey(tx, {position: new for position, (_, _, new) in moved.items()})
    arrived = {(new, event_id) for event_id, _, new in moved.values()} | named
    corrections.link(tx, arrived | {(old, event_id) for event_id, old, _ in moved.values()})
    mark(tx, arrived)
    return moved | unmoved


def mark(tx: Transaction, pairs: Collection[tuple[str, str]]) -> None:
    """Mark the events with these pairs of key and id that are corrected, or that share their id with another event."""
    if pairs:
        tx.run(_MARK, arrays.columns(pairs))
