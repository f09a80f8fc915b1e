"""Inline projectors: the append runs their step itself, if they have applied everything before it.

One that cannot run now, as when it is paused or its table is locked, is left to the workers, and the append goes on. A
strict one instead makes the append wait, or has its events rejected.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby

from models.events.corrections import MERGED, MOVED
from models.events.envelope import RESERVED
from models.events.message import Entry, Rejection
from models.events.parsed import Parsed
from models.projection.projector import Projector
from tasks.db import bisection
from tasks.db.database import Transaction
from tasks.db.errors import Busy, Outage, Problem, TooSlow
from tasks.ingest import quarantine, suspects
from tasks.journal import corrections, entries, originals, writing
from tasks.projection import checkpoints, fold_watchdog
from tasks.projection.batch import Batch, PastCap, Refusal
from tasks.projection.checkpoints import Lane
from tasks.runtime.service import Service

_OF_A_MERGE = (MERGED, MOVED)
_LOOK_BACK = 100_000  # Positions. A lane that is further behind counts as catching up, even if none of them is its own.


class Unchecked(Outage):
    """A strict projector cannot check these events now, so none of the batch is appended."""


class _NotReady(Problem):
    def __init__(self, projector: Projector, reason: str) -> None:
        super().__init__(reason)
        self.projector = projector


def idle_limit(service: Service) -> float:
    """How long an append's transaction may have to wait for a fold."""
    return max(
        (fold_watchdog.idle_limit(service, one) for one in service.registry.projectors.values() if one.inline),
        default=0,
    )


def apply(
    service: Service, tx: Transaction, new: Sequence[Parsed], after: int, lanes: Mapping[str, tuple[int, int]]
) -> tuple[set[str], dict[int, str]]:
    """The projectors that have applied the events, and the reason for each refused one, by its index in `new`."""
    inline = [one for one in service.registry.projectors.values() if one.inline and new]
    types = {parsed.event_type for parsed in new} if inline else set()
    corrected = {parsed.ordering_key for parsed in new if parsed.refolds} if inline else set()
    involved = [one for one in inline if not types.isdisjoint(one.event_types or ()) or any(map(one.owns, corrected))]
    folding = _Folding(service, tx, dict(enumerate(new, after + 1)) if involved else {}, after, lanes)
    held = folding.run(involved)
    for projector in inline:
        if projector not in involved and lanes.get(projector.name) == (1, after):
            lane = checkpoints.try_lock(service, tx, projector, 0)  # It has nothing to do, so it is not waited for.
            held += [lane] if lane and not _obstacle(lane) else []
    for lane in held:
        lane.move(tx, after + len(new))
    return {lane.projector.name for lane in held}, {at - after - 1: why for at, why in folding.refused.items()}


def _concerning(projectors: Sequence[Projector]) -> Callable[[Entry | Parsed], bool]:
    types = {event_type for projector in projectors for event_type in projector.event_types or ()}
    return lambda one: (
        one.event_type in types or bool(one.refolds and any(p.owns(one.ordering_key) for p in projectors))
    )


def _obstacle(lane: Lane) -> str | None:
    if lane.paused:
        return "it is paused"
    return lane.fenced or (None if (lane.lanes, lane.barrier) == (1, None) else "its lanes are being merged into one")


def _runs(own: Sequence[Entry]) -> Iterator[list[Entry]]:
    """A refold checks only where it ends, so a correction shares no run with another event of its key.

    The entries of merges share one, so that a unique value leaves the old user before it reaches the new.
    """
    for of_merges, alike in groupby(own, lambda entry: entry.event_type in _OF_A_MERGE):
        run, refolded = list[Entry](), dict[str, bool | None]()
        for entry in alike:
            if not of_merges and entry.ordering_key in refolded and (entry.refolds or refolded[entry.ordering_key]):
                yield run
                run, refolded = [], {}
            run.append(entry)
            refolded[entry.ordering_key] = entry.refolds
        yield run


class _Folding:
    def __init__(
        self,
        service: Service,
        tx: Transaction,
        events: Mapping[int, Parsed],
        after: int,
        lanes: Mapping[str, tuple[int, int]],
    ) -> None:
        self._service, self._tx, self._events, self._after, self._lanes = service, tx, events, after, lanes
        self.refused: dict[int, str] = {}

    def run(self, projectors: list[Projector]) -> list[Lane]:
        """Returns the lanes of those that were ready. One that is not undoes the work, which is redone without it."""
        if not projectors:
            return []
        self._tx.run(f"SAVEPOINT inline; SET LOCAL lock_timeout = '{self._service.timing.inline_lock_wait}s'")
        try:
            held = self._sift([self._hold(projector) for projector in projectors])
        except _NotReady as not_ready:
            self._tx.run("ROLLBACK TO inline; RELEASE inline")
            self._do_without(not_ready.projector, str(not_ready))
            return self.run([one for one in projectors if one is not not_ready.projector])
        self._tx.run(f"RELEASE inline; SET LOCAL lock_timeout = '{self._service.database.lock_wait}s'")
        return held

    def _do_without(self, projector: Projector, reason: str) -> None:
        if projector.strict == "reject":
            advice = "`projections rejected retry` tries it again"
            for entry in (entry for entry in self._entries([projector]) if entry.event_type not in _OF_A_MERGE):
                self.refused[entry.position] = f"{projector.name} could not check it: {reason}; {advice}"
                writing.withdraw(self._tx, entry.position)
        elif projector.strict:
            raise Unchecked(f"{projector.name} must check these events, and cannot now: {reason}")

    def _entries(self, projectors: Sequence[Projector]) -> list[Entry]:
        concerns = _concerning(projectors)
        return [
            Entry(position, parsed.ordering_key, parsed.event_type, parsed.text, parsed.refolds, parsed.history)
            for position, parsed in self._events.items()
            if concerns(parsed) and position not in self.refused
        ]

    def _hold(self, projector: Projector) -> Lane:
        if projector.name not in self._lanes:
            raise _NotReady(projector, "the database does not know it; run `projections migrate`")
        if (position := self._lanes[projector.name][1]) < self._after and (
            self._after - position > _LOOK_BACK
            or entries.of_lane(self._tx, projector.event_types, position, self._after, 1).entries
        ):
            raise _NotReady(projector, "it has earlier events to apply; see `projections status`")
        with _own_trouble(projector, alone=True):
            lane = checkpoints.try_lock(self._service, self._tx, projector, 0, wait=True)
        if lane is None or (obstacle := _obstacle(lane)):
            raise _NotReady(projector, obstacle if lane and obstacle else "its lanes were just replaced")
        return lane

    def _sift(self, held: list[Lane]) -> list[Lane]:
        """Apply the events in runs. Only one that is refused alone is rejected, so no verdict depends on it."""

        def apply_run(run: Sequence[Entry]) -> None:
            held[:] = [self._advanced(lane, run) for lane in held]

        projectors, refused = [lane.projector for lane in held], dict[int, str]()
        # A refold writes a run key by key, which would let a later event take a unique value first.
        refolding = (lane.projector for lane in held if lane.projector.time_order or lane.rebuild_owed)
        singly = any(table.unique for projector in refolding for table in projector.tables)
        own = self._entries(projectors)
        for run in ([entry] for entry in own) if singly else _runs(own):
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
        """One that came before its target could not be checked then, and has had no effect. False if there is none."""
        correction = corrections.of_keys(self._tx, {entry.ordering_key: entry.position}).get(entry.position)
        amendments = [correction.position] if correction and correction.event_type else []
        if not (stored := next(originals.at(self._tx, amendments), None)):
            return False
        if stored.position in self._events:
            refused[stored.position] = reason
        else:
            quarantine.keep_rejected(self._tx, [Rejection(stored.message, reason, stored.data)])
        writing.withdraw(self._tx, stored.position)
        return True

    def _advanced(self, lane: Lane, run: Sequence[Entry]) -> Lane:
        """Returns a copy of the lane, since another projector may yet refuse the run."""
        lane = replace(lane, position=run[0].position - 1, counters=lane.counters.copy(), parked=lane.parked.copy())
        projector = lane.projector
        if not (own := list(filter(_concerning([projector]), run))):
            return lane
        if projector.strict and any(
            one.ordering_key in lane.parked and not one.event_type.startswith(RESERVED) for one in own
        ):
            raise Refusal(f"{projector.name} could not check it: its key is parked; see `projections dlq list`")
        event_ids = {entry.position: self._events[entry.position].event.event_id for entry in own}
        watchdog, culprits = suspects.watch(self._service, self._tx, projector, event_ids)
        batch = Batch(self._service, self._tx, lane, watchdog, appending=True)
        first = {entry.ordering_key: entry.position for entry in reversed(own)} if culprits else {}
        with _own_trouble(projector, alone=len(own) == 1), watchdog.running(len(own)):
            for position in reversed(culprits):
                if (key := self._events[position].ordering_key) not in lane.parked:
                    batch.crashed_on(key, position, first[key])
            batch.apply(own)
        return lane


@contextmanager
def _own_trouble(projector: Projector, *, alone: bool) -> Iterator[None]:
    """Trouble that is this projector's, rather than the whole database's. A slow statement first halves the append."""
    try:
        yield
    except (Problem, PastCap) as trouble:
        if isinstance(trouble, Outage) and not (isinstance(trouble, Busy) or (isinstance(trouble, TooSlow) and alone)):
            raise
        raise _NotReady(projector, str(trouble)) from None
