"""Folding ordering keys from empty, and making their stored rows equal to the result."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import groupby
from operator import attrgetter

from models.event import Event
from models.folding import Change, Entry, Folding, State, differences, time_order
from models.projector import Projector
from tasks import arrays, effects, entries, rows
from tasks.database import Statements, Transaction, Unwritable
from tasks.errors import Outage
from tasks.parking import Failure
from tasks.service import Service
from tasks.watch import TimedOut, Watch

_DISCARDS = """
    SELECT ordering_key, array_agg(position) FROM projection_engine.discards
    WHERE projector = %s AND ordering_key = ANY(%s::text[]) GROUP BY ordering_key
"""


def discards(tx: Statements, projector: Projector, keys: Collection[str]) -> dict[str, set[int]]:
    return {key: set(positions) for key, positions in tx.rows(_DISCARDS, [projector.name, arrays.array(keys)])}


class Refolding:
    """What some keys' rows are according to the journal alone."""

    def __init__(self, service: Service, projector: Projector, watch: Watch) -> None:
        self._service = service
        self._projector = projector
        self._watch = watch
        self._folding = Folding(projector, service.settings.calendar)
        self._through: dict[str, int] = {}
        self._discards: dict[str, set[int]] = {}
        self.states: dict[str, State] = {}
        self.latest: dict[str, str] = {}  # For time order: where the key's last event sorts.
        self.failures: dict[str, Failure] = {}

    def fold(self, tx: Statements, through: Mapping[str, int]) -> None:
        """Bring each key to its position, going on from where it stands if that gives the same rows."""
        discarded = discards(tx, self._projector, through)
        for key, position in through.items():
            reached = self._through.get(key, 0)
            to_sort = reached < position and self._projector.time_order and key not in self.failures
            if to_sort or reached > position or discarded.get(key) != self._discards.get(key):
                self._forget(key)
        self._discards = {key: found for key, found in self._discards.items() if key not in through} | discarded
        spans = {key: (self._through.get(key, 0), end) for key, end in through.items() if key not in self.failures}
        for key, own in groupby(self._entries(tx, spans), attrgetter("ordering_key")):
            self._fold_key(key, own)
        self._watch.rest()
        self._through.update(through)

    def _entries(self, tx: Statements, spans: Mapping[str, tuple[int, int]]) -> Iterator[Entry]:
        for page in entries.of_keys(tx, self._projector.event_types, spans):
            self._watch.keep_alive()
            yield from page
            self._watch.rest()

    def _forget(self, key: str) -> None:
        for known in (self._through, self.states, self.latest, self.failures):
            known.pop(key, None)

    def _fold_key(self, key: str, own: Iterable[Entry]) -> None:
        folding, watch, discarded = self._folding, self._watch, self._discards.get(key, ())
        folding.put(self.states.pop(key, {}))
        decoded: Iterable[tuple[int, Event]] = self._decoded(key, own, discarded)
        if self._projector.time_order:
            decoded = sorted(decoded, key=lambda pair: time_order(pair[1]))
            self.latest[key] = time_order(decoded[-1][1]) if decoded else ""
        for position, event in decoded:
            if key in self.failures:
                break
            watch.folding(position)
            try:
                folding.apply(event)
            except (Exception, TimedOut) as error:
                self.failures[key] = Failure.of(key, position, error)
        self.states[key] = folding.take()

    def _decoded(self, key: str, own: Iterable[Entry], discarded: Collection[int]) -> Iterator[tuple[int, Event]]:
        for entry in own:
            if entry.position not in discarded:
                try:
                    event = self._folding.decode(entry)
                except Exception as error:
                    self.failures.setdefault(key, Failure.of(key, entry.position, error))
                    return
                yield entry.position, event

    def differences(self, stored: Mapping[str, State], keys: Iterable[str]) -> dict[str, list[Change]]:
        """For each key that folded well and differs from its stored rows, the changes that mend it."""
        pairs = ((key, stored.get(key, {}), self.states.get(key, {})) for key in keys if key not in self.failures)
        return {key: list(differences(found, folded)) for key, found, folded in pairs if found != folded}

    def compare(self, tx: Statements, keys: Collection[str]) -> dict[str, list[Change]]:
        return self.differences(rows.load_owned(tx, self._projector.tables, keys), keys)

    def store(self, tx: Transaction, keys: Collection[str]) -> list[Change]:
        """Write the differences. A key whose rows cannot be written keeps its old ones and joins the failures."""
        return self._store(tx, list(self.compare(tx, keys).items()))

    def _store(self, tx: Transaction, differing: list[tuple[str, list[Change]]]) -> list[Change]:
        changes = [change for _, own in differing for change in own]
        try:
            if changes:
                with tx.savepoint():
                    effects.store(self._service, tx, changes)
        except Unwritable as error:
            if half := len(differing) // 2:
                return self._store(tx, differing[:half]) + self._store(tx, differing[half:])
            key = differing[0][0]
            self.failures[key] = Failure.of(key, self._first_unwritable(tx, key, error), error)
            return []
        return changes

    def _first_unwritable(self, tx: Transaction, key: str, error: Unwritable) -> int:
        pages = entries.of_keys(tx, self._projector.event_types, {key: (0, self._through[key])})
        discarded = self._discards.get(key, ())
        positions = [entry.position for page in pages for entry in page if entry.position not in discarded]
        if not positions:
            raise Outage(f"the rows of {key!r}, which no event explains, cannot be removed: {error}")
        return positions[bisect_left(positions[:-1], True, key=lambda last: self._unwritable(tx, key, last))]

    def _unwritable(self, tx: Transaction, key: str, through: int) -> bool:
        trial = Refolding(self._service, self._projector, self._watch)
        trial.fold(tx, {key: through})
        tx.run("SAVEPOINT trial")
        try:
            rows.write(tx, trial.compare(tx, [key]).get(key, []))
        except Unwritable:
            return True
        finally:
            tx.run("ROLLBACK TO trial; RELEASE trial")
        return False
