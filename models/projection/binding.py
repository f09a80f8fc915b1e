"""One fold function bound to one event type: finding the rows that it needs, and calling it with them."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from itertools import islice, product
from operator import attrgetter, getitem
from typing import Any

from msgspec.structs import fields

from models.events.calendar import Calendar
from models.events.envelope import Event
from models.projection.projector import Delete, Fold
from models.projection.row import Key, Row, Table, getter

MAX_ROWS_PER_EVENT = 1000  # For one fold, where a `<field>_of` gives a list.
_SEVERAL = frozenset({list, tuple, set, frozenset})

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


class BoundFold:
    def __init__(self, fold: Fold, event_class: type[Event], rows: Mapping[Table, Rows], calendar: Calendar) -> None:
        self.sources = [(rows[table], _key_function(table, calendar)) for table in fold.tables]
        self._rows = [rows[table] for table in fold.tables]
        self._function, self._optional = fold.function, fold.optional
        self._calendar = (calendar,) if fold.takes_calendar else ()
        names = {name for table in fold.tables for name in table.key if not hasattr(table.row, f"{name}_of")}
        self.optional_parts = getter(tuple(both)) if (both := names & _optional_fields(event_class)) else None
        self._creates_all = not any(fold.optional)

    def applies(self, event: Event) -> bool:
        """An event that lacks part of a row's key has no such row, so the fold is not called."""
        return self.optional_parts is None or None not in self.optional_parts(event)

    def run(self, event: Event) -> None:
        if self.optional_parts is not None and None in self.optional_parts(event):
            return None
        if not self._creates_all:
            return self._run_for_each(event)
        keys: list[Any] = []
        for _, key_of in self.sources:
            if type(key := key_of(event)) is list:
                return self._run_for_each(event)
            keys.append(key)
        if (outcome := self._function(event, *map(getitem, self._rows, keys), *self._calendar)) is not None:
            self._delete(outcome, keys)

    def _run_for_each(self, event: Event) -> None:
        """The general case, of which `run` does the usual one faster."""
        found = [key_of(event) for _, key_of in self.sources]
        if sum(type(keys) is list for keys in found) > 1:
            raise TypeError(f"two rows of {self._function.__name__} have a list of keys; give each a fold of its own")
        for keys in product(*(keys if isinstance(keys, list) else [keys] for keys in found)):
            wanted = zip(self._rows, keys, self._optional, strict=True)
            handed = [rows.existing(key) if optional else rows[key] for rows, key, optional in wanted]
            if (outcome := self._function(event, *handed, *self._calendar)) is not None:
                self._delete(outcome, list(keys))

    def _delete(self, outcome: Delete, keys: list[Key]) -> None:
        for rows, key in zip(self._rows, keys, strict=True):
            if isinstance(outcome, Delete) and rows.get(key) is outcome.row:
                rows.pop(key, None)
                return rows.deleted.add(key)
        raise TypeError(f"{self._function.__name__} must return None, or Delete of a row that it was handed")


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
            _spread(table, (owner(event), part))
            if type(part := only(event, calendar)) in _SEVERAL
            else (owner(event), part)
        )
    parts: list[Callable[[Event], Any]] = [
        partial(_derive, derive, calendar) if derive else attrgetter(name)
        for name, derive in zip(table.key[1:], derived, strict=True)
    ]

    def key_of(event: Event) -> Key | list[Key]:
        key = owner(event), *[part(event) for part in parts]
        return key if _SEVERAL.isdisjoint(map(type, key)) else _spread(table, key)

    return key_of


def _spread(table: Table, key: Key) -> list[Key]:
    """Every combination of the parts' values, each once. A set is sorted, since its own order differs by process."""
    choices = (
        sorted(part) if isinstance(part, set | frozenset) else dict.fromkeys(part) if type(part) in _SEVERAL else [part]
        for part in key
    )
    if len(keys := list(islice(product(*choices), MAX_ROWS_PER_EVENT + 1))) > MAX_ROWS_PER_EVENT:
        raise ValueError(f"the event names more than {MAX_ROWS_PER_EVENT:,} rows of {table.name}, which is the limit")
    return keys


def _derive(derive: Callable[[Event, Calendar], Any], calendar: Calendar, event: Event) -> Any:
    return derive(event, calendar)
