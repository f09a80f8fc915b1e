"""Refolding only the parts of a key that its late events belong to, as with `time_order="item_id"`.

The refold reads the part's events, and the events whose folds take all rows. If the new events sort last among these,
they are folded onto the stored rows. Otherwise the part is folded from empty. The other parts' rows are missing then,
so a fold of all rows gets a placeholder for its list, which raises if it is read.

This is only a short cut. After any failure, the caller refolds the whole key.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from models.events.message import Entry
from models.projection import parts
from models.projection.changes import Change
from models.projection.driver import Decoded, TimedOut, time_order
from models.projection.projector import Projector
from tasks.db import rows
from tasks.db.database import Statements
from tasks.journal.entries import Mention
from tasks.projection.fold_watchdog import Watchdog
from tasks.projection.from_scratch import Refold
from tasks.runtime.service import Service

_MOST_TEXTS = 20  # Searching each event for more texts than this costs as much as decoding it.


class PartRefold(Refold):
    """An instance serves one call of `changes`."""

    def __init__(self, service: Service, projector: Projector, watchdog: Watchdog) -> None:
        super().__init__(service, projector, watchdog)
        self._parts = parts.Parts(projector, service.settings.calendar)
        self._first_new: dict[str, int] = {}
        self._wanted: dict[str, set[Any]] = defaultdict(set)
        self._plans: dict[str, parts.Plan] = {}

    def changes(self, tx: Statements, new: Sequence[Entry], marks: Mapping[str, str]) -> dict[str, list[Change]]:
        """The changes that the new events make to each key's rows. A key that is left out must be refolded whole.

        The stored rows must reflect all earlier events of the key, and `marks` must be their watermarks.
        """
        through, latest = dict[str, int](), dict(marks)
        for part, (entry, event) in self._with_parts(self._driver.decode(new)):
            self._first_new.setdefault(key := entry.ordering_key, entry.position)
            self._wanted[key].add(part)
            through[key], latest[key] = entry.position, max(latest[key], time_order(event))
        self._watchdog.pause()
        if not (keys := [key for key in through if parts.EVERY not in self._wanted[key] and key not in self.failures]):
            return {}
        wanted = set[Any]().union(*(self._wanted[key] for key in keys))
        if len(wanted) <= _MOST_TEXTS and (texts := self._parts.texts(wanted)):
            self._mention = Mention(texts, self._parts.types_of_every)
        self.fold(tx, {key: through[key] for key in keys})
        self._carry_out(tx, [plan for key, plan in self._plans.items() if key not in self.failures])
        found: dict[str, list[Change]] = {key: [] for key in self._plans if key not in self.failures}
        for change in self._driver.changes():
            found.get(change.ordering_key, []).append(change)
        self.watermarks = latest
        return found

    def _with_parts(self, decoded: Iterable[Decoded]) -> Iterator[tuple[Any, Decoded]]:
        """Pair each event with its part. That can run the projector's code, so it can fail the key."""
        for entry, event in decoded:
            self._watchdog.folding(entry.position)
            try:
                hash(part := self._parts.of(event))
            except (Exception, TimedOut) as error:
                self._driver.fail(entry, error)
            else:
                yield part, (entry, event)

    def _apply(self, decoded: Iterable[Decoded]) -> None:
        """Only make plans here, since `fold` may read a key twice. `_carry_out` applies them."""
        for key, own in groupby(decoded, lambda pair: pair[0].ordering_key):
            wanted = {parts.EVERY, *self._wanted[key]}
            history = [one for one in self._with_parts(own) if one[0] in wanted]
            self._plans[key] = parts.plan(history, self._first_new[key])

    def _carry_out(self, tx: Statements, plans: Sequence[parts.Plan]) -> None:
        driver, isolating = self._driver, self._watchdog.isolating
        from_empty = [pair for plan in plans for pair in plan.from_empty]
        onto_stored = [pair for plan in plans for pair in plan.onto_stored]
        emptied, continued = driver.keys(from_empty, singly=isolating), driver.keys(onto_stored, singly=isolating)
        driver.hide_lists()
        driver.apply(from_empty)
        self._watchdog.pause()
        for table, own in driver.rows.items():
            own.deleted |= emptied[table]
            own.stored = rows.load(tx, table, emptied[table] | continued[table])
        driver.apply(onto_stored)
        self._watchdog.pause()
