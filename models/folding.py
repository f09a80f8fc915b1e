"""Folding events onto rows in memory. Lanes, refolds and the test helpers all fold with this."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from operator import attrgetter
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

from models.calendar import Calendar
from models.event import Event
from models.keys import PREFIXES
from models.learning import LEARNING_EVENTS
from models.parsing import decoder_of
from models.projector import Delete, Fold, Projector
from models.row import Key, Row, Table, getter

State = dict[Table, dict[Key, Row]]  # All the rows of one ordering key. Empty tables are left out.


class Entry(Struct, gc=False):
    """An event as the journal holds it."""

    position: int
    ordering_key: str
    event_type: str
    text: str


class Change(Struct, gc=False):
    """A row before and after; None where it does not exist."""

    table: Table
    key: Key
    before: Row | None
    after: Row | None

    @property
    def ordering_key(self) -> str:
        return self.table.ordering_key(self.key)

    def columns(self) -> list[tuple[str, Any, Any]]:
        """Each column that differs, with its value before and after. A row that does not exist has its defaults."""
        before, after = (astuple(row or self.table.row(*self.key)) for row in (self.before, self.after))
        names = self.table.row.__struct_fields__
        return [(name, old, new) for name, old, new in zip(names, before, after, strict=True) if old != new]


class NotItsRow(Exception):
    """A fold reached for a row of another ordering key, which another lane may be writing."""


class Rows(dict[Key, Row]):
    """One table's rows as the folds left them. `stored` stays as it was loaded."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.stored: dict[Key, Row] = {}
        self.deleted: set[Key] = set()

    def __missing__(self, key: Key) -> Row:
        stored = None if key in self.deleted else self.stored.get(key)
        row = self[key] = self.table.row(*key) if stored is None else self.table.copy(stored)
        return row

    def delete(self, key: Key) -> None:
        del self[key]
        self.deleted.add(key)

    def saved(self, key: Key) -> Callable[[], None]:
        """A function that puts the row back as it is now."""
        row, deleted = self.table.copy(self[key]) if key in self else None, key in self.deleted

        def restore() -> None:
            self.pop(key, None)
            self.update({} if row is None else {key: row})
            (self.deleted.add if deleted else self.deleted.discard)(key)

        return restore


class _Step:
    """One fold for one event type, bound to the rows in hand."""

    def __init__(self, fold: Fold, event_class: type[Event], rows: Mapping[Table, Rows], calendar: Calendar) -> None:
        self.sources = [(rows[table], _key_function(table, calendar)) for table in fold.tables]
        self.function = fold.function
        self.calendar = (calendar,) if fold.takes_calendar else ()
        optional = _optional_fields(event_class)
        names = {name for table in fold.tables for name in table.key if not hasattr(table.row, f"{name}_of")}
        self.needs = getter(tuple(names & optional)) if names & optional else None

    def applies(self, event: Event) -> bool:
        """An event that lacks part of a row's key has no such row, so the fold is not called."""
        return self.needs is None or None not in self.needs(event)

    def run(self, event: Event) -> None:
        if self.needs is not None and None in self.needs(event):
            return
        handed = []
        for rows, key_of in self.sources:
            handed.append(rows[key_of(event)])
        if (outcome := self.function(event, *handed, *self.calendar)) is not None:
            self._delete(outcome, event)

    def _delete(self, outcome: Delete, event: Event) -> None:
        for rows, key_of in self.sources:
            if isinstance(outcome, Delete) and rows[key_of(event)] is outcome.row:
                return rows.delete(key_of(event))
        raise TypeError(f"{self.function.__name__} must return None, or Delete of a row that it was handed")


def _optional_fields(event_class: type[Event]) -> set[str]:
    return {field.name for field, _ in decoder_of(event_class).readers if field.default is None}


def _key_function(table: Table, calendar: Calendar) -> Callable[[Event], Key]:
    derived = [getattr(table.row, f"{name}_of", None) for name in table.key[1:]]
    if not any(derived):
        return getter(table.key)
    owner = attrgetter(table.owner)
    if len(derived) == 1 and (only := derived[0]):
        return lambda event: (owner(event), only(event, calendar))
    parts: list[Callable[[Event], Any]] = [
        partial(_derive, derive, calendar) if derive else attrgetter(name)
        for name, derive in zip(table.key[1:], derived, strict=True)
    ]
    return lambda event: (owner(event), *[part(event) for part in parts])


def _derive(derive: Callable[[Event, Calendar], Any], calendar: Calendar, event: Event) -> Any:
    return derive(event, calendar)


class Folding:
    def __init__(self, projector: Projector, calendar: Calendar) -> None:
        self.rows = {table: Rows(table) for table in projector.tables}
        self._steps = {
            event_class: [_Step(fold, event_class, self.rows, calendar) for fold in folds]
            for event_class, folds in projector.folds.items()
        }
        self._decoders = {event_class.__name__: decoder_of(event_class) for event_class in projector.folds}
        # Only a message of an outside type can be keyed by a field that its class does not declare.
        self._owners = {kind: folds[0].tables[0].owner for kind, folds in projector.folds.items()}
        self._outside = projector.folds.keys() - LEARNING_EVENTS.keys()

    def decode(self, entry: Entry) -> Event:
        event = self._decoders[entry.event_type](entry.text)
        if self._outside and type(event) in self._outside:
            field = self._owners[type(event)]
            if (owner := getattr(event, field)) is not None and PREFIXES[field] + owner != entry.ordering_key:
                raise NotItsRow(f"the event is ordered by {entry.ordering_key!a}, so it cannot write rows of {field}")
        return event

    def keys(self, events: Iterable[Event]) -> dict[Table, set[Key]]:
        """The rows that these events touch."""
        by_class: dict[type[Event], list[Event]] = {event_class: [] for event_class in self._steps}
        for event in events:
            by_class[type(event)].append(event)
        keys: dict[Table, set[Key]] = {table: set() for table in self.rows}
        for event_class, alike in by_class.items():
            for step in self._steps[event_class]:
                for rows, key_of in step.sources:
                    keys[rows.table].update(map(key_of, filter(step.applies, alike) if step.needs else alike))
        return keys

    def apply(self, event: Event) -> None:
        for step in self._steps[type(event)]:
            step.run(event)

    def apply_or_undo(self, event: Event) -> None:
        """Slower than `apply`, but a fold that raises leaves no trace."""
        undo = [self.rows[table].saved(key) for table, keys in self.keys([event]).items() for key in keys]
        try:
            self.apply(event)
        except BaseException:
            for restore in undo:
                restore()
            raise

    def reset(self) -> None:
        for rows in self.rows.values():
            rows.clear()
            rows.deleted.clear()

    def changes(self) -> Iterator[Change]:
        """How the rows that were touched differ from the stored ones."""
        for table, rows in self.rows.items():
            for key, row in rows.items():
                if (before := rows.stored.get(key)) != row:
                    yield Change(table, key, before, row)
            for key in rows.deleted.intersection(rows.stored).difference(rows):
                yield Change(table, key, rows.stored[key], None)

    def take(self) -> State:
        """Hand over the rows and start empty."""
        state = {table: dict(rows) for table, rows in self.rows.items() if rows}
        self.reset()
        return state

    def put(self, state: State) -> None:
        for table, rows in state.items():
            self.rows[table].update(rows)


def differences(stored: State, folded: State) -> Iterator[Change]:
    """The changes that would turn one state into the other."""
    for table in {**stored, **folded}:
        before, after = stored.get(table, {}), folded.get(table, {})
        yield from (Change(table, key, before.get(key), row) for key, row in after.items() if before.get(key) != row)
        yield from (Change(table, key, row, None) for key, row in before.items() if key not in after)


def time_order(event: Event) -> str:
    """What a projector that asks for time order has its events sorted by: time, then version, then id."""
    instant, event_id = event.time_stamp.split(" ", 1)
    return f"{instant} {event.aggregate_version or 0:010} {event_id}"
