"""Declaring a projector: its policies, and folds whose signatures say which events and rows they need."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from inspect import iscoroutinefunction, isgeneratorfunction, signature
from itertools import compress
from types import NoneType
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from msgspec import Struct
from msgspec.structs import fields

from models.errors import BadDeclaration
from models.events.calendar import Calendar
from models.events.corrections import CORRECTIONS
from models.events.envelope import Event, Id, by_type_name
from models.events.keys import SLOTS, key_fields
from models.events.personal import personal_fields
from models.projection import lineage
from models.projection.columns import Column, alternatives
from models.projection.row import NAME, NEEDS_AN_OWNER, Row, Table, is_row_class, table_of


class Refused(Exception):
    """Raise it in an inline projector's fold to reject the event. Its text is the reason that the sender gets.

    Raise it in a reaction's sender function to say that the receiver will never accept the message.
    """


class Delete(Struct, frozen=True):
    """Return it from a fold to remove rows. A `Delete` that is created but not returned fails the fold.

    Args:
        row: One of the rows that the fold received, or several, as in `Delete(cards)` or `Delete(cards[10:])`.
    """

    row: Row | Iterable[Row]

    def __post_init__(self) -> None:
        DELETES_MADE.get([]).append(self)


DELETES_MADE = ContextVar[list[Delete]]("deletes_made")  # Those that the running fold has created and must return.


@dataclass(frozen=True)
class RetryPolicy:
    """How often a projector retries a failing event before it makes a dead letter of it.

    Args:
        retries: The number of retries after the first failure.
        first_delay: Seconds before the first retry.
        last_delay: Seconds before the last retry. The delays in between grow geometrically.
    """

    retries: int = 3
    first_delay: float = 0.1
    last_delay: float = 5.0

    def __post_init__(self) -> None:
        if self.retries < 0 or not 0 < self.first_delay <= self.last_delay:
            raise BadDeclaration("a RetryPolicy needs retries >= 0 and 0 < first_delay <= last_delay")

    def delay(self, attempts: int) -> float | None:
        """Seconds to wait after this many failed attempts, or None if no retry is left."""
        if attempts > self.retries:
            return None
        share = max(attempts - 1, 0) / max(self.retries - 1, 1)
        return float(self.first_delay * (self.last_delay / self.first_delay) ** share)


@dataclass(frozen=True)
class Fold:
    """A fold function, and what its signature asks for."""

    function: Callable[..., Delete | None]
    tables: tuple[Table, ...]
    takes_calendar: bool
    listed: tuple[bool, ...]  # For each of `tables`, whether the fold takes a list of all the key's rows.
    lists: tuple[Table, ...]  # The tables that it takes as lists.
    singles: tuple[Table, ...]  # The tables of which it takes one row.
    optional: tuple[bool, ...]  # For each of `singles`, whether the fold gets None if the row does not exist.


Function = TypeVar("Function", bound=Callable[..., Delete | None])
_DERIVE = "declare a derived table with @derived (see docs/how-to/derived-tables.md)"
_NUMBERS: dict[str, tuple[Any, str]] = {
    "version": (int, "a whole number"),
    "lanes": (int, "a whole number"),
    "batch_size": (int | None, "a whole number"),
    "poll_interval": (int | float | None, "seconds"),
    "time_limit": (int | float, "seconds"),
}


@dataclass(eq=False)
class Projector:
    """Maintains tables by folding events into their rows. Add folds with `@projector.on`.

    Args:
        name: Identifies the projector in commands and metrics, and names its Celery queue. Names of projectors, tables
            and views start with a letter and have up to 48 lower-case letters, digits and underscores.
        version: Raise it when the same events should now give different rows. The deploy then rebuilds the tables.
        inline: Run the folds in the transaction that appends the events, where they can reject an event.
        strict: What happens to an inline projector's events while it cannot check them. With `True`, the default for an
            inline projector, they wait with their sender. With `"reject"` they are rejected. With either, an event is
            rejected if its key is parked or its fold fails. With `False` it is always accepted, and its key is parked
            if the fold later fails or refuses it.
        time_order: With `True`, each ordering key's events are folded by `occurred_at`, then `aggregate_version`, then
            `event_id`, and a late event refolds the key. The name of a key field, such as `"item_id"`, gives the same
            rows, but a late event refolds only the events with its value of that field. Every row class must then have
            the field in its key, and an event type's folds take single rows or lists, not both. The whole key is still
            refolded after a correction, a merge, a new version, a repair or a retry, when a new event's fold takes a
            list, when a refolded event's fold reads its list, and when a `<field>_of` returns a list.
        lanes: How many workers can fold at once, up to 1,024. An inline projector has one lane.
        batch_size: The most events in one transaction. The default is the setting `BATCH_SIZE`.
        poll_interval: Seconds between checks for a lane that is behind because its wake-up was lost. The default is the
            setting `FLUSH_INTERVAL_SECONDS`.
        retry: How often a failing event is retried before it becomes a dead letter.
        time_limit: Seconds that one event's folds may take before they count as failed.
        views: The SQL views to create, as a dict from a view's name to its `SELECT`.
        view_keys: For each view, the columns that identify a row and are never NULL. The HTTP API needs them to page
            and stream the view.
        shared: The names of the tables and views of which a user's token may read every row, or `True` for all.
    """

    name: str
    _: KW_ONLY
    version: int = 1
    inline: bool = False
    strict: bool | Literal["reject"] | None = None
    time_order: bool | str = False
    lanes: int = 2
    batch_size: int | None = None
    poll_interval: float | None = None
    retry: RetryPolicy = field(default_factory=RetryPolicy)
    time_limit: float = 10.0
    views: Mapping[str, str] = field(default_factory=dict)
    view_keys: Mapping[str, Sequence[str]] = field(default_factory=dict)
    shared: bool | Collection[str] = False
    folds: dict[type[Event], list[Fold]] = field(default_factory=dict, init=False, repr=False)
    tables: list[Table] = field(default_factory=list, init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.views, Mapping):
            raise BadDeclaration(f'projector {self.name}: write views={{"name": "SELECT ..."}}')
        if not isinstance(self.retry, RetryPolicy):
            raise BadDeclaration(f"projector {self.name}: write retry=RetryPolicy(retries=3)")
        for name in (self.name, *self.views):
            check_name(name)
        for option, (kinds, wanted) in _NUMBERS.items():
            if not isinstance(value := getattr(self, option), kinds) or (value is not None and not 0 < value < 2**31):
                raise BadDeclaration(f"projector {self.name}: {option} must be {wanted} above 0, not {value!r}")
        if not isinstance(self.time_order, bool | str):
            raise BadDeclaration(f'projector {self.name}: time_order can be True, or one field, such as "item_id"')
        if self.lanes > SLOTS:
            raise BadDeclaration(f"projector {self.name}: lanes can be {SLOTS} at most")
        if self.strict is None:
            self.strict = bool(self.inline)
        if self.strict not in (False, True, "reject") or (self.strict and not self.inline):
            raise BadDeclaration(f'projector {self.name}: strict can be True or "reject", and needs inline=True')
        if self.inline:
            self.lanes = 1

    @cached_property
    def event_types(self) -> list[str] | None:
        """The names of the event types that it handles. A subclass returns None if it handles every type."""
        return list(by_type_name(self.folds))

    @property
    def columns(self) -> frozenset[str]:
        """The columns of all its tables, each as `table.column`."""
        return frozenset(f"{table.name}.{column.name}" for table in self.tables for column in table.columns)

    @property
    def inputs(self) -> Sequence[Table]:
        return ()

    def owns(self, ordering_key: str) -> bool:
        """Whether its tables can hold rows for an ordering key with this prefix."""
        return any(ordering_key.startswith(table.prefix) for table in self.tables)

    def on(self, function: Function) -> Function:
        """Decorate a `function` to add it as a fold: `def fold(event: AnEvent | Another, row: ARow) -> None`.

        The annotations say which event types the fold handles and which rows it needs. The fold changes the rows in
        place. Several folds for one event type run in the order of their declaration.

        - A parameter `row: ARow` gets the stored row, or a new row with the defaults.
        - A parameter `row: ARow | None` gets `None` if the row does not exist, and creates no row.
        - A parameter `rows: list[ARow]` gets all of the ordering key's rows in that table, sorted by key. Each such
          event costs time in proportion to the number of rows.
        - An optional last parameter `calendar: Calendar` gives study days and local times.
        - To remove rows, return a `Delete`.
        - The fold is not called for an event that lacks an optional field of a row's key.

        A fold must be pure: it uses no clock, random numbers or I/O, because it can run more than once for an event. If
        it raises, exceeds `time_limit` or crashes its worker, the event's key is parked in this projector, and all
        other keys continue.
        """
        event_classes, rest = read_signature(function)
        takes_calendar = rest[-1:] == [Calendar]
        hints = rest[:-1] if takes_calendar else rest
        listed = tuple(get_origin(hint) is list and len(get_args(hint)) == 1 for hint in hints)
        kinds = [get_args(hint) if is_list else alternatives(hint) for hint, is_list in zip(hints, listed, strict=True)]
        rows: list[Any] = [next(filter(lambda kind: kind is not NoneType, own), None) for own in kinds]
        if not rows or not all(map(is_row_class, rows)) or any(len({*own, NoneType}) > 2 for own in kinds):
            raise BadDeclaration(
                f"{function.__name__} must take an event, then rows, then optionally a Calendar; "
                "annotate each row with its subclass of Row, with or without `| None`, or as `list[TheRow]`"
            )
        tables, single = tuple(map(table_of, rows)), [not is_list for is_list in listed]
        optional = tuple(NoneType in own for own in compress(kinds, single))
        lists, singles = tuple(compress(tables, listed)), tuple(compress(tables, single))
        fold = Fold(function, tables, takes_calendar, listed, lists, singles, optional)
        for event_class in event_classes:
            for table in tables:
                self._check_writer(function.__name__, table)
                _check_owner(function.__name__, event_class, table)
            for table in singles:
                _check_key(function.__name__, event_class, table)
            if self.time_order and isinstance(self.time_order, str):
                self._check_parts(self.time_order, fold, event_class)
        for event_class in event_classes:
            self.folds.setdefault(event_class, []).append(fold)
        vars(self).pop("event_types", None)
        self.tables += [table for table in dict.fromkeys(fold.tables) if table not in self.tables]
        lineage.last_declared.update(dict.fromkeys(fold.tables, self))
        for table in fold.tables:
            table.inherits = self._personal_names
        return function

    def _personal_names(self) -> set[str]:
        """The personal fields of its events. Owner columns are left out, because they hold ordering keys."""
        return {name for one in self.folds for name in personal_fields(one)} - {table.owner for table in self.tables}

    def _check_writer(self, fold: str, table: Table) -> None:
        """Refuse a table that another projector writes.

        A projector with the same name is another version of this one. A projector that is not at its module's top level
        is never loaded. Neither is a conflict.
        """
        other = lineage.last_declared.get(table, self)
        if other.name != self.name and (not isinstance(other, Projector) or other._is_at_top_level()):
            raise BadDeclaration(f"{fold}: {not_its_row(self.name, table, other.name)}")

    def _is_at_top_level(self) -> bool:
        modules = (getattr(fold.function, "__globals__", {}) for folds in self.folds.values() for fold in folds)
        return any(value is self for names in modules for value in names.values())

    def _check_parts(self, part: str, fold: Fold, event_class: type[Event]) -> None:
        """With `time_order="field"`, refuse a fold of single rows that could touch two values of the field."""
        start = f'{fold.function.__name__}: {self.name} has time_order="{part}"'
        first = (self.tables or fold.tables)[0].row
        for table in fold.tables:
            if part not in table.key[1:]:
                raise BadDeclaration(
                    f"{start}, so the key of {table.row.__name__} needs {part} after {table.owner}; "
                    "give that row a projector of its own, or declare time_order=True"
                )
            if getattr(table.row, f"{part}_of", None) != getattr(first, f"{part}_of", None):
                raise BadDeclaration(
                    f"{start}, but {first.__name__} and {table.row.__name__} find {part} in different ways; "
                    f"let them share one {part}_of, or declare time_order=True"
                )
        if len({is_list for one in (fold, *self.folds.get(event_class, ())) for is_list in one.listed}) > 1:
            raise BadDeclaration(
                f"{start}, so {event_class.__name__} can take single rows or lists of all rows, but not both; "
                "declare time_order=True"
            )


def not_its_row(projector: str, table: Table, writer: str) -> str:
    return (
        f"{table.row.__name__} is written by {writer}, so no fold of {projector} can take it; "
        f"to look it up or make rows from it, {_DERIVE}. "
        "For a second table with its columns, write a subclass with another `table`"
    )


def check_name(name: str) -> None:
    if not NAME.fullmatch(name):
        raise BadDeclaration(f"{name!r} cannot be a name; use up to 48 lower-case letters, digits and _")


def read_signature(function: Callable[..., Any]) -> tuple[tuple[type[Event], ...], list[Any]]:
    """Return the event types of a fold's first parameter, and the annotations of its other parameters."""
    if isinstance(function, type):
        raise BadDeclaration(f"`on` takes no arguments; annotate the fold's first parameter with {function.__name__}")
    if iscoroutinefunction(function) or isgeneratorfunction(function):
        raise BadDeclaration(f"{function.__name__} must be a plain function, with no async and no yield")
    try:
        hints = get_type_hints(function)
    except NameError as error:
        raise BadDeclaration(f"{function.__name__}: {error}; define or import it above the fold") from None
    first, *rest = [hints.get(name) for name in signature(function).parameters] or [None]
    event_classes = alternatives(first)
    if not all(isinstance(kind, type) and issubclass(kind, Event) for kind in event_classes):
        raise BadDeclaration(f"{function.__name__}: annotate its first parameter with the event types it handles")
    return event_classes, rest


def _check_owner(fold: str, event_class: type[Event], table: Table) -> None:
    event, row = event_class.__name__, table.row.__name__
    if event_class is Event:
        raise BadDeclaration(f"{fold}: name the event types it handles; only a live projector can take any Event")
    if event_class in CORRECTIONS:
        raise BadDeclaration(f"{fold}: corrections apply by themselves; only a live projector can take {event}")
    if table.columns[0] != Column(table.key[0], "text", nullable=False):
        raise BadDeclaration(f"{row} {NEEDS_AN_OWNER}")
    key_field = key_fields(event_class)[0]
    if table.owner != (keyed_by := key_field.name):
        could_be = table.owner in event_class.__struct_fields__ and not event_class.__module__.startswith("models.")
        instead = f', or write `keyed_by = "{table.owner}"` in {event}, with no annotation' if could_be else ""
        raise BadDeclaration(
            f"{fold}: {event} is ordered by {keyed_by}, so it cannot write {row}, which belongs to {table.owner}, "
            f"or look it up. To look it up, {_DERIVE}. "
            f"To write it, start the row's key with {keyed_by} and combine the rows in a view{instead}"
        )
    if Id not in alternatives(key_field.type):
        raise BadDeclaration(f"{event} is ordered by {keyed_by}, so declare it as `{keyed_by}: Id`")


def _check_key(fold: str, event_class: type[Event], table: Table) -> None:
    event, row = event_class.__name__, table.row.__name__
    sent = {one.name: one.type for one in fields(event_class)}
    for column in table.columns[1 : len(table.key)]:
        name = column.name
        if derive := getattr(table.row, f"{name}_of", None):
            if len(signature(derive).parameters) != 2:
                raise BadDeclaration(f"{row}.{name}_of must be a static method that takes (event, calendar)")
        elif not hasattr(event_class, name):
            raise BadDeclaration(
                f"{fold}: {event} has no {name}; give {row} a static {name}_of(event, calendar), "
                f"or give {name} a default if it is not part of the key, or take all the key's rows as list[{row}]"
            )
        elif name in sent and not column.is_found_by(sent[name]):
            raise BadDeclaration(
                f"{fold}: {event}.{name} and {row}.{name} have different types, so the event would not find its row; "
                f"give them one type, or give {row} a static {name}_of(event, calendar) that converts it"
            )
