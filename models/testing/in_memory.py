"""What the journal and a lane do to events, done in memory for the test helpers."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from datetime import UTC, datetime
from typing import Any

import msgspec

from models.calendar import Calendar
from models.documents import same_content
from models.errors import BadDeclaration, Invalid
from models.event import Event
from models.folding import Change, Entry, Folding, State, differences, time_order
from models.learning import LEARNING_EVENTS
from models.message import Message
from models.parsing import Parsed, Parser
from models.projector import Projector, Refused
from models.row import Row

Sent = Mapping[str, Any] | str | bytes | Event

_RECEIVED_AT = datetime(9000, 1, 1, tzinfo=UTC)  # A test has no clock, so no event is too far in its future.


def journaled(events: Iterable[Sent], event_classes: Iterable[type[Event]]) -> list[Parsed]:
    """The events without their duplicates. One that the journal would turn away is a mistake in the test."""
    if isinstance(events, Mapping | str | bytes | Event):
        raise TypeError("pass a list of events, even if there is only one")
    by_name: dict[str, type[Event]] = {}
    for kind in (*LEARNING_EVENTS, *event_classes):
        if by_name.setdefault(kind.__name__, kind) is not kind:
            raise BadDeclaration(f"two event types are named {kind.__name__}; rename one")
    parser, journal = Parser(by_name.values()), dict[str, Parsed]()
    for number, sent in enumerate(events, 1):
        try:
            parsed = parser.parse(Message(_encoded(sent)), _RECEIVED_AT)
        except Invalid as invalid:
            raise Invalid(f"event {number} would be rejected: {invalid}") from None
        first = journal.setdefault(parsed.event.event_id, parsed)
        if first.event_type != parsed.event_type or not same_content(first.text, parsed.text):
            raise Invalid(
                f"event {number} conflicts with an earlier one that has other content; give it its own event_id"
            )
    return list(journal.values())


def _encoded(sent: Sent) -> bytes:
    if isinstance(sent, str | bytes):
        return sent.encode() if isinstance(sent, str) else sent
    return msgspec.json.encode(sent if isinstance(sent, Event) else dict(sent))


class Tables:
    """A projector's rows once these events have arrived, one at a time, and the reason for each event it refused."""

    def __init__(self, projector: Projector, arrivals: Sequence[Parsed], calendar: Calendar) -> None:
        self.state: State = {table: {} for table in projector.tables}
        self.refused: dict[str, str] = {}
        self._projector, self._calendar = projector, calendar
        self._applied: dict[str, dict[str, Event]] = defaultdict(dict)
        self._folding = Folding(projector, calendar)
        for table, stored in self.state.items():
            self._folding.rows[table].stored = stored
        if projector.time_order and not projector.inline:  # It refuses nothing, so one sort stands for every refold.
            arrivals = sorted(arrivals, key=lambda parsed: time_order(parsed.event))
        for parsed in arrivals:
            if (
                type(parsed.event) in projector.folds
                and parsed.event.event_id not in self._applied[parsed.ordering_key]
            ):
                self._arrive(parsed)

    def in_one_batch(self) -> State:
        """The same events folded with no store in between, as a refold does."""
        folding = Folding(self._projector, self._calendar)
        for own in self._applied.values():
            for event in sorted(own.values(), key=time_order) if self._projector.time_order else own.values():
                folding.apply(deepcopy(event))
        return folding.take()

    def _arrive(self, parsed: Parsed) -> None:
        key, event_id = parsed.ordering_key, parsed.event.event_id
        try:
            event = self._folding.decode(Entry(0, key, parsed.event_type, parsed.text))
            inline_in_time_order = self._projector.time_order and self._projector.inline
            self._store(self._refold(key, event) if inline_in_time_order else self._fold(event))
        except Exception as error:
            if isinstance(error, Refused) and self._projector.inline:
                self.refused[event_id] = str(error)
                return
            advice = "; only a projector with inline=True can refuse an event" if isinstance(error, Refused) else ""
            error.add_note(f"{self._projector.name} would park {key} at {parsed.text}{advice}")
            raise
        self._applied[key][event_id] = event
        self.refused.pop(event_id, None)

    def _fold(self, event: Event) -> list[Change]:
        self._folding.reset()
        self._folding.apply(deepcopy(event))
        return list(self._folding.changes())

    def _refold(self, ordering_key: str, event: Event) -> list[Change]:
        folding = Folding(self._projector, self._calendar)
        for each in sorted([*self._applied[ordering_key].values(), event], key=time_order):
            folding.apply(deepcopy(each))
        own = {
            table: {key: row for key, row in rows.items() if table.ordering_key(key) == ordering_key}
            for table, rows in self.state.items()
        }
        return list(differences(own, folding.take()))

    def _store(self, changes: list[Change]) -> None:
        for change in changes:
            _check_storable(change)
            self._check_unique(change, changes)
        for change in changes:
            if change.after is None:
                del self.state[change.table][change.key]
            else:
                self.state[change.table][change.key] = _read_back(change.after)

    def _check_unique(self, change: Change, changes: list[Change]) -> None:
        table = change.table
        for names in table.row.unique if change.after else ():
            rows = self.state[table] | {other.key: other.after for other in changes if other.table is table}
            values = [[getattr(row, name) for name in names] for row in rows.values() if row]
            if None not in (own := [getattr(change.after, name) for name in names]) and values.count(own) > 1:
                raise Refused(f"Key ({', '.join(names)})=({', '.join(map(str, own))}) already exists.")


def _read_back(row: Row) -> Row:
    return type(row)(*map(_as_stored, msgspec.structs.astuple(row)))


def _as_stored(value: Any) -> Any:
    """PostgreSQL gives a time back in UTC, and an object's keys by length and then by bytes."""
    match value:
        case datetime():
            return value.astimezone(UTC)
        case list():
            return list(map(_as_stored, value))
        case dict():
            return {key: _as_stored(value[key]) for key in sorted(value, key=lambda key: (len(key.encode()), key))}
    return value


def _check_storable(change: Change) -> None:
    if (row := change.after) is None:
        return
    if change.table.key_of(row) != change.key:
        raise TypeError(f"a fold changed the key of a {type(row).__name__}; only fields with a default can be set")
    for column in change.table.columns:
        if not column.holds(value := getattr(row, column.name)):
            raise TypeError(f"{type(row).__name__}.{column.name} is a column of {column}, so it cannot hold {value!r}")
