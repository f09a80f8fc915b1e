"""What the journal and a lane do to events, done in memory for the test helpers."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from models.errors import Invalid
from models.events.calendar import Calendar
from models.events.codec import Codec
from models.events.documents import encoded
from models.events.envelope import Event, by_type_name
from models.events.message import Entry, Message
from models.events.parsed import Parsed
from models.events.parsing import NO_CLOCK, Parser
from models.events.readers import Reader
from models.events.sameness import Arrivals
from models.learning import events as learning
from models.projection.changes import Change, State
from models.projection.driver import time_order
from models.projection.projector import Projector, Refused
from models.projection.row import Row, Table
from models.projection.stepping import Stepper, fold_all
from models.testing.settling import has_corrections, settled

Sent = Mapping[str, Any] | str | bytes | Event

_LEARNING_EVENTS = [kind for kind in Event.__subclasses__() if kind.__module__ == learning.__name__]


def parser_for(event_classes: Iterable[type[Event]], calendar: Calendar | None, *readers: Reader[Any]) -> Parser:
    own = by_type_name(kind for kind in event_classes if kind is not Event)
    by_name = by_type_name(_LEARNING_EVENTS) | own  # A projector's own type takes the name.
    return Parser(set(by_name.values()), readers, calendar=calendar)


def journaled(events: Iterable[Sent], parser: Parser) -> list[Parsed]:
    """Parse the events and drop duplicates. An event that the journal would reject raises, as a mistake in the test."""
    if isinstance(events, Mapping | str | bytes | Event):
        raise TypeError("pass a list of events, even if there is only one")
    journal, arrivals = list[Parsed](), Arrivals()
    for number, sent in enumerate(events, 1):
        batch = parser.parse_all([Message(as_bytes(sent))], NO_CLOCK)
        if batch.invalid:
            raise Invalid(f"event {number} would be rejected: {batch.invalid[0].reason}")
        if (found := arrivals.sort_out(batch.valid)).conflicts:
            raise Invalid(
                f"event {number} conflicts with an earlier one that has other content; give it its own event_id"
            )
        journal += found.new
    return journal


def as_bytes(sent: Sent) -> bytes:
    return sent if isinstance(sent, bytes) else sent.encode() if isinstance(sent, str) else encoded(sent)


class Tables:
    """A projector's rows once these events have arrived, one at a time, and the reason for each event it refused."""

    def __init__(self, projector: Projector, arrivals: Sequence[Parsed], calendar: Calendar) -> None:
        self._projector, self._calendar = projector, calendar
        self._stepper = Stepper(projector, calendar)
        self._accepted: dict[int, Parsed] = {}  # By `id`, since a shuffle repeats the same objects.
        self.refused: dict[int, str] = {}
        self.corrects = has_corrections(arrivals)
        if projector.inline:
            for parsed in arrivals:
                if id(parsed) not in self._accepted:
                    self.arrive(parsed)
        else:  # An async projector refuses nothing, so the corrections can be applied before folding.
            self._fold(settled(list({id(one): one for one in arrivals}.values()), projector))

    @property
    def state(self) -> State:
        return self._stepper.state

    def in_one_batch(self) -> State:
        """Fold the same events without storing the rows between events, as a refold does."""
        return fold_all(self._projector, self._calendar, chain.from_iterable(self._stepper.applied.values()))

    def arrive(self, parsed: Parsed) -> None:
        before = self._stepper
        try:
            if self.corrects:
                self._stepper = Stepper(self._projector, self._calendar)
            self._fold(settled([*(self._accepted.values() if self.corrects else ()), parsed], self._projector))
        except Refused as refusal:
            self._stepper, self.refused[id(parsed)] = before, str(refusal)
        else:
            self._accepted[id(parsed)] = parsed
            self.refused.pop(id(parsed), None)

    def _fold(self, entries: list[Entry]) -> None:
        if self._projector.time_order and not self._projector.inline:
            codec = Codec(self._projector.folds)
            entries.sort(key=lambda entry: time_order(codec.envelope(entry.event_type, entry.text)))
        for entry in entries:
            try:
                self._stepper.step([entry], self._as_postgresql_would)
            except Exception as error:
                advice = "; only a projector with inline=True can refuse an event" if isinstance(error, Refused) else ""
                error.add_note(f"{self._projector.name} would park {entry.ordering_key} at {entry.text}{advice}")
                raise

    def _as_postgresql_would(self, changes: list[Change]) -> None:
        for change in changes:
            check_storable(change)
            self._check_unique(change, changes)
        for change in changes:
            change.after = change.after and as_stored(change.table, change.after)

    def _check_unique(self, change: Change, changes: list[Change]) -> None:
        table = change.table
        for names in table.unique if change.after else ():
            rows = self.state[table] | {other.key: other.after for other in changes if other.table is table}
            values = [[getattr(row, name) for name in names] for row in rows.values() if row]
            if None not in (own := [getattr(change.after, name) for name in names]) and values.count(own) > 1:
                raise Refused(f"Key ({', '.join(names)})=({', '.join(map(str, own))}) already exists.")


def as_stored(table: Table, row: Row) -> Row:
    return table.row(*(one.as_stored(getattr(row, one.name)) for one in table.columns))


def check_storable(change: Change) -> None:
    if (row := change.after) is None:
        return
    if change.table.key_of(row) != change.key:
        raise TypeError(f"a fold changed the key of a {type(row).__name__}; only fields with a default can be set")
    for column in change.table.columns:
        if refusal := column.refusal(getattr(row, column.name)):
            raise TypeError(f"{type(row).__name__}.{column.name} {refusal}")
