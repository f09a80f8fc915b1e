"""The `Row` base class, and the `Table` that the engine derives from each row class."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import starmap
from operator import attrgetter, ne
from typing import Any, ClassVar

import msgspec

from models.errors import BadDeclaration
from models.events.concealing import conceal, mask_repr, masked_fields
from models.events.keys import digest_of, prefix_of
from models.events.normalizing import normalizer
from models.events.personal import personal_fields
from models.projection.columns import CHOICES, Column, column_of, key_text
from models.projection.intervals import interval_in

Key = tuple[Any, ...]

NAME = re.compile(r"[a-z][a-z0-9_]{0,47}")
_MOST_KEY_BYTES = 800  # The longest id's size. Message ids are made from ordering keys, so this can never change.
ONLY_ROW = "only_row"  # The key column of a rollup without `by`. Its value is always true.
NEEDS_AN_OWNER = "must start with `user_id: str`, or with its events' own key as a str"


class OutdatedValue(Exception):
    """A stored value no longer fits its row class, as when a member of an enum was removed."""


class Row(msgspec.Struct, gc=False):
    """Subclass it to declare a table. Each field is a column, and the fields without a default are the primary key.

    The first field names the row's ordering key: `user_id`, the event class's `keyed_by`, or for events without a user
    `item_id`, `aggregate_id` or `event_id`. A fold can take only rows of its event's ordering key.

    Each further key field takes its value from the event's attribute of the same name and type. To compute the value
    instead, add a static method `<field>_of(event, calendar)`. If that returns a list, the fold is called once for each
    distinct value, up to 1,000 times. Only one of a fold's rows may use such a list.

    A column is `NOT NULL` unless its type has `| None`. The types are stored as follows:

    - `str`, `int`, `float` and `bool` become `text`, `bigint`, `double precision` and `boolean`.
    - `date`, `datetime`, `timedelta` and `UUID` become `date`, `timestamptz`, `interval` and `uuid`.
    - `Decimal` and `Money` become `numeric`. A change from 1.5 to 1.50 is written, but keys and `verify` compare by
      value.
    - An `Enum` or `Literal` becomes `text` or `bigint`. Its values must be all text or all whole numbers.
    - `list[str]`, `list[int]` and `list[float]` become arrays, which cannot be part of the key.
    - A `msgspec.Struct`, a dataclass, a union of tagged structs, and any other `list[...]` or `dict[...]` become
      `jsonb`, which cannot be part of the key. The fold gets the value back with its declared types.
    - A plain `dict` becomes `jsonb`, and holds only text keys and JSON values.

    Numbers must be finite, a `datetime` needs a time zone, and a row can have up to `MAX_ROW_BYTES`. A value that its
    column cannot hold parks the key. So does a stored value that the class no longer allows, such as a removed member
    of an enum, until a rebuild replaces it.

    A stored row comes back with its times in UTC and its dicts' keys in another order. The test helpers fail a fold
    that depends on either.

    Attributes:
        table: The table's name. It is required.
        indexes: The indexes to create, each as a tuple of fields: `(("week",), ("item_id", "points"))`.
        unique: Unique indexes, in the same form. A violation rejects the event in an inline projector, and parks the
            key in an async projector.
        bookkeeping_columns: Fields that only the folds need, such as `("stamp",)`. `projections history` leaves out
            their changes.
    """

    table: ClassVar[str]
    indexes: ClassVar[tuple[tuple[str, ...], ...]] = ()
    unique: ClassVar[tuple[tuple[str, ...], ...]] = ()
    bookkeeping_columns: ClassVar[tuple[str, ...]] = ()


@dataclass(eq=False)
class Table:
    """What the engine needs to know about a row class."""

    row: type[Row]
    name: str
    columns: tuple[Column, ...]
    key: tuple[str, ...]
    key_of: Callable[[Any], Key]
    containers: tuple[str, ...]
    indexes: tuple[tuple[str, ...], ...] = ()
    unique: tuple[tuple[str, ...], ...] = ()
    source: "Table | None" = None  # The table that a rollup or a derived table is built on.
    inherits: Callable[[], Iterable[str]] = tuple  # Returns the names of columns that inherit the `Personal` mark.

    def __post_init__(self) -> None:
        mask_repr(self.row, lambda: self.personal)

    def build_on(self, source: "Table") -> None:
        self.source = source
        for cached in ("owner_at", "prefix"):
            vars(self).pop(cached, None)

    @cached_property
    def owner_at(self) -> int | None:
        """The index of the key column that holds the ordering key, or None if a row spans several ordering keys."""
        if (source := self.source) is None:
            return 0
        return self.key.index(source.owner) if source.is_owned and source.owner in self.key else None

    @property
    def is_owned(self) -> bool:
        return self.owner_at is not None

    @property
    def owner(self) -> str:
        return self.key[self.owner_at or 0]

    @cached_property
    def prefix(self) -> str:
        return prefix_of(self.owner) if self.is_owned else f"{self.name}/"

    def ordering_key(self, key: Key) -> str:
        """A row with no owner gets an ordering key made from its own key, shortened if necessary to fit an index."""
        if self.owner_at is not None:
            return f"{self.prefix}{key[self.owner_at]}"
        if len((text := key_text(key)).encode()) > _MOST_KEY_BYTES:
            text = f"{text[:100]}...{digest_of(text).hex()}"
        return self.prefix + text

    def owners_in(self, ordering_keys: Iterable[str]) -> set[str]:
        """The values that the owner column has in the rows of these ordering keys."""
        return {key.removeprefix(self.prefix) for key in ordering_keys if key.startswith(self.prefix)}

    @property
    def personal(self) -> frozenset[str]:
        """The columns that are marked `Personal` or inherit the mark. Not cached, as a later fold can add some."""
        return frozenset([*personal_fields(self.row), *self.inherits()]).intersection(self.row.__struct_fields__)

    def check_key_for(self, follower: str) -> None:
        """Refuse a derived table or a reaction on a personal key, which its dead letters would keep and show."""
        if personal := self.personal.intersection(self.key):
            raise BadDeclaration(
                f"{follower} cannot be built on {self.name}, because {min(personal)} in its key is personal, and dead "
                "letters would keep and show it; group or key the rows by a column that is not personal"
            )

    def shown_key(self, key: Key) -> Key:
        """The key with its personal values masked, for a report."""
        return tuple(masked_fields(dict(zip(self.key, key, strict=True)), self.personal).values())

    def shown_ordering_key(self, key: Key) -> str:
        return self.ordering_key(key if self.is_owned else self.shown_key(key))

    def personal_values(self, *rows: Row | None) -> list[Any]:
        return [getattr(row, name) for name in self.personal for row in rows if row is not None]

    @cached_property
    def checked(self) -> list[Column]:
        return [column for column in self.columns if column.kind.checked]

    @cached_property
    def differs(self) -> Callable[[Row | None, Row | None], bool]:
        """A function that tells whether a new row must be written over the old row. See `Column.differs`."""
        if not (exact := [(one.differs, one.name) for one in self.columns[len(self.key) :] if one.has_decimals]):
            return ne
        return lambda old, new: (
            old != new
            or (old is not None and any(test(getattr(old, name), getattr(new, name)) for test, name in exact))
        )

    @cached_property
    def _copiers(self) -> list[tuple[str, Callable[[Any], Any]]]:
        return [(column.name, copy) for column in self.columns if (copy := column.kind.copy)]

    def copy(self, row: Row) -> Row:
        """Copy a row for user code, which may change it. Raises if the class no longer allows a stored value."""
        twin = msgspec.structs.replace(row)
        for name, copy in self._copiers:
            if (value := getattr(row, name)) is not None:
                try:
                    setattr(twin, name, copy(value))
                except (ValueError, msgspec.MsgspecError) as error:
                    conceal(error, self.personal_values(row))
                    raise OutdatedValue(
                        f"{self.name}.{name} holds a value that {self.row.__name__} does not allow: {error}; "
                        "run `projections rebuild`, or raise the version"
                    ) from None
        return twin

    @cached_property
    def _read_at(self) -> list[tuple[int, Column]]:
        return [(at, column) for at, column in enumerate(self.columns) if column.kind.read]

    def rows_of(self, records: Iterable[Sequence[Any]]) -> Iterator[Row]:
        """Build rows from records that have every column, as psycopg2 returns them."""
        return starmap(self.row, map(self._read, records) if self._read_at else records)

    def _read(self, record: Sequence[Any]) -> list[Any]:
        values = list(record)
        for at, column in self._read_at:
            values[at] = column.read(values[at])
        return values

    @cached_property
    def _normal(self) -> Callable[[Any], Any] | None:
        return normalizer(self.row, stored=True)

    def row_from_json(self, text: str) -> Row:
        """Decode a row that PostgreSQL's `to_jsonb` or msgspec encoded."""
        data: str | bytes = text
        if spans := [column.name for column in self.columns if column.sql_type == "interval"]:
            fields: dict[str, Any] = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
            written = {name: msgspec.json.decode(fields[name]) for name in spans if name in fields}
            data = msgspec.json.encode(fields | {name: one and interval_in(one) for name, one in written.items()})
        row = msgspec.json.decode(data, type=self.row)
        return self._normal(row) if self._normal else row

    def key_from_json(self, parts: Iterable[Any]) -> Key:
        """Decode a key from its JSON values."""
        return tuple(column.from_json(part) for column, part in zip(self.columns, parts, strict=False))


def getter(names: tuple[str, ...]) -> Callable[[Any], Key]:
    get = attrgetter(*names)
    return get if len(names) > 1 else lambda holder: (get(holder),)


@cache
def table_of(row: type[Row]) -> Table:
    if isinstance(of_rollup := vars(row).get("__table__"), Table):
        return of_rollup
    name = getattr(row, "table", None)
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise BadDeclaration(
            f'{row.__name__} needs `table = "name"`, with no annotation: up to 48 lower-case letters, digits and _'
        )
    if row.__struct_config__.frozen or row.__match_args__ != row.__struct_fields__:
        raise BadDeclaration(f"{row.__name__} cannot be frozen or kw_only; put the key's fields first, then the others")
    fields = msgspec.structs.fields(row)
    personal_fields(row)  # A column that cannot be personal is refused at load.
    columns = tuple(_column(row, field) for field in fields)
    key = tuple(field.name for field in fields if field.required)
    if not key:
        raise BadDeclaration(f"{row.__name__} {NEEDS_AN_OWNER}")
    if any(column.nullable or not column.is_single for column in columns[: len(key)]):
        raise BadDeclaration(f"{row.__name__}: the fields without a default are its key, so each needs a single value")
    for index in (*row.indexes, *row.unique):
        if isinstance(index, str) or not set(index) <= set(row.__struct_fields__):
            raise BadDeclaration(f'{row.__name__}: {index!r} is no tuple of its fields; write (("a", "b"), ("c",))')
    if not set(row.bookkeeping_columns) <= set(row.__struct_fields__):
        raise BadDeclaration(f'{row.__name__}: bookkeeping_columns must be a tuple of its fields, such as ("stamp",)')
    containers = tuple(column.name for column in columns if not column.is_single)
    return Table(row, name, columns, key, getter(key), containers, row.indexes, row.unique)


def is_row_class(thing: Any) -> bool:
    return isinstance(thing, type) and issubclass(thing, Row)


def source_of(name: str, row: Any) -> Table:
    """The table of `row`, which is a row class, a rollup or a derived table. `name` starts the error message."""
    if isinstance(table := getattr(row, "table", None), Table):  # A rollup or a derived table.
        return table
    if not is_row_class(row):
        raise BadDeclaration(f"{name}: its second argument must be a subclass of Row, such as ItemProgress")
    return table_of(row)


def _column(row: type[Row], field: msgspec.structs.FieldInfo) -> Column:
    if (column := column_of(field.name, field.type)) is None:
        raise BadDeclaration(f"{row.__name__}.{field.name} cannot be a column; use {CHOICES}")
    default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
    if default is not msgspec.NODEFAULT and not column.holds(default):
        advice = "add `| None` to its type" if default is None else "change its type or its default"
        raise BadDeclaration(f"{row.__name__}.{field.name} cannot hold its default, {default!r}; {advice}")
    return column
