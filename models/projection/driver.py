"""The fold driver. Lanes, inline folds, refolds, history and the test helpers all apply events through it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain, groupby
from math import inf
from shlex import quote
from typing import Any

from msgspec import inspect, structs

from models.events.calendar import Calendar
from models.events.codec import Codec
from models.events.concealing import conceal
from models.events.corrections import as_merged
from models.events.envelope import Event
from models.events.keys import user_of
from models.events.message import Entry
from models.events.sameness import without_duplicates
from models.projection.binding import BoundFold, ListedRows, Rows
from models.projection.changes import Change
from models.projection.projector import DELETES_MADE, Delete, Projector
from models.projection.row import Key, Table

Decoded = tuple[Entry, Event]
SharedEvents = dict[tuple[type[Event], tuple[str, str]], dict[int, Decoded]]  # By class and owner, then by position.

_SCALARS = (
    *(inspect.StrType, inspect.IntType, inspect.FloatType, inspect.BoolType, inspect.NoneType),
    *(inspect.DateTimeType, inspect.DateType, inspect.LiteralType, inspect.EnumType),
    *(inspect.DecimalType, inspect.UUIDType, inspect.TimeDeltaType),
)


class TimedOut(BaseException):
    """Raised into a fold that overruns. It is not an `Exception`, so the fold's own handlers do not catch it."""

    def __str__(self) -> str:
        return super().__str__() or "the fold ran past its time limit"


class StoredUnderAnotherKey(Exception):
    """The event was stored before its class had this key. Its rows cannot be written: another lane may hold them."""

    def __init__(self, entry: Entry, key: str) -> None:
        super().__init__(
            f"the event is stored under {entry.ordering_key!a}, but its class now keys it by {key!a}; "
            f"run `projections events reread --type {quote(entry.event_type)}` to move it"
        )


def _raise(_entry: Entry, error: BaseException) -> None:
    raise error


@cache
def _is_immutable(event_class: type[Event]) -> bool:
    def of(kind: Any) -> bool:
        if isinstance(kind, inspect.Metadata | inspect.VarTupleType):
            return of(kind.type if isinstance(kind, inspect.Metadata) else kind.item_type)
        return all(map(of, kind.types)) if isinstance(kind, inspect.UnionType) else isinstance(kind, _SCALARS)

    kinds = (inspect.type_info(field.type) for field in structs.fields(event_class))
    return event_class.__struct_config__.frozen and all(map(of, kinds))


class Driver:
    """Folds events onto `rows`, in memory. When an event fails, its key's later events are skipped.

    `on_failure` is called with the failed event. `before_each` is called with an event's position before the
    projector's code runs on that event, or with None before that code runs on many events at once.
    """

    def __init__(
        self,
        projector: Projector,
        calendar: Calendar,
        on_failure: Callable[[Entry, BaseException], object] = _raise,
        before_each: Callable[[int | None], object] = lambda _: None,
    ) -> None:
        self._listed = {table: ListedRows(table) for fold in chain(*projector.folds.values()) for table in fold.lists}
        self.rows: dict[Table, Rows] = {table: Rows(table) for table in projector.tables} | self._listed
        self._deletes: list[Delete] = []
        self._on_failure, self._before_each = on_failure, before_each
        self._time_order = projector.time_order
        self._codec = Codec(projector.folds)
        firsts = {kind: folds[0].tables[0] for kind, folds in projector.folds.items()}
        self._owners = {kind: (table.owner, table.prefix) for kind, table in firsts.items()}
        self._folds = {
            kind: [BoundFold(fold, kind, self.rows, calendar, self._deletes) for fold in folds]
            for kind, folds in projector.folds.items()
        }
        self._failed_at: dict[str, int] = {}

    def decode(self, entries: Iterable[Entry], shared: SharedEvents | None = None) -> Iterator[Decoded]:
        """Decode entries. `shared` caches the events for other projectors, unless a fold could mutate them."""
        decode, owners = self._codec.decode, self._owners
        kept = {
            name: shared.setdefault((kind, owners[kind]), {})
            for name, kind in self._codec.classes.items()
            if shared is not None and _is_immutable(kind)
        }
        for entry in entries:
            if (alike := kept.get(entry.event_type)) and (pair := alike.get(entry.position)):
                yield pair
                continue
            try:
                event = decode(entry.event_type, entry.text)
                field, prefix = owners[type(event)]
                if (owner := getattr(event, field)) is not None and prefix + owner != entry.ordering_key:
                    if field != "user_id" or user_of(entry.ordering_key) is None:
                        raise StoredUnderAnotherKey(entry, prefix + owner)
                    event = as_merged(event, entry.ordering_key)
            except Exception as error:
                self.fail(entry, error)
            else:
                pair = entry, event
                if alike is not None:
                    alike[entry.position] = pair
                yield pair

    def in_fold_order(self, decoded: Iterable[Decoded]) -> Iterable[Decoded]:
        """Sort each key's events if the projector asks for time order. Each key's events must be adjacent."""
        if not self._time_order:
            return decoded
        by_key = groupby(decoded, lambda pair: pair[0].ordering_key)
        return (pair for _, own in by_key for pair in sorted(own, key=lambda pair: time_order(pair[1])))

    def keys(self, decoded: Sequence[Decoded], *, singly: bool = False) -> dict[Table, set[Key]]:
        """The keys of the single rows that these events need. A `<field>_of` that raises fails its event."""
        if not singly:
            self._before_each(None)
            with suppress(Exception, TimedOut):
                return self._keys([event for _, event in decoded])
        for entry, event in filter(self._precedes_failure, decoded):
            self._before_each(entry.position)
            try:
                self._keys([event])
            except (Exception, TimedOut) as error:
                self.fail(entry, error)
        self._before_each(None)
        return self._keys([event for _, event in filter(self._precedes_failure, decoded)])

    def lists(self, decoded: Iterable[Decoded]) -> dict[Table, set[str]]:
        """For each table, the ordering keys whose rows these events' folds take as a list."""
        found = defaultdict[Table, set[str]](set)
        for entry, event in decoded if self._listed else ():
            for fold in self._folds[type(event)]:
                for rows in fold.lists:
                    found[rows.table].add(entry.ordering_key)
        return found

    def touched(self, decoded: Sequence[Decoded]) -> dict[Table, set[Key]]:
        """The rows that these events can change if they are applied next."""
        keys = self.keys(decoded)
        for table, ordering_keys in self.lists(decoded).items():
            keys[table].update(*map(self._listed[table].of_owner, table.owners_in(ordering_keys)))
        return keys

    def hide_lists(self) -> None:
        """Fail any event whose fold reads a list of rows. Call this when only some of a key's rows are loaded."""
        for fold in chain(*self._folds.values()):
            fold.hides_lists = bool(fold.lists)

    def apply(self, decoded: Iterable[Decoded]) -> set[str]:
        """Fold the events, and return the ordering keys that failed. Their half-changed rows are discarded."""
        folds, before_each, failed_at, broken = self._folds, self._before_each, self._failed_at, set[str]()
        outer = DELETES_MADE.set(self._deletes)
        try:
            for entry, event in decoded:
                if failed_at and (entry.ordering_key in broken or not self._precedes_failure((entry, event))):
                    continue
                before_each(entry.position)
                try:
                    for fold in folds[type(event)]:
                        fold.run(event)
                except (Exception, TimedOut) as error:
                    self._deletes.clear()
                    broken.add(entry.ordering_key)
                    self.fail(entry, error)
        finally:
            DELETES_MADE.reset(outer)
        self._drop_rows(broken)
        return broken

    def changes(self) -> Iterator[Change]:
        """How the rows that were touched differ from the stored ones."""
        for table, rows in self.rows.items():
            differs = table.differs
            for key, row in rows.items():
                if differs(before := rows.stored.get(key), row):
                    yield Change(table, key, before, row)
            for key in rows.deleted.intersection(rows.stored).difference(rows):
                yield Change(table, key, rows.stored[key], None)

    def forget(self, ordering_keys: Collection[str]) -> None:
        """Undo everything that was folded for these keys, and their failures. After that, `stored` may be changed."""
        self._drop_rows(ordering_keys)
        for rows in self._listed.values():
            rows.by_owner = None
        for key in ordering_keys:
            self._failed_at.pop(key, None)

    def _drop_rows(self, ordering_keys: Collection[str]) -> None:
        for table, rows in self.rows.items() if ordering_keys else ():
            owners = table.owners_in(ordering_keys)
            for key in [key for key in (*rows, *rows.deleted) if key[0] in owners]:
                rows.pop(key, None)
                rows.deleted.discard(key)

    def _keys(self, events: Iterable[Event]) -> dict[Table, set[Key]]:
        by_class: dict[type[Event], list[Event]] = defaultdict(list)
        for event in events:
            by_class[type(event)].append(event)
        keys: dict[Table, set[Key]] = {table: set() for table in self.rows}
        for event_class, alike in by_class.items():
            for fold in self._folds[event_class]:
                for table, found in fold.prepare(alike):
                    keys[table].update(found)
        return keys

    def _precedes_failure(self, pair: Decoded) -> bool:
        return pair[0].position < self._failed_at.get(pair[0].ordering_key, inf)

    def fail(self, entry: Entry, error: BaseException) -> None:
        if entry.position < self._failed_at.get(entry.ordering_key, inf):
            self._failed_at[entry.ordering_key] = entry.position
            conceal(error, self._codec.personal_values(entry.event_type, entry.text))
            self._on_failure(entry, error)


def counted(projector: Projector, entries: Iterable[Entry], keys: Container[str]) -> Iterator[Entry]:
    """Drop repeated event ids within `keys`. A strict projector without time order keeps ties in arrival order."""
    break_ties = bool(projector.time_order) or not projector.strict
    return without_duplicates(Codec(projector.folds), entries, keys, break_ties=break_ties)


def time_order(event: Event) -> str:
    """The sort key for a projector that asks for time order: time, then version, then id."""
    instant, event_id = event.time_stamp.split(" ", 1)
    return f"{instant} {event.aggregate_version or 0:010} {event_id}"
