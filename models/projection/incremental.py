"""Keeps the rows after each folded event, so that a correction redoes only the steps that it affects."""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Callable
from heapq import heappop, heappush
from typing import NamedTuple

from msgspec.msgpack import encode

from models.events.calendar import Calendar
from models.events.envelope import Event
from models.events.message import Entry
from models.projection.driver import Driver, time_order
from models.projection.projector import Projector
from models.projection.row import Key, Row, Table

RowId = tuple[Table, Key]
_Order = tuple[str, int]  # The event's time order, if the projector asks for that, and its position.

_STEP_BYTES = 500  # The memory that a step takes besides its event's text and its rows.
MAX_BYTES = 40 * 2**20


class CannotKeep(Exception):
    """The key's steps cannot be kept in memory, so it must be refolded from empty each time."""


class _Step(NamedTuple):
    entry: Entry
    event: Event
    rows: list[RowId]
    after: dict[RowId, Row | None]  # Empty until the event has been folded.


class IncrementalFold:
    """One step for each event. A step that is not stale holds the result of folding its event onto earlier steps."""

    def __init__(self, projector: Projector, calendar: Calendar) -> None:
        self.before_each: Callable[[int | None], object] = lambda _: None  # See `Driver`.
        self._driver = Driver(projector, calendar, self._failed, lambda position: self.before_each(position))
        self._time_order = projector.time_order
        self._shares_lists = any(table.containers for table in projector.tables)
        self._orders: dict[int, _Order] = {}
        self._steps: dict[_Order, _Step] = {}
        self._ids: set[tuple[str, str]] = set()
        self._touching: dict[RowId, list[_Order]] = defaultdict(list)  # Sorted.
        self._stale: dict[str, list[_Order]] = defaultdict(list)  # A heap for each ordering key.
        self._failure: tuple[Entry, BaseException] | None = None
        self._bytes = 0
        self.changed: dict[str, set[RowId]] = defaultdict(set)  # The rows that may have changed, by ordering key.
        self.watermarks: dict[str, str] = {}

    def row(self, row_id: RowId) -> Row | None:
        """The row's final state. It is valid only after `fold` has succeeded for its key."""
        return self._steps[orders[-1]].after[row_id] if (orders := self._touching.get(row_id)) else None

    def put(self, position: int, entry: Entry | None) -> None:
        """Add, replace or remove the event at this position."""
        if order := self._orders.get(position):
            if self._steps[order].entry == entry:
                return
            self._remove(self._orders.pop(position))
        if entry:
            self._add(entry)

    def doubt(self, key: str) -> None:
        """Count all the key's rows as changed."""
        self.changed[key].update(one for one in self._touching if one[0].ordering_key(one[1]) == key)

    def fold(self, key: str) -> tuple[Entry, BaseException] | None:
        """Redo the key's stale steps. Returns the first that fails, which stays stale."""
        stale, self._failure = self._stale[key], None
        self._driver.forget([key])
        while stale:
            order = stale[0]
            if (step := self._steps.get(order)) and not self._redo(order, step):
                return self._failure
            while stale and stale[0] == order:
                heappop(stale)
        return None

    def _add(self, entry: Entry) -> None:
        key, self._failure = entry.ordering_key, None
        self._driver.forget([key])
        touched = self._driver.keys(decoded := list(self._driver.decode([entry])))
        # Steps cannot express a repeated id, which a refold may drop, or a list, whose rows are not known in advance.
        if self._failure or self._driver.lists(decoded) or (key, (event := decoded[0][1]).event_id) in self._ids:
            raise CannotKeep
        self._grow(_STEP_BYTES + len(entry.text))
        order = self._orders[entry.position] = time_order(event) if self._time_order else "", entry.position
        step = self._steps[order] = _Step(
            entry, event, [(table, one) for table in touched for one in touched[table]], {}
        )
        self._ids.add((key, event.event_id))
        self.watermarks[key] = max(self.watermarks.get(key, ""), order[0])
        for row_id in step.rows:
            insort(self._touching[row_id], order)
        heappush(self._stale[key], order)

    def _remove(self, order: _Order) -> None:
        step = self._steps.pop(order)
        self._ids.remove((step.entry.ordering_key, step.event.event_id))
        self._bytes -= _STEP_BYTES + len(step.entry.text) + sum(map(_size, step.after.values()))
        for row_id in step.rows:
            del self._touching[row_id][bisect_left(self._touching[row_id], order)]
            self._propagate(step, order, row_id)

    def _redo(self, order: _Order, step: _Step) -> bool:
        driver = self._driver
        for rows in driver.rows.values():
            rows.clear()
            rows.stored, rows.deleted = {}, set()
        for row_id in step.rows:
            orders = self._touching[row_id]
            if (at := bisect_left(orders, order)) and (before := self._steps[orders[at - 1]].after[row_id]):
                driver.rows[row_id[0]].stored[row_id[1]] = before
        if driver.apply(driver.decode([step.entry]) if self._shares_lists else [(step.entry, step.event)]):
            return False
        for row_id in step.rows:
            after = driver.rows[row_id[0]].existing(row_id[1])
            if row_id not in step.after or row_id[0].differs(step.after[row_id], after):
                self._grow(_size(after) - _size(step.after.get(row_id)))
                step.after[row_id] = after
                self._propagate(step, order, row_id)
        return True

    def _propagate(self, step: _Step, order: _Order, row_id: RowId) -> None:
        """The row has changed at this step, so the next step that touches it is stale."""
        orders = self._touching[row_id]
        if (at := bisect_right(orders, order)) < len(orders):
            heappush(self._stale[step.entry.ordering_key], orders[at])
        else:
            self.changed[step.entry.ordering_key].add(row_id)

    def _grow(self, size: int) -> None:
        self._bytes += size
        if size > 0 and self._bytes > MAX_BYTES:
            raise CannotKeep

    def _failed(self, entry: Entry, error: BaseException) -> None:
        self._failure = entry, error


def _size(row: Row | None) -> int:
    try:
        return len(encode(row)) if row else 0
    except (TypeError, ValueError, OverflowError):
        raise CannotKeep from None
