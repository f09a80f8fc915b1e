"""One transaction of an append: under the lock, each message of a slice gets its verdict."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from math import inf
from operator import attrgetter
from time import monotonic

from models.events.keys import lane_of
from models.events.message import Receipt, Rejection
from models.events.parsed import Parsed, ParsedBatch
from tasks.db import formats
from tasks.db.database import Transaction
from tasks.ingest import duplicates, erased_users, inline, marking, merges, notices, quarantine, unapplied
from tasks.journal import append_lock, corrections, gaps, imports, survey, writing
from tasks.projection import lane_state
from tasks.projection.counters import OTHER
from tasks.runtime.service import Service
from tasks.runtime.wakeups import APPENDED, Work, project_lane

_MOVE_TRIES = 4
_WAKE_ALL_EVERY = 10_000  # Positions. A lane with no events of its own must also move its checkpoint now and then.


class Repeated(Exception):
    """These events have the id of an event that was just refused. Each must start a new slice, to be judged anew."""

    def __init__(self, events: list[Parsed]) -> None:
        self.events = events


@dataclass
class Admission:
    """One attempt to append a slice. It modifies the batch's events, even if its transaction is rolled back."""

    service: Service
    batch: ParsedBatch
    progress: inline.Progress = field(default_factory=inline.Progress)
    limit: float = inf  # After this many seconds under the lock, `commit` raises `Overrun`.
    once_locked: Callable[[Transaction], None] = lambda tx: None
    seconds: float = 0  # How long it held the lock.
    # Actions for after the commit. They call other services, so the caller runs them once all locks are released.
    actions: list[Callable[[], object]] = field(default_factory=list)

    def commit(self, suspects: Collection[str] = ()) -> Receipt:
        service, merging = self.service, merges.Merging(self.service, suspects)
        for tries_left in reversed(range(_MOVE_TRIES)):
            in_process = service.append_queue.held(append_lock.longest_wait(service), "this process's earlier appends")
            try:
                with (
                    nullcontext() if merging.ahead else in_process,
                    service.database.transaction(idle=inline.idle_limit(service)) as tx,
                ):
                    merging.before_the_lock(tx)
                    locked, started = append_lock.lock(service, tx), monotonic()
                    self.once_locked(tx)
                    if self.limit < inf:
                        tx.limit_statements(self.limit + service.timing.inline_lock_wait)
                        tx.deadline = started + self.limit
                    receipt = self._append(tx, locked, merging)
                    merging.before_the_commit()
                    self.actions, tx.after_commit, self.seconds = tx.after_commit, [], monotonic() - started
                break
            except merges.LongMove as move:
                if len(self.batch.valid) > 1 or not tries_left:  # The batch is cut until the merge is alone.
                    raise
                merging = merges.Merging(service, suspects, move.plan)
        return receipt

    def refold(self, tx: Transaction, locked: append_lock.Head, keys: Collection[str]) -> None:
        """In the caller's transaction, leave a marked entry under each key, at which every projector refolds it."""
        numbered = enumerate(sorted(keys), locked.position + 1)
        self._insert(tx, locked, [merges.moved(key, at, None, self.batch.received_at) for at, key in numbered])
        locked.save(tx)
        self.service.wake_after(tx, APPENDED)

    def _append(self, tx: Transaction, locked: append_lock.Head, merging: merges.Merging) -> Receipt:
        service, batch = self.service, self.batch
        valid, invalid, erased = batch.valid, batch.invalid, list[Parsed]()
        if locked.has_aliases:
            merges.rekey(tx, valid)
        if locked.has_tombstones:
            valid, invalid, erased = erased_users.sift(tx, service.registry.parser, valid, invalid)
            merges.hide_the_erased(service, tx, valid)
        gone = len(batch.valid) + len(batch.invalid) - len(valid) - len(invalid)
        accepted, repeated, conflicts, refused = self._admit(tx, locked, merging, valid)
        gaps.record(tx, accepted, erased)
        useless = unapplied.among(tx, service.registry.parser, accepted) if locked.awaits_targets else []
        tx.deadline = inf  # What is left takes less time than starting again.
        notices.mark_both_cases(accepted, partial(survey.known_keys, tx))
        notices.record(tx, noticed := notices.summed([*notices.of_events(accepted), *useless]))
        quarantine.keep_rejected(tx, invalid := invalid + refused)
        rejections = sorted(invalid + quarantine.keep_conflicts(tx, conflicts), key=attrgetter("message.line"))
        receipt = Receipt(locked.position, len(accepted), len(repeated), gone, rejections, batch.dropped, noticed)
        locked.counters += _counted(service, accepted, repeated, receipt)
        locked.save(tx)
        if accepted or merging.suspects:
            service.wake_after(tx, APPENDED)
        if conflicts:
            service.wake_after(tx, *service.registry.after_dead_letter)
        return receipt

    def _admit(
        self, tx: Transaction, locked: append_lock.Head, merging: merges.Merging, valid: list[Parsed]
    ) -> tuple[list[Parsed], list[Parsed], list[Parsed], list[Rejection]]:
        """Store the new events. Returns the accepted events, duplicates, conflicts and refusals."""
        service, now = self.service, self.batch.received_at
        if merging.suspects:
            self._insert(tx, locked, merging.carry_out(tx, locked, [], now))
        if not valid:
            return [], [], [], []
        found = duplicates.sort_out(tx, service.registry.parser, valid)
        refused = dict[int, Rejection]()  # By the Python `id()` of the event.
        for part, segment in enumerate(merges.segments(service, tx, found.new)):
            if part:
                merges.rekey(tx, segment)
            entries = merging.carry_out(tx, locked, segment, now)
            for at, reason in self._insert(tx, locked, entries).items():
                refused[id(entries[at])] = entries[at].rejected(reason)
        if again := [one for one, first in (*found.duplicates, *found.conflicts) if id(first) in refused]:
            raise Repeated(again)
        accepted = [one for one in found.new if id(one) not in refused] if refused else found.new
        return accepted, [one for one, _ in found.duplicates], [one for one, _ in found.conflicts], [*refused.values()]

    def _insert(self, tx: Transaction, locked: append_lock.Head, new: list[Parsed]) -> dict[int, str]:
        """Give the events their positions. Returns the reason for each that an inline projector refused, by index."""
        service, now = self.service, self.batch.received_at
        known = lane_state.of_first_lanes(tx)
        reached = {name: position for name, _, position, *_ in known}
        for position, parsed in enumerate(new, locked.position + 1):
            parsed.position = position
        marked = marking.mark(tx, locked, new)
        if service.registry.reactions and any(parsed.history for parsed in new):
            formats.require(tx, "events were marked as history, which must send no messages")
        writing.insert(tx, new, locked.position, now)
        imports.record(tx, new)
        if marked:
            tx.limit_lock_waits(service.timing.inline_lock_wait)  # A long move may hold a correction's row.
            marking.record(tx, marked)
        for void in (one for one in marked.values() if one.of_a_merge and one.target_id):
            void.refolds = None  # Its events have moved, so no rule may refuse it. A Moved entry refolds its key.
        inline.require_loaded(service, tx, new, {name: types for name, *_, types in known if types})
        applied, refused = inline.apply(service, tx, new, locked.position, reached, self.progress)
        if marked:
            locked.awaits_targets = corrections.any_waiting(tx)
        locked.position += len(new)
        to_wake = service.registry.projectors.keys() - applied
        behind = {name: count for name, count, _, paused, _ in known if name in to_wake and not paused}
        if locked.position % _WAKE_ALL_EVERY < len(new):
            service.wake_after(tx, *(project_lane(name, lane) for name in behind for lane in range(behind[name])))
        else:
            service.wake_after(tx, *_wake_ups(service, new, behind))
        return refused


def _counted(service: Service, accepted: list[Parsed], repeated: list[Parsed], receipt: Receipt) -> Counter[str]:
    unread = {"rejected": len(receipt.rejections), "erased": receipt.erased, "dropped": receipt.dropped}
    counts = Counter({f"journal|{OTHER}|{outcome}": count for outcome, count in unread.items()})
    for group, known, unknown in ((accepted, "accepted", "skipped"), (repeated, "duplicate", "duplicate")):
        for event_type, count in Counter(map(attrgetter("event_type"), group)).items():
            declared = event_type in service.registry.event_types
            counts[f"journal|{event_type}|{known}" if declared else f"journal|{OTHER}|{unknown}"] += count
    return counts


def _wake_ups(service: Service, events: Sequence[Parsed], lanes: dict[str, int]) -> Iterator[Work]:
    """One wake-up for each lane that has any of these events to apply."""
    for name, count in lanes.items():
        types, woken = service.registry.projectors[name].event_types, set[int]()
        for parsed in events:
            if types is None or parsed.event_type in types or parsed.refolds:
                woken.add(lane_of(parsed.ordering_key, count))
                if len(woken) == count:
                    break
        yield from (project_lane(name, lane) for lane in woken)
