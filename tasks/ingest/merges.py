"""Merges and their voids at the append: updating the aliases, and moving events to the keys that now own them.

A moved event's text still names the user that it was sent for. Each key that gains or loses events gets a marked entry,
at which every projector refolds it: the merge itself, or an entry of the type `projections.Moved`.

Moving a long history would hold the append lock for too long. So the append is rolled back and begun again: it first
moves the events, and then takes the lock and checks that the same move is still called for.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import pairwise

import msgspec

from models.events import notices
from models.events.corrections import MOVED, Merged, Voided
from models.events.documents import encoded
from models.events.envelope import Event
from models.events.keys import user_key
from models.events.merges import Merge, People
from models.events.message import Message
from models.events.parsed import Parsed
from tasks.db.database import Transaction
from tasks.db.errors import TooSlow
from tasks.ingest import erased_users
from tasks.journal import aliases, browsing, corrections, entries, lookup, merges, moves, originals, tombstones
from tasks.journal.append_lock import Head
from tasks.journal.merges import Plan
from tasks.projection import discards
from tasks.runtime.extension import extensions_of
from tasks.runtime.service import Service
from tasks.runtime.wakeups import MAINTAIN

MOST_UNDER_THE_LOCK = 5000  # The most events that are moved while the append lock is held.


class LongMove(TooSlow):
    """The append must begin again, with this plan's events moved first."""

    def __init__(self, plan: Plan | None) -> None:
        super().__init__("a merge must move a long history, and other merges of the same users kept changing the move")
        self.plan = plan


def rekey(tx: Transaction, events: Sequence[Parsed]) -> None:
    """Give each event the ordering key that its user has been merged into."""
    known = aliases.of_keys(tx, {parsed.named_key for parsed in events})
    for parsed in events:
        if not isinstance(parsed.event, Merged):
            named = parsed.named_key
            parsed.ordering_key = known.resolved(named)
            parsed.merged_key = None if named == parsed.ordering_key else named


def hide_the_erased(service: Service, tx: Transaction, events: Sequence[Parsed]) -> None:
    """Remove an erased user's id from any merge into that user. The merge itself is kept."""
    if found := [(one, one.event) for one in events if isinstance(one.event, Merged)]:
        known = tombstones.readmissions(tx, {user_key(merge.into_user_id) for _, merge in found})
        inactive = tombstones.inactive(tx, known)
        for parsed, merge in found:
            times = erased_users.times_of(service.registry.parser, parsed)
            if erased_users.is_barred(known, user_key(merge.into_user_id), times):
                data = merges.into_the_erased(merge, inactive)
                parsed.message = msgspec.structs.replace(parsed.message, data=data, attributes=None)
                parsed.text, parsed.rewritten = data.decode(), False
                parsed.event = service.registry.parser.codec.decode(parsed.event_type, parsed.text)


def segments(service: Service, tx: Transaction, new: list[Parsed]) -> list[list[Parsed]]:
    """Split the events before each merge if an inline projector would notice that `carry_out` puts merges first."""
    own = [one for one in new if type(one.event) is Merged or (type(one.event) is Voided and one.device_mark is None)]
    ids = {one.identity for one in own if type(one.event) is Merged}
    ids |= merges.ids_under(tx, {one.named_key for one in own if type(one.event) is Voided})
    for parsed in own:
        parsed.of_a_merge = (parsed.named_key, parsed.target_id or parsed.event.event_id) in ids
    if not (ids and any(one.inline and one.owns(user_key("")) for one in service.registry.projectors.values())):
        return [new]
    starts = [at for at in range(1, len(new)) if new[at].of_a_merge and not new[at - 1].of_a_merge]
    return [new[start:end] for start, end in pairwise([0, *starts, len(new)])]


@dataclass
class Merging:
    """The merges of one append's transaction."""

    service: Service
    suspects: Collection[str] = ()  # Keys whose aliases or events may be wrong, and are to be put right.
    ahead: Plan | None = None  # A plan whose events are moved before the append lock is taken.
    _seen: int = 0  # The journal's head when that move began.
    _changed: set[str] = field(default_factory=set)  # The keys that have gained or lost events.

    def before_the_lock(self, tx: Transaction) -> None:
        if self.ahead:
            self._seen = entries.head(tx)
            self._move(tx, self._move_of(self.ahead), 0)

    def before_the_commit(self) -> None:
        if self.ahead:  # Meanwhile another append stored the merge, or its user was erased.
            raise LongMove(None)

    def carry_out(self, tx: Transaction, locked: Head, new: list[Parsed], now: datetime) -> list[Parsed]:
        """Apply the merges, and return the entries to insert: merges, then `Moved` entries, then the other events."""
        if not (own := [one for one in new if one.of_a_merge]) and not self.suspects:
            return new
        plan = merges.plan(tx, self.service.registry.parser, self.suspects, own, self.ahead)
        self._apply(tx, locked, plan)
        rekey(tx, new)
        # Erase a user who merges into an erased one, as if the merge had come first. The workers finish the erasure.
        if tombstones.add(tx, locked, plan.people.to_erase):
            self.service.wake_after(tx, MAINTAIN)
        first = [one for one in own if isinstance(one.event, Merged)]
        _notice_those_without_effect(first, plan.people)
        keys = self._changed - {one.ordering_key for one in first}
        keys |= {one.ordering_key for one in own if isinstance(one.event, Voided)}
        cause, self._changed = min(reversed(own), key=lambda one: bool(one.history), default=None), set()
        first += [moved(key, at, cause, now) for at, key in enumerate(sorted(keys), locked.position + len(first) + 1)]
        return first + [one for one in new if not isinstance(one.event, Merged)]

    def _move_of(self, plan: Plan) -> moves.Move:
        return moves.Move(self.service.registry.parser, plan, suspect=bool(self.suspects))

    def _apply(self, tx: Transaction, locked: Head, plan: Plan) -> None:
        move, changed = self._move_of(plan), plan.changed
        if (self.ahead != plan) if self.ahead else move.is_longer_than(tx, MOST_UNDER_THE_LOCK):
            raise LongMove(plan)
        self._move(tx, move, self._seen)
        self._changed |= {*changed.values(), *(plan.before[key] for key in changed)}
        if self.ahead:
            _link_recent(tx, self._changed, self._seen, locked.position)
        self.ahead, self._seen = None, 0
        if self._changed:
            locked.has_aliases = True
            aliases.store(tx, changed, locked.position)
            originals.count_rewrite(tx)
            discards.follow_events(tx, move.keys)

    def _move(self, tx: Transaction, move: moves.Move, seen: int) -> None:
        for moved in move.run(tx, seen):
            self._changed.update(key for _, *keys in moved.values() for key in keys)
            before = {position: (event_id, old) for position, (event_id, old, _) in moved.items()}
            for extension in extensions_of(self.service):
                extension.on_rewrite(self.service, tx, before)


def _notice_those_without_effect(new: list[Parsed], people: People) -> None:
    """Add a notice to each new merge that has no effect, or that takes the effect from a stored merge."""
    arrived = [(one, Merge.of(one.event)) for one in new if isinstance(one.event, Merged)]
    idle = set(people.standing) - set(people.in_effect.values())
    stored = idle - {merge for _, merge in arrived}
    latest = {key: one for one in sorted(stored) for key in (one.old, one.into)}
    for parsed, merge in arrived:
        if merge in idle:
            parsed.notices += (people.why_no_effect(merge),)
        elif people.in_effect.get(merge.old) == merge and latest.get(merge.old, merge) > merge:
            parsed.notices += (notices.MERGE_OVERTAKES,)


def _link_recent(tx: Transaction, keys: Collection[str], after: int, through: int) -> None:
    """Link the corrections that were appended during the move again, since they were linked under the old keys."""
    positions = browsing.positions_of(tx, list(keys), after, through)
    pairs = {(one.ordering_key, one.event_id) for one in lookup.identities(tx, positions)}
    corrections.link(tx, pairs := pairs | corrections.named_by(tx, positions))
    moves.mark(tx, pairs)


def moved(key: str, position: int, cause: Parsed | None, now: datetime) -> Parsed:
    """A `Moved` entry for the key. Without a `cause` it belongs to a repair, and sends no messages."""
    prefix, occurred_at = (MOVED, cause.event.occurred_at) if cause else (merges.REPAIR, now)
    event = Event(event_id=f"{prefix}:{position}", occurred_at=occurred_at)
    data = encoded({"event_type": MOVED, "event_id": event.event_id, "occurred_at": event.occurred_at})
    message = msgspec.structs.replace(cause.message, data=data, attributes=None) if cause else Message(data)
    return Parsed(message, data.decode(), MOVED, key, event, history=cause.history if cause else True)
