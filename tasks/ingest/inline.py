"""Inline projectors, which the append steps in its own transaction if they have applied all earlier events.

If a strict projector cannot run, as when it is paused or its table is locked, its events wait or are rejected. Any
other projector's events are left to the workers. Each event gets the verdict that it would get if appended alone.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby

from models.events.corrections import MERGED, MOVED, in_effect
from models.events.envelope import RESERVED
from models.events.message import Entry, Rejection
from models.events.parsed import Parsed
from models.projection.projector import Projector
from models.projection.uniqueness import NotTogether
from tasks.broker import troubles
from tasks.db import bisection
from tasks.db.database import Transaction
from tasks.db.errors import Busy, Damaged, Outage, Problem, TooSlow
from tasks.ingest import quarantine, suspects
from tasks.journal import browsing, corrections, entries, lookup, originals, writing
from tasks.journal.segments import DAMAGED
from tasks.projection import checkpoints, fold_watchdog
from tasks.projection.batch import Batch, PastCap, Refusal
from tasks.projection.checkpoints import Lane
from tasks.projection.fold_watchdog import Watchdog
from tasks.projection.from_scratch import Refold
from tasks.projection.incremental_refold import IncrementalRefold, Memory
from tasks.runtime.service import Service

PAUSED = "it is paused"
NOT_LOADED = (
    "the process that appends lacks it, or has a version that does not check these events; put its current module in "
    "PROJECTOR_MODULES, or if it is retired, drop its tables and run `projections migrate`"
)
_BEHIND = "it has earlier events to apply; see `projections status`"
_OF_A_MERGE = (MERGED, MOVED)
_MAY_CONCERN_ANY = {*_OF_A_MERGE, DAMAGED}
_LOOK_BACK = 100_000  # A lane more positions behind than this counts as behind, even if it ignores all those events.
_LOOKED_AT = 1000  # Likewise for a lane with more corrections than this to examine.
_SHOWN_SECONDS = 60


class NotReady(Problem):
    """An inline projector cannot run now. For a strict projector it leaves the append, with the events that wait."""

    def __init__(self, projector: Projector, reason: str) -> None:
        super().__init__(reason)
        self.projector = projector
        self.events: list[Parsed] = []

    def report(self, service: Service) -> None:
        """Record the cause as a `Trouble`, unless it is a pause or a backlog, which `status` shows anyway."""
        if str(self) not in (PAUSED, _BEHIND):
            name = self.projector.name
            trouble = troubles.Trouble(troubles.WAITING, name, str(self))
            troubles.record(service.broker, f"waiting {name}", trouble, _SHOWN_SECONDS)


@dataclass
class Progress:
    """The state that lasts from one slice of a batch to the next. A rollback must discard it."""

    memories: dict[Projector, Memory] = field(default_factory=dict)
    last: Parsed | None = None  # The event that was last folded.
    withdrawn: dict[int, str] = field(default_factory=dict)  # By position: why each stored amendment was refused.


def idle_limit(service: Service) -> float:
    """How long an append's transaction may have to wait for a fold."""
    return max(
        (fold_watchdog.idle_limit(service, one) for one in service.registry.projectors.values() if one.inline),
        default=0,
    )


def require_loaded(service: Service, tx: Transaction, new: Sequence[Parsed], checked: Mapping[str, list[str]]) -> None:
    """Raise `NotReady` for events that the database says a strict projector checks, if this process would not check."""
    for name, types in checked.items():
        own = service.registry.projectors.get(name)
        if not (missing := set(types).difference(own.event_types or () if own and own.strict else ())):
            continue
        corrected = _correcting(tx, new, {*missing, DAMAGED})
        if unchecked := [one for one in new if one.event_type in missing or one.position in corrected]:
            stand_in = Projector(name, inline=True)
            stand_in.event_types = sorted(missing)
            not_ready = NotReady(stand_in, NOT_LOADED)
            not_ready.events = unchecked
            raise not_ready


def _correcting(tx: Transaction, new: Sequence[Parsed], types: set[str]) -> set[int]:
    """The positions of the new entries that correct an event of these types, or are amended to one.

    Targets are also found by id alone, because without the event's class a correction may get the wrong key.
    """
    if not (marked := [one for one in new if one.refolds and one.event_type not in _OF_A_MERGE]):
        return set()
    touched = corrections.types_touched(tx, [one.position for one in marked])
    targets = lookup.identities_of(tx, {one.target_id for one in marked if one.target_id})
    ids = {one.event_id for one in targets if one.event_type in types}
    return {
        one.position
        for one in marked
        if one.target_id in ids or types & {one.amended_type, *touched.get(one.position, ())}
    }


def apply(
    service: Service, tx: Transaction, new: Sequence[Parsed], after: int, reached: Mapping[str, int], progress: Progress
) -> tuple[set[str], dict[int, str]]:
    """Run the inline projectors. Returns the names of those now at the head, and refusals by index in `new`."""
    inline = [one for one in service.registry.projectors.values() if one.inline and new]
    involved = {projector: own for projector, own in _concerning(tx, inline, new).items() if own}
    folding = _Folding(service, tx, dict(enumerate(new, after + 1)) if involved else {}, after, reached, progress)
    held = folding.run(involved)
    for lane in held:
        lane.move(tx, after + len(new))
    passed = [one for one in inline if one not in involved and checkpoints.pass_over(tx, one, after, after + len(new))]
    progress.withdrawn |= {at: why for at, why in folding.refused.items() if at <= after}
    refused = {at - after - 1: why for at, why in folding.refused.items() if at > after}
    return {one.name for one in passed} | {lane.projector.name for lane in held}, refused


def _concerning(
    tx: Transaction, projectors: Sequence[Projector], events: Sequence[Entry | Parsed]
) -> dict[Projector, set[int]]:
    """For each projector, the positions of the events and corrections that can change its rows."""
    marked = [one for one in events if one.refolds and any(p.owns(one.ordering_key) for p in projectors)]
    touched = corrections.types_touched(tx, [one.position for one in marked]) if marked else {}
    found = {}
    for projector in projectors:
        types = set(projector.event_types or ())
        found[projector] = {one.position for one in events if one.event_type in types} | {
            one.position
            for one in marked
            if projector.owns(one.ordering_key)
            and not (types | _MAY_CONCERN_ANY).isdisjoint([one.event_type, *touched.get(one.position, ())])
        }
    return found


def _runs(own: Sequence[Entry], *, unique: bool) -> Iterator[list[Entry]]:
    """Split the entries into runs that can each be applied as one batch.

    A refold validates only the final rows, so a correction shares no run with another event of its key. Refolds are
    written after the rest of a run, so under a unique index corrections share a run only with each other. The entries
    of merges share a run, so that a unique value leaves the old user before it reaches the new user.
    """
    for (of_merges, _), alike in groupby(
        own, lambda one: (one.event_type in _OF_A_MERGE, unique and bool(one.refolds))
    ):
        run, refolded = list[Entry](), dict[str, bool | None]()
        for entry in alike:
            if not of_merges and entry.ordering_key in refolded and (entry.refolds or refolded[entry.ordering_key]):
                yield run
                run, refolded = [], {}
            run.append(entry)
            refolded[entry.ordering_key] = entry.refolds
        yield run


@dataclass
class _Folding:
    _service: Service
    _tx: Transaction
    _events: Mapping[int, Parsed]
    _after: int
    _reached: Mapping[str, int]  # The position of each projector's first lane.
    _progress: Progress
    _own: Mapping[Projector, set[int]] = field(default_factory=dict)
    refused: dict[int, str] = field(default_factory=dict)

    def run(self, own: Mapping[Projector, set[int]]) -> list[Lane]:
        """Apply the events and return the lanes. If a projector is not ready, roll back and repeat without it."""
        if not own:
            return []
        self._own, service, memories = own, self._service, self._progress.memories
        for projector in [one for one, memory in memories.items() if not memory.is_current(self._tx)]:
            del memories[projector]
        # Senders keep retrying, so wait less for a projector that was just blocked, or other appends would starve.
        hindered = service.hindered.intersection(one.name for one in own)
        wait = max(service.timing.inline_lock_wait / (20 if hindered else 1), 0.001)
        self._tx.run(f"SAVEPOINT inline; SET LOCAL lock_timeout = '{wait}s'")
        try:
            held = self._apply_in_runs([self._hold(projector) for projector in own])
        except NotReady as not_ready:
            self._do_without(not_ready, wait)
            return self.run({one: own[one] for one in own if one is not not_ready.projector})
        self._tx.queue(f"RELEASE inline; SET LOCAL lock_timeout = '{service.database.lock_wait}s'")
        service.hindered.difference_update(hindered)
        for name in hindered:
            self._tx.after_commit.append(partial(troubles.clear, service.broker, f"waiting {name}"))
        return held

    def _do_without(self, not_ready: NotReady, waited: float) -> None:
        """Roll back, or raise if the projector's events must wait. No rule can refuse a merge, so merges never wait."""
        projector = not_ready.projector
        unchecked = [entry.position for entry in self._entries([projector]) if entry.event_type not in _OF_A_MERGE]
        if projector.strict and str(not_ready) not in (PAUSED, _BEHIND):
            self._service.hindered.add(projector.name)
        if projector.strict is True and unchecked:
            not_ready.events = [self._events[position] for position in unchecked]
            raise not_ready
        self._tx.deadline += waited
        self._tx.run("ROLLBACK TO inline; RELEASE inline")
        self._progress.memories.clear()
        if projector.strict and unchecked:
            reason = f"{projector.name} could not check it: {not_ready}; `projections rejected retry` tries it again"
            self.refused |= dict.fromkeys(unchecked, reason)
            writing.withdraw(self._tx, *unchecked)

    def _entries(self, projectors: Sequence[Projector]) -> list[Entry]:
        positions = set[int]().union(*(self._own[projector] for projector in projectors)).difference(self.refused)
        found = (self._events[position] for position in sorted(positions))
        return [
            Entry(one.position, one.ordering_key, one.event_type, one.text, one.refolds, one.history) for one in found
        ]

    def _is_behind(self, projector: Projector) -> bool:
        if not 0 < (distance := self._after - self._reached[projector.name]) <= _LOOK_BACK:
            return distance > 0
        page = entries.of_lane(self._tx, projector.event_types, self._after - distance, self._after, _LOOKED_AT)
        return page.full or bool(_concerning(self._tx, [projector], page.entries)[projector])

    def _hold(self, projector: Projector) -> Lane:
        if projector.name not in self._reached:
            raise NotReady(projector, "the database does not know it; run `projections migrate`")
        if self._is_behind(projector):
            raise NotReady(projector, _BEHIND)
        with _as_not_ready(projector, alone=True):
            lane = checkpoints.try_lock(self._service, self._tx, projector, 0, wait=True)
        if lane is None:
            raise NotReady(projector, "its lanes were just replaced")
        if obstacle := PAUSED if lane.paused else lane.fenced:
            raise NotReady(projector, obstacle)
        if (lane.lanes, lane.barrier) != (1, None):
            raise NotReady(projector, "its lanes are being merged into one")
        return lane

    def _apply_in_runs(self, held: list[Lane]) -> list[Lane]:
        """Apply the events in runs.

        An event is rejected only if it is refused alone, so batching changes no verdict.
        """

        def apply_run(run: Sequence[Entry]) -> None:
            held[:] = [self._advanced(lane, run) for lane in held]

        projectors, refused = [lane.projector for lane in held], dict[int, str]()
        # A refold writes a run key by key, which would let a later event take a unique value first.
        refolding = (lane.projector for lane in held if lane.projector.time_order or lane.rebuild_owed)
        singly = any(table.unique for projector in refolding for table in projector.tables)
        own, unique = self._entries(projectors), any(table.unique for one in projectors for table in one.tables)
        for run in ([entry] for entry in own) if singly else _runs(own, unique=unique):
            for entry, refusal in bisection.culprits(self._tx, run, apply_run, Refusal):
                while entry.refolds and self._reject_amendment_of(entry, str(refusal), refused):
                    if not (again := list(bisection.culprits(self._tx, [entry], apply_run, Refusal))):
                        break
                    refusal = again[0][1]
                else:
                    refused[entry.position] = str(refusal)
                    writing.withdraw(self._tx, entry.position)
        self.refused |= refused
        return held

    def _reject_amendment_of(self, entry: Entry, reason: str, refused: dict[int, str]) -> bool:
        """Reject an amendment that arrived before this entry, and so was never checked. False if there is none."""
        earlier = (one for one in corrections.joined_at(self._tx, [entry.position]) if one.position < entry.position)
        correction = in_effect(earlier).get(entry.position)
        amendments = [correction.position] if correction and correction.event_type else []
        if not (stored := next(browsing.at(self._tx, amendments), None)):
            return False
        refused[stored.position] = reason
        if stored.position not in self._events:
            quarantine.keep_rejected(self._tx, [Rejection(stored.message, reason, stored.text.encode())])
        writing.withdraw(self._tx, stored.position)
        return True

    def _advanced(self, lane: Lane, run: Sequence[Entry]) -> Lane:
        """Apply the run. Returns a copy of the lane, since another projector may yet refuse the run."""
        lane = replace(lane, position=run[0].position - 1, counters=lane.counters.copy(), parked=lane.parked.copy())
        projector = lane.projector
        if not (own := [entry for entry in run if entry.position in self._own[projector]]):
            return lane
        if projector.strict and any(
            one.ordering_key in lane.parked and not one.event_type.startswith(RESERVED) for one in own
        ):
            raise Refusal(f"{projector.name} could not check it: its key is parked; see `projections dlq list`")
        identities = {entry.position: self._events[entry.position].identity for entry in own}
        watchdog, culprits = suspects.watch(self._service, self._tx, projector, identities)
        batch = Batch(self._service, self._tx, lane, watchdog, appending=True, refold=self._refold(lane, own))
        first = {entry.ordering_key: entry.position for entry in reversed(own)} if culprits else {}
        try:
            with _as_not_ready(projector, alone=len(own) == 1), watchdog.running(len(own)):
                for position in reversed(culprits):
                    if (key := self._events[position].ordering_key) not in lane.parked:
                        batch.crashed_on(key, position, first[key])
                batch.apply(own)
        except NotTogether:
            raise Refusal from None
        finally:
            self._progress.last = self._events[max(watchdog.last or 0, own[0].position)]
        return lane

    def _refold(self, lane: Lane, own: Sequence[Entry]) -> Callable[[Service, Projector, Watchdog], Refold]:
        projector, memories = lane.projector, self._progress.memories
        if own[0].event_type in _OF_A_MERGE or not (projector.time_order or any(one.refolds for one in own)):
            return Refold
        if projector not in memories:
            memories[projector] = Memory(self._service, projector, originals.rewrites(self._tx))
        return partial(IncrementalRefold, memory=memories[projector], settled=lane.position)


@contextmanager
def _as_not_ready(projector: Projector, *, alone: bool) -> Iterator[None]:
    """Turn a failure of this projector alone into `NotReady`. A slow statement does so only for a single event."""
    try:
        yield
    except (Problem, PastCap) as error:
        if isinstance(error, Damaged) and projector.strict:  # It concerns one key, so other keys need not wait.
            raise
        if isinstance(error, Outage) and not (isinstance(error, Busy) or (isinstance(error, TooSlow) and alone)):
            raise
        raise NotReady(projector, str(error)) from None
