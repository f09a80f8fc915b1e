"""Applying a batch of a lane's events in its transaction, and narrowing any failure down to one event."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from time import monotonic

from models.events.concealing import conceal
from models.events.corrections import MERGED, MOVED
from models.events.message import Entry
from models.projection import uniqueness
from models.projection.changes import Change
from models.projection.driver import Decoded, Driver, SharedEvents, TimedOut, time_order
from models.projection.projector import Projector
from tasks.db import bisection, rows
from tasks.db.database import Transaction
from tasks.db.errors import Unwritable
from tasks.projection import counters, outbox, parking, traces, watermarks
from tasks.projection.checkpoints import Lane
from tasks.projection.fold_watchdog import Watchdog
from tasks.projection.from_scratch import Refold
from tasks.projection.history import MOST_WRITES, Causes
from tasks.projection.parking import Failure
from tasks.projection.part_refold import PartRefold
from tasks.runtime.manifest import Feeder
from tasks.runtime.service import Service


class Refusal(Exception):
    """An inline projector refuses one of the events that are being appended."""


@dataclass
class Shared:
    """What the batches of a shared step have in common."""

    events: SharedEvents = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)  # Collected, so that sinks are told of them all at once.


class FoldFailed(Exception):
    """An event failed in a shared step, which cannot park a key."""


class PastCap(Exception):
    """The batch would park more keys than MAX_PARKED_KEYS allows. Only its events before `position` fit."""

    def __init__(self, position: int) -> None:
        super().__init__("too many keys would be parked")
        self.position = position


class Batch:
    """Applies some of a lane's events to its rows.

    `appending` is for inline projectors. Events can then still be refused, and none may be left for a later batch. It
    raises `NotTogether` if an event could pass in this batch but be refused when applied alone.

    `shared` is for a shared step, in which any failure ends the transaction.
    """

    def __init__(
        self,
        service: Service,
        tx: Transaction,
        lane: Lane,
        watchdog: Watchdog,
        *,
        appending: bool = False,
        shared: Shared | None = None,
        refold: Callable[[Service, Projector, Watchdog], Refold] = Refold,
    ) -> None:
        self._service, self._tx, self._lane, self._watchdog = service, tx, lane, watchdog
        self._appending, self._shared, self._new_refold = appending, shared, refold
        self._later = shared.changes if shared else None
        # By key: the position from which its events must wait.
        self._held_from: dict[str, int] = dict.fromkeys(lane.parked, 0)
        self._late: set[str] = set()  # The keys to refold, whose events cannot be folded onto the stored rows.
        self._marks: dict[str, str] = {}  # The watermarks of the keys that `watermarks.late_keys` found.
        self._corrected: set[str] = set()
        self._merged: set[str] = set()
        self._folded_up_to = 0
        self.failures: dict[str, Failure] = {}
        self.end: float = inf  # Events from this position on are left for the next batch.

    def apply(self, entries: Sequence[Entry]) -> None:
        with traces.folding(self._tx, self._lane.projector.name, entries):
            self._apply(entries)

    def _apply(self, entries: Sequence[Entry]) -> None:
        started, entries = monotonic(), self._note_corrections(entries)
        if len(parts := self._causes().in_writes(entries)) > 1:
            self._later = None  # Sinks must get each row's changes in order, so they cannot be collected.
        for number, part in enumerate(parts):
            if number == MOST_WRITES and not self._appending:
                self.end = min(self.end, part[0].position)
            if number and part[0].position >= self.end:
                break
            self._write(part)
        parking.retry_now(self._service, self._tx, self._lane, self._corrected)
        if failed := [key for key, failure in self.failures.items() if failure.position < self.end]:
            self._park(sorted(failed, key=self._held_from.__getitem__))
        applied = (entry.event_type for entry in self._open(entries))
        counters.count_batch(self._lane.counters, applied, self._service.registry.event_types, monotonic() - started)

    def _write(self, entries: Sequence[Entry]) -> None:
        blame = Exception if isinstance(self._lane.projector, Feeder) else Unwritable
        marked = (one.ordering_key for one in entries if one.refolds) if self._corrected else ()
        self._late, self._marks = self._corrected.intersection(marked), {}
        ordinary = [entry for entry in entries if entry.ordering_key not in self._late] if self._late else entries
        if self._shared is None:
            for entry, error in bisection.culprits(self._tx, self._open(ordinary), self._store, blame):
                conceal(error, self._service.registry.parser.codec.personal_values(entry.event_type, entry.text))
                self._failed(entry, error)
        elif ordinary:
            self._store(ordinary)
        self._refold_late(entries)

    def fail(self, failure: Failure, held_from: int | None = None) -> None:
        if self._shared is not None:
            raise FoldFailed
        projector = self._lane.projector
        refusable = self._appending and failure.ordering_key not in self._merged  # A merge has moved events already.
        is_new = failure.position > self._lane.position or failure.ordering_key in self._corrected
        if refusable and failure.refusal is not None and is_new:
            raise Refusal(f"{projector.name} refused it: {failure.refusal}")
        if refusable and projector.strict:
            raise Refusal(f"{projector.name} could not check it: {failure.error}")
        self.failures[failure.ordering_key] = failure
        self._held_from[failure.ordering_key] = held_from or failure.position

    def crashed_on(self, key: str, position: int, first: int) -> None:
        """Record that a process died folding this event. `first` is the key's first position in this batch."""
        held_from = first if self._lane.projector.time_order else max(first, position)
        self.fail(Failure.crash(key, position, alone=False), held_from)

    def _note_corrections(self, entries: Sequence[Entry]) -> Sequence[Entry]:
        """Note the keys that need a refold. Returns the entries, less corrections of keys with no rows here."""
        projector = self._lane.projector
        if not projector.tables or not (marked := [entry for entry in entries if entry.refolds]):
            return entries
        self._corrected = set(filter(projector.owns, {entry.ordering_key for entry in marked}))
        self._merged = {entry.ordering_key for entry in marked if entry.event_type in (MERGED, MOVED)}
        types = set(projector.event_types or ())
        return [entry for entry in entries if entry.ordering_key in self._corrected or entry.event_type in types]

    def _park(self, keys: Sequence[str]) -> None:
        if surplus := parking.past_cap(self._service, self._tx, self._lane, keys):
            raise PastCap(self._held_from[surplus[0]])
        failures = [(self.failures[key], self._held_from[key] - 1) for key in keys]
        parking.park(self._service, self._tx, self._lane, failures)

    def _failed(self, entry: Entry, error: BaseException) -> None:
        self.fail(Failure.of(entry.ordering_key, entry.position, error))
        at_cap = len(self._held_from) >= self._service.settings.max_parked_keys
        if not self._appending and (at_cap or isinstance(error, TimedOut)):
            self.end = min(self.end, max(entry.position, self._folded_up_to) + 1)

    def _is_open(self, entry: Entry) -> bool:
        """Whether the entry is still to be applied in this batch."""
        return entry.position < min(self.end, self._held_from.get(entry.ordering_key, inf))

    def _open(self, entries: Sequence[Entry]) -> Sequence[Entry]:
        all_open = not self._held_from and (not entries or entries[-1].position < self.end)
        return entries if all_open else list(filter(self._is_open, entries))

    def _store(self, entries: Sequence[Entry]) -> None:
        projector, watchdog, shared = self._lane.projector, self._watchdog, self._shared
        if isinstance(projector, Feeder):
            return projector.feed(self._tx, self._open(entries))
        self._folded_up_to = 0
        driver = Driver(projector, self._service.settings.calendar, self._failed, watchdog.folding)
        decoded = list(driver.decode(self._open(entries), shared.events if shared else None))
        if projector.time_order or self._lane.rebuild_owed:
            self._marks |= watermarks.late_keys(self._tx, projector, decoded)
            self._late.update(self._marks)
            decoded = [pair for pair in decoded if pair[0].ordering_key not in self._late]
        touched = driver.keys(decoded, singly=watchdog.isolating)
        watchdog.pause()
        for table, keys in touched.items():
            driver.rows[table].stored = rows.load(self._tx, table, keys)
        for table, ordering_keys in driver.lists(decoded).items():
            driver.rows[table].stored |= rows.load_owned(self._tx, [table], ordering_keys)[table]
        pairs, has_unique = self._until_overdue(decoded), any(table.unique for table in projector.tables)
        passing = set[uniqueness.Unique]()
        failed = driver.apply(
            uniqueness.checked_one_by_one(driver, pairs, passing) if self._appending and has_unique else pairs
        )
        # Fold the failed keys' earlier events again. They are decoded anew, because a row can share a list with its
        # event.
        while failed:
            failed = driver.apply(driver.decode(one for one in self._open(entries) if one.ordering_key in failed))
        watchdog.pause()
        if passing and rows.has_any(self._tx, passing):
            raise uniqueness.NotTogether
        if changes := list(driver.changes()):
            stored = {table: own.stored for table, own in driver.rows.items()}
            self._causes().of_fold(self._open([entry for entry, _ in decoded]), stored)
        outbox.store(self._service, self._tx, changes, self._later)
        if projector.time_order:
            latest = {entry.ordering_key: time_order(event) for entry, event in decoded if self._is_open(entry)}
            watermarks.record(self._tx, projector, latest)

    def _causes(self) -> Causes:
        return Causes(self._service, self._tx, self._lane, self._watchdog)

    def _until_overdue(self, decoded: list[Decoded]) -> Iterator[Decoded]:
        """Yield the events until the watchdog says that time is up, so that the work of slow folds gets committed."""
        watchdog = self._watchdog
        watchdog.overdue = False
        for pair in decoded:
            if (position := pair[0].position) >= self.end or (watchdog.overdue and not self._appending):
                self.end = min(self.end, position)
                return
            self._folded_up_to = position
            yield pair

    def _refold_late(self, entries: Sequence[Entry]) -> None:
        """Fold from empty the keys that have a correction, a late event, or rows of an older version."""
        late = [entry for entry in self._open(entries) if entry.ordering_key in self._late] if self._late else []
        if not late:
            return
        through = {entry.ordering_key: entry.position for entry in late}
        first = {entry.ordering_key: entry.position for entry in reversed(late)}
        projector, one_by_one = self._lane.projector, self._appending and not self._merged
        if one_by_one and projector.strict and projector.time_order and len(late) > len(through):
            raise uniqueness.NotTogether  # A later arrival may sort first, and so excuse an earlier one.
        if isinstance(projector.time_order, str):
            for key in self._refold_parts(late, {key: (first[key] - 1, through[key]) for key in through}):
                del first[key], through[key]
            if not through:
                return
        refold = self._new_refold(self._service, projector, self._watchdog)
        refold.fold(self._tx, through)
        self._causes().of_refold(
            {key: (first[key] - 1, through[key]) for key in through.keys() - refold.failures}, late
        )
        changes = refold.store(self._tx, {key: at - 1 for key, at in first.items()})
        if one_by_one and len(through) > 1 and uniqueness.hands_over(changes):
            raise uniqueness.NotTogether
        for key, failure in refold.failures.items():
            self.fail(failure, held_from=first[key])
        if self._lane.projector.time_order or self._lane.rebuild_owed:
            folded = {key: refold.watermarks.get(key, watermarks.UNORDERED) for key in through.keys() - refold.failures}
            watermarks.record(self._tx, self._lane.projector, folded)

    def _refold_parts(self, late: Sequence[Entry], spans: Mapping[str, tuple[int, int]]) -> Collection[str]:
        """Refold only the parts that the late events belong to. Returns the keys for which that was enough."""
        marks = {key: mark for key, mark in self._marks.items() if mark != watermarks.UNORDERED}
        refold = PartRefold(self._service, self._lane.projector, self._watchdog)
        if not (changes := refold.changes(self._tx, [one for one in late if one.ordering_key in marks], marks)):
            return ()

        def write(keys: Sequence[str]) -> None:
            self._causes().of_refold({key: spans[key] for key in keys}, late)
            outbox.store(self._service, self._tx, [change for key in keys for change in changes[key]])
            watermarks.record(self._tx, self._lane.projector, {key: refold.watermarks[key] for key in keys})

        return changes.keys() - {key for key, _ in bisection.culprits(self._tx, list(changes), write, Unwritable)}
