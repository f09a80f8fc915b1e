"""Test projectors with no server.

An event can be a dict, JSON text or an `Event`, and goes through the real parser. Duplicates are dropped. An event that
the journal would reject raises `ValueError`, except that times in the future are allowed. A value that its column
cannot hold fails the test. Views are not run.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from datetime import date, datetime
from itertools import count
from math import isclose
from typing import Any, TypeVar

import msgspec

from models.errors import BadDeclaration, Invalid
from models.events.calendar import Calendar
from models.events.corrections import CORRECTIONS
from models.events.envelope import Event, type_name
from models.events.message import Message
from models.events.parsed import Parsed
from models.events.parsing import NO_CLOCK
from models.events.readers import Reader
from models.projection.changes import Change, State, differences
from models.projection.columns import sortable
from models.projection.lineage import Maker, declared_maker
from models.projection.live import Live
from models.projection.projector import Projector
from models.projection.reactions import Delivery, Notify
from models.projection.rollup import Rollup
from models.projection.row import Key, Row, Table, table_of
from models.testing.chains import Chain, handled_by, projectors_of
from models.testing.in_memory import Sent, Tables, as_bytes, journaled, parser_for
from models.testing.sending import sent
from models.testing.settling import has_corrections
from models.testing.shuffling import Order, ascending, smallest_difference

__all__ = ["check_any_order", "event", "given", "messages", "read", "totals", "updates"]

AnyRow = TypeVar("AnyRow", bound=Row)
_DEFAULT_CALENDAR = Calendar()
_numbers = count(1)


def event(event_type: type[Event] | str, at: datetime | str = "2025-01-06T12:00:00Z", **fields: Any) -> dict[str, Any]:
    """Return a dict for an event of `event_type` that occurred `at` that time and has these `fields`.

    It gets a new `event_id`, which sorts after those of the events made before it.
    """
    name = event_type if isinstance(event_type, str) else type_name(event_type)
    return {"event_type": name, "event_id": f"event-{next(_numbers):06}", "occurred_at": at, **fields}


class Projected:
    """What `given` returns."""

    def __init__(self, maker: Maker, journal: list[Parsed], calendar: Calendar) -> None:
        self._maker, chain = maker, Chain(maker, journal, calendar)
        for projector, tables in chain.folded.items():
            _check_batching(projector, tables)
        self._state, self._reasons, handled = chain.state, list(chain.refused.values()), handled_by(maker)
        self._skipped = sorted({one.event_type for one in journal if type(one.event) not in {*handled, *CORRECTIONS}})

    def rows(self, row_class: type[AnyRow]) -> list[AnyRow]:
        """Return the rows of `row_class` in the order of their keys. It may be a source of the tested table."""
        if (rows := self._state.get(table_of(row_class))) is None:
            raise TypeError(f"no fold of {self._maker.name} takes a {row_class.__name__}")
        return [row for key in sorted(rows, key=sortable) if isinstance(row := rows[key], row_class)]

    def expect(self, *rows: Row, refused: Sequence[str] = ()) -> None:
        """Fail unless `rows` are all the rows. `refused` lists part of the reason for each refused event, in order."""
        __tracebackhide__ = True
        expected: dict[Table, dict[Key, Row]] = {}
        for row in rows:
            if not isinstance(row, Row):
                raise TypeError(f"expect takes rows, such as expect(*rows), not a {type(row).__name__}")
            table = table_of(type(row))
            if expected.setdefault(table, {}).setdefault(table.key_of(row), row) != row:
                raise TypeError(f"two of the expected rows of {table.name} have the key {table.key_of(row)}")
        found = {table: own for table, own in self._state.items() if table in self._maker.tables or table in expected}
        lines = _described(differences(expected, found), "expected", "found")
        parts, reasons = [refused] if isinstance(refused, str) else list(refused), self._reasons
        if len(parts) != len(reasons) or not all(map(str.__contains__, reasons, parts)):
            lines.append(f"refusals: expected {parts}, found {reasons}")
        if lines:
            skipped = [f"(it has no fold for {', '.join(self._skipped)})"] if self._skipped else []
            raise AssertionError("\n  ".join([f"{self._maker.name} did not end as expected:", *lines, *skipped]))


def given(projector: Maker, events: Iterable[Sent], *, calendar: Calendar = _DEFAULT_CALENDAR) -> Projected:
    """Fold `events` as if they arrived one by one, in this `calendar`. Call `.expect` or `.rows` on the result.

    `projector` can also be a derived table or a rollup. Everything that it is built on is then computed too.
    """
    return Projected(projector, _journal(projector, events, calendar), calendar)


def read(
    reader: Reader[Any],
    data: Sent,
    attributes: Mapping[str, str] | None = None,
    *,
    types: Iterable[type[Event]] = (),
    calendar: Calendar = _DEFAULT_CALENDAR,
) -> list[Event]:
    """Return the events that `reader` makes of a message's `data` and `attributes`, or raise `ValueError`.

    `types` lists your own event classes. `calendar` is needed only to read a bare date as a `DueTime`.
    """
    if not isinstance(reader, Reader):
        raise BadDeclaration("put @reader above the function")
    batch = parser_for(types, calendar, reader).parse_all([Message(as_bytes(data), attributes)], NO_CLOCK)
    if batch.invalid:
        raise Invalid(f"the message would be rejected: {batch.invalid[0].reason}")
    if undeclared := [parsed.event_type for parsed in batch.valid if type(parsed.event) is Event]:
        raise BadDeclaration(f"the message holds a {undeclared[0]!r}; give its class in types=[...]")
    return [parsed.event for parsed in batch.valid]


def updates(live: Live[Any], events: Iterable[Sent]) -> list[Any]:
    """Return the updates that `live` sends to its subscribers for these `events`, as JSON values."""
    state = live.state()
    seen = [parsed.event for parsed in journaled(events, parser_for(live.folds, None))]
    encoded = [msgspec.json.encode(update) for one in seen for update in live.apply(one, state, one.occurred_at)]
    return list(map(msgspec.json.decode, encoded))


def totals(rollup: Rollup, events: Iterable[Sent], *, calendar: Calendar = _DEFAULT_CALENDAR) -> list[dict[str, Any]]:
    """Return the rows of `rollup` after these `events` in this `calendar`, as dicts in the order of their keys."""
    return list(map(msgspec.structs.asdict, given(rollup, events, calendar=calendar).rows(rollup.Row)))


def messages(
    notify: Notify,
    events: Iterable[Sent],
    by: datetime | str | None = None,
    *,
    history: Iterable[Sent] = (),
    calendar: Calendar = _DEFAULT_CALENDAR,
) -> list[Delivery]:
    """Return each `Delivery` that `notify` makes, if each of the `events` arrives the moment it occurs.

    Args:
        by: The time at which to stop. The default is the time of the last event.
        history: Events to import first, as `projections ingest --history` does.
        calendar: The calendar of the folds and of the `messages` function.
    """
    if (until := datetime.fromisoformat(by) if isinstance(by, str) else by) and until.tzinfo is None:
        raise ValueError("`by` has no UTC offset; add Z or +09:00")
    imported = _journal(maker := declared_maker(notify.source), history := list(history), calendar)
    news = _journal(maker, [*history, *events], calendar)[len(imported) :]
    return list(sent(notify, imported, news, until, calendar))


def check_any_order(
    projector: Maker,
    events: Iterable[Sent],
    *,
    calendar: Calendar = _DEFAULT_CALENDAR,
    shuffles: int = 100,
    seed: int = 0,
) -> None:
    """Fail if the rows of `projector` depend on the order in which `events` arrive, and show the smallest such case.

    It shuffles, repeats and leaves out events. `projector` can also be a derived table or a rollup.

    Args:
        calendar: The calendar of the folds.
        shuffles: How many orders to try.
        seed: The seed of the random orders.
    """
    __tracebackhide__ = True
    if len(journal := _handled(_journal(projector, events, calendar), handled_by(projector))) < 2:
        raise ValueError(f"check_any_order needs two or more events that {projector.name} handles")
    for one in projectors_of(projector):
        if own := _handled(journal, one.folds):
            _check_orders(one, own, calendar, shuffles, seed)
    if projector.inputs:  # What is built on rows does not depend on the order, if its functions are pure.
        Projected(projector, journal, calendar)


def _handled(journal: list[Parsed], kinds: Container[type[Event]]) -> list[Parsed]:
    return journal if has_corrections(journal) else [parsed for parsed in journal if type(parsed.event) in kinds]


def _check_orders(projector: Projector, journal: list[Parsed], calendar: Calendar, shuffles: int, seed: int) -> None:
    __tracebackhide__ = True
    if lines := _described(differences(*(Tables(projector, journal, calendar).state for _ in "12")), "first", "then"):
        advice = "A fold must not use the clock, random numbers or a variable outside its rows."
        raise AssertionError("\n  ".join([f"{projector.name} ends differently in the same order:", *lines, advice]))
    _check_batching(projector, Tables(projector, journal, calendar))

    def outcome(order: Order) -> State | str:
        try:
            return Tables(projector, [journal[number] for number in order], calendar).state
        except Exception as error:
            return f"raises {error!r}"

    if order := smallest_difference(len(journal), lambda one: outcome(one) != outcome(ascending(one)), shuffles, seed):
        raise AssertionError(_explained(projector, journal, order, outcome(ascending(order)), outcome(order)))


def _check_batching(projector: Projector, tables: Tables) -> None:
    __tracebackhide__ = True
    if lines := _described(differences(tables.state, tables.in_one_batch()), "one by one", "in one batch"):
        advice = "A stored row comes back with its times in UTC, its dicts' keys in another order, and no list shared."
        raise AssertionError("\n  ".join([f"the rows of {projector.name} depend on batching:", *lines, advice]))


def _journal(maker: Maker, events: Iterable[Sent], calendar: Calendar) -> list[Parsed]:
    return journaled(events, parser_for(handled_by(maker), calendar))


def _described(changes: Iterable[Change], one: str, other: str) -> list[str]:
    lines = []
    for change in changes:
        if change.before is None or change.after is None:
            lines.append(f"{one} {change.before or 'no row'}, {other} {change.after or 'no row'}")
        else:
            row = f"{change.table.row.__name__}({', '.join(map(_shown, change.key))})"
            lines += [
                f"{row}.{name}: {one} {_shown(old)}, {other} {_shown(new)}" for name, old, new in change.columns()
            ]
    return lines


def _shown(value: Any) -> str:
    return value.isoformat() if isinstance(value, date) else repr(value)


def _explained(projector: Projector, journal: list[Parsed], order: Order, one: State | str, other: State | str) -> str:
    labels = {number: str(label) for label, number in enumerate(ascending(order), 1)}
    first, second = (f"order {'-'.join(labels[number] for number in each)}" for each in (labels, order))
    if isinstance(one, str) or isinstance(other, str):
        changes = []
        lines = [f"{name} {end if isinstance(end, str) else 'works'}" for name, end in ((first, one), (second, other))]
    else:
        changes = list(differences(one, other))
        lines = _described(changes, f"{first} gives", f"{second} gives")
    listed = [f"{label}. {journal[number].text}" for number, label in labels.items()]
    heading = f"the rows of {projector.name} depend on the order in which these {len(labels)} events arrive:"
    return "\n  ".join([heading, *listed, *lines, _advice(projector, journal, order, changes)])


def _advice(projector: Projector, journal: list[Parsed], order: Order, changes: list[Change]) -> str:
    values = [(old, new) for change in changes for _, old, new in change.columns()]
    if len({journal[number].ordering_key for number in order}) > 1 or projector.time_order:
        return "Uniqueness rules and refusals depend on arrival order. If that is intended, leave these events out."
    if values and all(type(old) is type(new) is float and isclose(old, new) for old, new in values):
        return "Sums of floats round differently in each order. Sum whole numbers, and divide afterwards."
    return "Keep the latest value with its event.stamp, use sums, minima and maxima, or declare time_order=True."
