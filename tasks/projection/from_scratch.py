"""Folding ordering keys from empty, and making their stored rows equal to the result."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from models.events.concealing import conceal
from models.events.corrections import Correction, corrected
from models.events.envelope import RESERVED
from models.events.message import Entry
from models.projection.changes import Change, State, differences, owned_by
from models.projection.driver import Decoded, Driver, counted, time_order
from models.projection.projector import Projector
from tasks.db import bisection, rows
from tasks.db.database import Statements, Transaction
from tasks.db.errors import Damaged, Unwritable
from tasks.journal import aliases, corrections, entries, originals
from tasks.journal.segments import DAMAGED
from tasks.projection import discards, outbox
from tasks.projection.dead_letters import NO_EVENT
from tasks.projection.fold_watchdog import Watchdog
from tasks.projection.parking import Failure
from tasks.runtime.service import Service


def may_repeat(tx: Statements, keys: Collection[str], effect: Mapping[int, Correction]) -> set[str]:
    """The keys that may have duplicate events, because of a merge or an amendment with several targets."""
    amended = Counter((one.ordering_key, one.position) for one in effect.values() if one.event_type)
    return {*aliases.merged_into(tx, keys).values(), *(key for (key, _), targets in amended.items() if targets > 1)}


class Refold:
    """Computes some keys' rows from the journal alone. `takes` can restrict it to some of their events."""

    def __init__(
        self, service: Service, projector: Projector, watchdog: Watchdog, takes: Callable[[Entry], bool] | None = None
    ) -> None:
        self._service, self._projector, self._watchdog = service, projector, watchdog
        self._driver = Driver(projector, service.settings.calendar, self._failed, watchdog.folding)
        self.rows, self._takes = self._driver.rows, takes
        self._mention: entries.Mention | None = None  # Narrows what is read.
        self._through: dict[str, int] = {}
        self._rewrites = 0
        self._effect: dict[str, dict[int, Correction]] = {}
        self._discards: dict[str, set[int]] = {}
        self._may_repeat: set[str] = set()
        self._marked: set[str] = set()  # Keys with a marked but uncorrected event, which may be a duplicate.
        self.watermarks: dict[str, str] = {}
        self.failures: dict[str, Failure] = {}

    def fold(self, tx: Statements, through: Mapping[str, int]) -> None:
        """Fold each key up to its position. A key that was folded before continues, if that gives the same rows."""
        self._fold(tx, through)
        while again := self._marked.intersection(through) - self._may_repeat:
            self._may_repeat |= again
            self._forget(again)
            self._fold(tx, through)  # Pass all keys, since a merge in the meantime restarts every one.

    def _fold(self, tx: Statements, through: Mapping[str, int]) -> None:
        rewrites, effect = originals.rewrites(tx), corrections.of_keys(tx, through)
        discarded, corrected_anew = (
            discards.of_keys(tx, self._projector, through),
            self._take_corrections(effect, through),
        )
        self._may_repeat |= may_repeat(tx, through, effect)
        known = (key for key in through if key in self._through)
        restarting = [key for key in known if key in corrected_anew or self._outdated(key, through, discarded)]
        if rewrites != self._rewrites:
            restarting, self._rewrites = list(self._through), rewrites
        self._forget(restarting)
        self._discards |= discarded
        spans = {key: (self._through.get(key, 0), end) for key, end in through.items() if key not in self.failures}
        self._apply(self._driver.in_fold_order(self._driver.decode(self._entries(tx, spans))))
        self._watchdog.pause()
        self._through.update(through)

    def _apply(self, decoded: Iterable[Decoded]) -> None:
        self._driver.apply(map(self._raise_watermark, decoded) if self._projector.time_order else decoded)

    def _forget(self, keys: Collection[str]) -> None:
        self._driver.forget(keys)
        for key in keys:
            for of_keys in (self._through, self._discards, self.watermarks, self.failures):
                of_keys.pop(key, None)

    def _take_corrections(self, effect: Mapping[int, Correction], keys: Collection[str]) -> set[str]:
        """Remember the corrections. Returns the keys whose corrections have changed since the last fold."""
        before = {key: self._effect.pop(key) for key in keys if key in self._effect}
        for target, correction in effect.items():
            self._effect.setdefault(correction.ordering_key, {})[target] = correction
        return {key for key in keys if before.get(key) != self._effect.get(key)}

    def _outdated(self, key: str, through: Mapping[str, int], discarded: Mapping[str, set[int]]) -> bool:
        needs_all = self._projector.time_order or key in self._may_repeat  # To sort the events, or to find duplicates.
        anew = needs_all and self._through[key] < through[key] and key not in self.failures
        return anew or self._through[key] > through[key] or discarded.get(key) != self._discards.get(key)

    def _entries(self, tx: Statements, spans: Mapping[str, tuple[int, int]]) -> Iterator[Entry]:
        """The events with corrections applied, less duplicates and discarded events."""
        found = self._stored(tx, spans)
        own = ((one, spans[key][0]) for key in spans.keys() & self._effect for one in self._effect[key].values())
        if effect := {one.target: one for one, after in own if one.target > after}:
            found = corrected(found, effect, self._projector.event_types or ())
        if self._may_repeat:
            found = counted(self._projector, found, self._may_repeat)
        return filter(self._is_kept, found) if self._discards else found

    def _stored(self, tx: Statements, spans: Mapping[str, tuple[int, int]]) -> Iterator[Entry]:
        for page in entries.of_keys(tx, self._projector.event_types, spans, placeholders=True, mention=self._mention):
            self._watchdog.keep_alive()
            for entry in filter(self._takes, page) if self._takes else page:
                if entry.event_type == DAMAGED:
                    self._damaged(entry)
                    continue
                if entry.refolds and entry.position not in self._effect.get(entry.ordering_key, ()):
                    self._marked.add(entry.ordering_key)
                yield entry
            self._watchdog.pause()

    def _damaged(self, placeholder: Entry) -> None:
        """Fail the key at an event in a damaged segment, since the event's content is unknown."""
        self._driver.fail(placeholder, Damaged(placeholder.text))

    def _is_kept(self, entry: Entry) -> bool:
        return entry.position not in self._discards.get(entry.ordering_key, ())

    def _raise_watermark(self, pair: Decoded) -> Decoded:
        self.watermarks[pair[0].ordering_key] = time_order(pair[1])
        return pair

    def _failed(self, entry: Entry, error: BaseException) -> None:
        self.failures[entry.ordering_key] = Failure.of(entry.ordering_key, entry.position, error)

    def check_values(self, tx: Statements) -> None:
        """Add to `failures` each key with a value that a write would refuse. This writes nothing."""
        for table, folded in self.rows.items():
            for row, error in rows.refused_values(table, folded.values()):
                if (key := table.ordering_key(table.key_of(row))) not in self.failures:
                    conceal(error, self._personal_values(tx, key))
                    self.failures[key] = Failure.of(key, NO_EVENT, error)

    def compare(self, stored: State, keys: Collection[str]) -> dict[str, list[Change]]:
        """The changes that would repair `stored`, for each key that was folded without failure and differs."""
        differing = defaultdict(list)
        folded = self._driver.rows if len(keys) == len(self._through) else owned_by(self._driver.rows, keys)
        for change in differences(stored, folded, exact=True):
            if change.ordering_key not in self.failures:
                differing[change.ordering_key].append(change)
        return differing

    def differences(self, tx: Statements, keys: Collection[str]) -> dict[str, list[Change]]:
        return self.compare(rows.load_owned(tx, self._projector.tables, keys), keys)

    def store(self, tx: Transaction, reflected: Mapping[str, int]) -> list[Change]:
        """Write the differences of these keys. `reflected` gives the position that each key's stored rows reflect.

        A key whose new rows cannot be written keeps its old rows, and is added to `failures`.
        """
        differing = self.differences(tx, reflected)

        def write(some: Iterable[str]) -> None:
            outbox.store(self._service, tx, [change for key in some for change in differing[key]])

        for key, error in bisection.culprits(tx, list(differing), write, Unwritable):
            conceal(error, self._personal_values(tx, key))
            self.failures[key] = Failure.of(key, self._first_unwritable(tx, key, reflected[key]), error)
            del differing[key]
        return [change for own in differing.values() for change in own]

    def _personal_values(self, tx: Statements, key: str) -> Iterator[object]:
        """The personal values in all the key's events, since a fold may have copied one into any column."""
        parser = self._service.registry.parser
        for entry in self._entries(tx, {key: (0, self._through[key])}) if parser.has_personal else ():
            yield parser.codec.personal_values(entry.event_type, entry.text)

    def _first_unwritable(self, tx: Transaction, key: str, reflected: int) -> int:
        """The position of the event or correction that makes the rows unwritable, or NO_EVENT."""
        through = self._through[key]
        events = [entry.position for entry in self._entries(tx, {key: (0, through)})]
        unapplied = (entry for page in entries.of_keys(tx, None, {key: (reflected, through)}) for entry in page)
        marks = [entry.position for entry in unapplied if entry.event_type.startswith(RESERVED)]
        if deleting := not self._unwritable(tx, key, reflected, deleting=True):
            suspects = sorted(position for position in (*events, *marks) if position > reflected)
        else:  # A merge or new code has changed earlier rows. A shorter refold lacks later rows, so skip deletions.
            suspects = events if self._unwritable(tx, key, through, deleting=False) else marks[:1]
        first = bisect_left(suspects[:-1], True, key=lambda last: self._unwritable(tx, key, last, deleting=deleting))
        return suspects[first] if suspects else NO_EVENT

    def _unwritable(self, tx: Transaction, key: str, through: int, *, deleting: bool) -> bool:
        trial = Refold(self._service, self._projector, self._watchdog)
        trial.fold(tx, {key: through})
        changes = [one for one in trial.differences(tx, [key]).get(key, []) if deleting or one.after is not None]
        tx.run("SAVEPOINT trial")
        try:
            rows.write(tx, changes, self._service.settings.max_row_bytes)
        except Unwritable:
            return True
        finally:
            tx.run("ROLLBACK TO trial; RELEASE trial")
        return False
