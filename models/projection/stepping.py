"""Folding with no database, for history and the test helpers: all at once, or one event at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from models.events.calendar import Calendar
from models.events.message import Entry
from models.projection.changes import Change, State, differences, owned_by
from models.projection.driver import Driver, time_order
from models.projection.projector import Projector


def fold_all(projector: Projector, calendar: Calendar, entries: Iterable[Entry]) -> State:
    """The rows that these events produce from empty tables. Each key's events must be adjacent."""
    driver = Driver(projector, calendar)
    driver.apply(driver.in_fold_order(driver.decode(entries)))
    return driver.rows


class Stepper:
    """Applies events step by step, and keeps in `state` the rows that a lane would store."""

    def __init__(self, projector: Projector, calendar: Calendar) -> None:
        self._projector, self._calendar = projector, calendar
        self._driver = Driver(projector, calendar)
        self._watermarks: dict[str, str] = defaultdict(str)
        self.applied: dict[str, list[Entry]] = defaultdict(list)
        self.state: State = {table: rows.stored for table, rows in self._driver.rows.items()}

    def step(
        self, entries: Sequence[Entry], before_storing: Callable[[list[Change]], object] = lambda _: None
    ) -> list[Change]:
        """Apply some events of one key. If a fold or `before_storing` raises, they leave no trace."""
        key = entries[0].ordering_key
        try:
            decoded = list(self._driver.decode(entries))
            orders = [self._watermarks[key], *(time_order(event) for _, event in decoded if self._projector.time_order)]
            if orders != sorted(orders):
                refolded = fold_all(self._projector, self._calendar, [*self.applied[key], *entries])
                changes = list(differences(owned_by(self.state, [key]), refolded, exact=True))
            else:
                self._driver.apply(decoded)
                changes = list(self._driver.changes())
        finally:
            self._driver.forget([key])
        before_storing(changes)
        for change in changes:
            if change.after is None:
                del self.state[change.table][change.key]
            else:
                self.state[change.table][change.key] = change.after
        self.applied[key] += entries
        self._watermarks[key] = max(orders)
        return changes
