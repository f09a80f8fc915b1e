"""Applying a batch of a lane's events in its transaction, and narrowing any failure down to one event."""

from collections.abc import Sequence
from contextlib import suppress
from math import inf
from time import monotonic

from models.event import Event
from models.folding import Entry, Folding
from tasks import effects, parking, rows, tallies, time_marks
from tasks.checkpoints import Lane
from tasks.database import Taken, Transaction, Unwritable
from tasks.errors import Problem
from tasks.parking import Failure
from tasks.refolding import Refolding
from tasks.registry import Sink
from tasks.service import Service
from tasks.watch import TimedOut, Watch

Decoded = list[tuple[Entry, Event]]


class Refusal(Exception):
    """An inline projector will not have one of the events that are being appended."""


class Batch:
    """While `appending`, the events can still be refused, and all of them must be dealt with."""

    def __init__(self, service: Service, tx: Transaction, lane: Lane, watch: Watch, *, appending: bool = False) -> None:
        self._service, self._tx, self._lane, self._watch = service, tx, lane, watch
        self._appending = appending
        self._held_from: dict[str, int] = dict.fromkeys(lane.parked, 0)
        self._late: set[str] = set()
        self.failures: dict[str, Failure] = {}
        self.end: float = inf  # Events from this position on are left for the next batch.

    def apply(self, entries: Sequence[Entry]) -> None:
        started = monotonic()
        self._apply(entries, may_stop=not self._appending)
        self._refold_late(entries)
        failures = [(one, self._held_from[key] - 1) for key, one in self.failures.items() if one.position < self.end]
        if failures:
            parking.park(self._service, self._tx, self._lane, failures)
        applied = (entry.event_type for entry in self._open(entries))
        tallies.count_batch(self._lane, applied, self._service.registry.event_types, monotonic() - started)

    def fail(self, failure: Failure, held_from: int | None = None) -> None:
        if self._appending and failure.refusal is not None and failure.position > self._lane.position:
            raise Refusal(f"{self._lane.projector.name} refused it: {failure.refusal}")
        self.failures[failure.ordering_key] = failure
        self._held_from[failure.ordering_key] = held_from or failure.position

    def _is_open(self, entry: Entry) -> bool:
        return entry.position < min(self.end, self._held_from.get(entry.ordering_key, inf))

    def _open(self, entries: Sequence[Entry]) -> Sequence[Entry]:
        return list(filter(self._is_open, entries)) if self._held_from or self.end < inf else entries

    def _failed(self, entry: Entry, error: BaseException) -> None:
        self.fail(Failure.of(entry.ordering_key, entry.position, error))
        if not self._appending and len(self._held_from) >= self._service.settings.max_parked_keys:
            self.end = min(self.end, entry.position + 1)

    def _apply(self, entries: Sequence[Entry], *, may_stop: bool = False) -> None:
        if not (entries := self._open(entries)):
            return
        try:
            with self._tx.savepoint():
                self._store(entries, may_stop)
        except Problem:
            raise
        except Exception as error:
            if not isinstance(error, Unwritable) and not isinstance(self._lane.projector, Sink):
                raise
            if len(entries) == 1 or (self._appending and isinstance(error, Taken)):
                return self._failed(entries[0], error)
            self._apply(entries[: len(entries) // 2])
            self._apply(entries[len(entries) // 2 :])

    def _store(self, entries: Sequence[Entry], may_stop: bool) -> None:
        projector = self._lane.projector
        if isinstance(projector, Sink):
            return projector.feed(self._tx, entries)
        folding = Folding(projector, self._service.settings.calendar)
        decoded = self._decode(folding, entries)
        if projector.time_order:
            self._late |= time_marks.late_keys(self._tx, projector, decoded)
            decoded = [pair for pair in decoded if pair[0].ordering_key not in self._late]
        decoded = self._load(folding, decoded)
        self._fold(folding, decoded, may_stop)
        effects.store(self._service, self._tx, list(folding.changes()))
        if projector.time_order:
            time_marks.advance(self._tx, projector, [pair for pair in decoded if self._is_open(pair[0])])

    def _decode(self, folding: Folding, entries: Sequence[Entry]) -> Decoded:
        decoded = []
        for entry in entries:
            try:
                decoded.append((entry, folding.decode(entry)))
            except Exception as error:
                if self._is_open(entry):
                    self._failed(entry, error)
        return decoded

    def _load(self, folding: Folding, decoded: Decoded) -> Decoded:
        wanted = None
        if not self._watch.careful:
            with suppress(Exception):
                wanted = folding.keys([event for _, event in decoded])
        if wanted is None:  # A row's key can be a projector's own code too, so find it event by event.
            decoded = [pair for pair in decoded if self._has_keys(folding, *pair)]
            self._watch.rest()
            wanted = folding.keys([event for _, event in decoded])
        for table, keys in wanted.items():
            folding.rows[table].stored = rows.load(self._tx, table, keys)
        return decoded

    def _has_keys(self, folding: Folding, entry: Entry, event: Event) -> bool:
        if not self._is_open(entry):
            return False
        self._watch.folding(entry.position)
        try:
            folding.keys([event])
        except (Exception, TimedOut) as error:
            self._failed(entry, error)
            return False
        return True

    def _fold(self, folding: Folding, decoded: Decoded, may_stop: bool, *, undo: bool = False) -> None:
        """The first failure starts the folds again from the stored rows, now undoing each event that fails."""
        watch, apply = self._watch, folding.apply_or_undo if undo else folding.apply
        all_open = not (undo or self.failures or self.end < inf)
        watch.overdue = False
        for entry, event in decoded:
            if not all_open and not self._is_open(entry):
                continue
            watch.folding(entry.position)
            if may_stop and watch.overdue:
                self.end = entry.position
                break
            try:
                apply(event)
            except (Exception, TimedOut) as error:
                self._failed(entry, error)
                if not undo:
                    watch.rest()
                    folding.reset()
                    if may_stop and isinstance(error, TimedOut):
                        self.end = min(self.end, entry.position + 1)
                    # Decoded afresh, because a row can share a list with its event.
                    fresh = [(entry, folding.decode(entry)) for entry, _ in decoded]
                    return self._fold(folding, fresh, may_stop, undo=True)
        watch.rest()

    def _refold_late(self, entries: Sequence[Entry]) -> None:
        """A key that is to be folded in time order, and has a late event, is folded again from empty."""
        late = [entry for entry in self._open(entries) if entry.ordering_key in self._late] if self._late else []
        if not late:
            return
        through = {entry.ordering_key: entry.position for entry in late}
        first = {entry.ordering_key: entry.position for entry in reversed(late)}
        refolding = Refolding(self._service, self._lane.projector, self._watch)
        refolding.fold(self._tx, through)
        refolding.store(self._tx, through)
        for key, failure in refolding.failures.items():
            self.fail(failure, held_from=first[key])
        folded = {key: latest for key, latest in refolding.latest.items() if key not in refolding.failures}
        time_marks.record(self._tx, self._lane.projector, folded)
