"""One fold function bound to one event type: finding the rows that it needs, and calling it with them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial, wraps
from itertools import islice, product, repeat
from operator import attrgetter, getitem
from typing import Any, NoReturn, cast

from msgspec.structs import fields

from models.events.calendar import Calendar
from models.events.concealing import conceal
from models.events.envelope import Event
from models.projection.columns import plain, sortable
from models.projection.projector import Delete, Fold
from models.projection.row import Key, Row, Table, getter

MAX_ROWS_PER_EVENT = 1000  # The most calls of one fold for one event, when a `<field>_of` returns a list.
SEVERAL = frozenset({list, tuple, set, frozenset})

KeyFunction = Callable[[Event], Key | list[Key]]


class Rows(dict[Key, Row]):
    """One table's rows as the folds left them. A row is copied from `stored`, or made, when it is first asked for."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.stored: dict[Key, Row] = {}
        self.deleted: set[Key] = set()

    def __missing__(self, key: Key) -> Row:
        stored = None if key in self.deleted else self.stored.get(key)
        row = self[key] = self.table.row(*key) if stored is None else self.table.copy(stored)
        return row

    def existing(self, key: Key) -> Row | None:
        return self[key] if key in self or (key in self.stored and key not in self.deleted) else None

    def remove(self, key: Key) -> None:
        self.pop(key, None)
        self.deleted.add(key)


class ListedRows(Rows):
    """The rows of a table that a fold takes as a list. `stored` must hold every row of the event's ordering key."""

    def __init__(self, table: Table) -> None:
        super().__init__(table)
        self.by_owner: dict[str, set[Key]] | None = None  # Built on first use. It may list deleted rows.

    def __missing__(self, key: Key) -> Row:
        if self.by_owner is not None:
            self.by_owner[key[0]].add(key)
        return super().__missing__(key)

    def of_owner(self, owner: str) -> dict[Key, Row]:
        """One owner's rows, sorted in Python so that neither batching nor the database's collation sets the order."""
        if self.by_owner is None:
            self.by_owner = defaultdict(set)
            for key in (*self.stored, *self):
                self.by_owner[key[0]].add(key)
        keys = sorted(self.by_owner[owner], key=sortable)
        return {key: row for key in keys if (row := self.existing(key)) is not None}


class _WasRead(BaseException):
    """A fold read a `_HiddenList`. It is not an `Exception`, so the fold's own handlers do not catch it."""


class _HiddenList:
    """Replaces a list whose rows were not all loaded. That is safe as long as the fold never reads the list."""

    def _read(self, *_: object) -> NoReturn:
        raise _WasRead

    __getattribute__ = __iter__ = __len__ = __getitem__ = __eq__ = __repr__ = _read


class BoundFold:
    """A fold for one event class, with the rows that it works on. `made` collects each `Delete` that it creates."""

    def __init__(
        self, fold: Fold, event_class: type[Event], rows: Mapping[Table, Rows], calendar: Calendar, made: list[Delete]
    ) -> None:
        self.sources = [(rows[table], _key_function(table, calendar)) for table in fold.singles]
        self._rows = [rows[table] for table in fold.singles]
        self.lists = [cast(ListedRows, rows[table]) for table in fold.lists]
        self.hides_lists = False
        self._function, self._optional, self._listed, self._made = _concealing(fold), fold.optional, fold.listed, made
        self._owner = fold.tables[0].owner
        self._calendar = (calendar,) if fold.takes_calendar else ()
        names = {name for table in fold.singles for name in table.key if not hasattr(table.row, f"{name}_of")}
        names.add(self._owner)
        self.optional_parts = getter(tuple(both)) if (both := names & _optional_fields(event_class)) else None
        self._creates_all = not any(fold.optional) and not self.lists
        # `prepare` sets these: the event that `run` expects, those after it, and the calls that fold them.
        self._expected: Event | None = None
        self._later: Iterator[Event] = iter(())
        self._calls: Iterator[Delete | None] = iter(())

    def applies(self, event: Event) -> bool:
        """An event that lacks part of a row's key has no such row, so the fold is not called."""
        return self.optional_parts is None or None not in self.optional_parts(event)

    def prepare(self, events: list[Event]) -> list[tuple[Table, list[Key]]]:
        """The keys of the single rows that these events take. `run` reuses them if it gets the events in this order."""
        events = list(filter(self.applies, events)) if self.optional_parts else events
        columns: list[list[Any]] = [list(map(key_of, events)) for _, key_of in self.sources]
        if any(list in set(map(type, keys)) for keys in columns):
            columns = [[key for one in keys for key in (one if type(one) is list else [one])] for keys in columns]
        elif self._creates_all:
            handed = [map(rows.__getitem__, keys) for rows, keys in zip(self._rows, columns, strict=True)]
            self._calls = map(self._function, events, *handed, *map(repeat, self._calendar))
            self._later = iter(events)
            self._expected = next(self._later, None)
        return [(rows.table, keys) for rows, keys in zip(self._rows, columns, strict=True)]

    def run(self, event: Event) -> None:
        if event is self._expected:
            self._expected = None  # A failure can leave the iterators out of step, so none is used after it.
            if (outcome := next(self._calls)) is not None or self._made:
                self._delete(outcome, cast(list[Key], [key_of(event) for _, key_of in self.sources]))
            self._expected = next(self._later, None)
            return None
        if self.optional_parts is not None and None in self.optional_parts(event):
            return None
        if not self._creates_all:
            return self._run_for_each(event)
        keys: list[Any] = []
        for _, key_of in self.sources:
            if type(key := key_of(event)) is list:
                return self._run_for_each(event)
            keys.append(key)
        outcome = self._function(event, *map(getitem, self._rows, keys), *self._calendar)
        if outcome is not None or self._made:
            self._delete(outcome, keys)

    def _run_for_each(self, event: Event) -> None:
        """Handle lists of keys, optional rows and lists of rows. `run` is the fast path for a fold with none."""
        found = [key_of(event) for _, key_of in self.sources]
        if sum(type(keys) is list for keys in found) > 1:
            raise TypeError(f"two rows of {self._function.__name__} have a list of keys; give each a fold of its own")
        for keys in product(*(keys if isinstance(keys, list) else [keys] for keys in found)):
            wanted = zip(self._rows, keys, self._optional, strict=True)
            handed = [rows.existing(key) if optional else rows[key] for rows, key, optional in wanted]
            if self.lists:
                self._call_with_lists(event, handed, keys)
            elif (outcome := self._function(event, *handed, *self._calendar)) is not None or self._made:
                self._delete(outcome, keys)

    def _call_with_lists(self, event: Event, singles: list[Row | None], keys: Sequence[Key]) -> None:
        owned = [rows.of_owner(getattr(event, self._owner)) for rows in self.lists]
        lists: list[Any] = [_HiddenList() if self.hides_lists else list(own.values()) for own in owned]
        next_list, next_single = iter(lists).__next__, iter(singles).__next__
        handed = [next_list() if is_list else next_single() for is_list in self._listed]
        try:
            outcome = self._function(event, *handed, *self._calendar)
            if self.hides_lists and isinstance(outcome, Delete) and id(outcome.row) in map(id, lists):
                self._made.clear()
                outcome = Delete(owned[list(map(id, lists)).index(id(outcome.row))].values())
            if outcome is not None or self._made:
                self._delete(outcome, keys, owned)
            elif not self.hides_lists and list(map(len, lists)) != list(map(len, owned)):
                raise TypeError(
                    f"{self._function.__name__} changed the length of its list, which adds and removes no row; "
                    "to remove rows, write `return Delete(rows)`"
                )
        except _WasRead:
            raise LookupError(f"{self._function.__name__} needs all the key's rows") from None

    def _delete(self, outcome: object, keys: Sequence[Key], owned: Sequence[dict[Key, Row]] = ()) -> None:
        name, made = self._function.__name__, self._made
        if made and made[-1] is outcome:
            made.pop()
        if made:
            raise TypeError(
                f"{name} made a Delete and did not return it, which removes nothing; "
                "write `return Delete(row)`, or for several rows `return Delete(rows)`, and make no other Delete"
            )
        if isinstance(outcome, Delete):
            for rows, key in zip(self._rows, keys, strict=True):
                if rows.get(key) is outcome.row:
                    return rows.remove(key)
            places = {id(rows.get(key)): (rows, key) for rows, key in zip(self._rows, keys, strict=True)}
            for rows, own in zip(self.lists, owned, strict=True):
                places |= {id(row): (rows, key) for key, row in own.items()}
            named = list(outcome.row) if isinstance(outcome.row, Iterable) else [outcome.row]
            if all(id(row) in places for row in named):
                for rows, key in (places[id(row)] for row in named):
                    rows.remove(key)
                return None
        raise TypeError(f"{name} must return None, or Delete of one or more rows that it was handed")


@cache
def _concealing(fold: Fold) -> Callable[..., Delete | None]:
    """Wrap a fold that takes personal columns, so that its errors quote neither their old nor their new values."""
    function, handed = fold.function, enumerate(fold.tables, 1)
    if not (readers := [(at, attrgetter(*table.personal)) for at, table in handed if table.personal]):
        return function

    def values_in(arguments: Sequence[Any]) -> list[Any]:
        found: list[Any] = []
        for at, read in readers:
            if issubclass(type(rows := arguments[at]), Row):
                found.append(read(rows))
            elif type(rows) is list:
                found += map(read, rows)
        return found

    @wraps(function)
    def call(*arguments: Any) -> Delete | None:
        before = values_in(arguments)
        try:
            return function(*arguments)
        except Exception as error:
            conceal(error, before)
            with suppress(AttributeError):  # The fold may have put something other than a row in a list.
                conceal(error, values_in(arguments))
            raise

    return call


@cache
def _optional_fields(event_class: type[Event]) -> set[str]:
    return {field.name for field in fields(event_class) if field.default is None}


def _key_function(table: Table, calendar: Calendar) -> KeyFunction:
    derived = [getattr(table.row, f"{name}_of", None) for name in table.key[1:]]
    if not any(derived):
        return getter(table.key)
    owner = attrgetter(table.owner)
    if len(derived) == 1 and (only := derived[0]):
        return lambda event: (
            _expand_key(table, (owner(event), part))
            if type(part := only(event, calendar)) in SEVERAL
            else (owner(event), part)
        )
    parts: list[Callable[[Event], Any]] = [
        partial(_derive, derive, calendar) if derive else attrgetter(name)
        for name, derive in zip(table.key[1:], derived, strict=True)
    ]

    def key_of(event: Event) -> Key | list[Key]:
        key = owner(event), *[part(event) for part in parts]
        return key if SEVERAL.isdisjoint(map(type, key)) else _expand_key(table, key)

    return key_of


def _expand_key(table: Table, key: Key) -> list[Key]:
    """Every distinct combination of the key parts' values. Sets are sorted, as their order differs by process."""
    parts = (sorted(part, key=plain) if isinstance(part, set | frozenset) else part for part in key)
    choices = (dict.fromkeys(part) if type(part) in SEVERAL else [part] for part in parts)
    if len(keys := list(islice(product(*choices), MAX_ROWS_PER_EVENT + 1))) > MAX_ROWS_PER_EVENT:
        raise ValueError(f"the event names more than {MAX_ROWS_PER_EVENT:,} rows of {table.name}, which is the limit")
    return keys


def _derive(derive: Callable[[Event, Calendar], Any], calendar: Calendar, event: Event) -> Any:
    return derive(event, calendar)
