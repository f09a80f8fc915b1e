"""Rows: what a projector keeps. A row class is also the declaration of its table."""

import copy
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from functools import cache, cached_property
from operator import attrgetter
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Union, get_args, get_origin

import msgspec

from models.errors import BadDeclaration
from models.events.keys import prefix_of

Key = tuple[Any, ...]

NAME = re.compile(r"[a-z][a-z0-9_]{0,47}")
SQL_TYPES: dict[Any, str] = {
    str: "text",
    int: "bigint",
    float: "double precision",
    Decimal: "numeric",
    bool: "boolean",
    datetime: "timestamptz",
    date: "date",
    list[str]: "text[]",
    list[int]: "bigint[]",
    dict: "jsonb",
}
NEEDS_AN_OWNER = "must start with `user_id: str`, or with its events' own key as a str"
PYTHON_TYPES = {sql_type: kind for kind, sql_type in SQL_TYPES.items()}


class Row(msgspec.Struct, gc=False):
    """The fields without a default are the key, and the first of them says whose row it is: usually `user_id`.

    A key's value is the event's field of the same name, or else what the static method `<field>_of(event, calendar)`
    returns, which can be a list for several rows. A row exists once a fold has been handed it.
    """

    table: ClassVar[str]
    indexes: ClassVar[tuple[tuple[str, ...], ...]] = ()
    unique: ClassVar[tuple[tuple[str, ...], ...]] = ()
    bookkeeping_columns: ClassVar[tuple[str, ...]] = ()  # `history` does not show their changes.


@dataclass(frozen=True)
class Column:
    name: str
    sql_type: str
    nullable: bool

    def holds(self, value: Any) -> bool:
        """Whether PostgreSQL would take the value, and give it back unchanged."""
        return self.nullable if value is None else _holds(self.sql_type, value)

    def __str__(self) -> str:
        return self.sql_type if self.nullable else f"{self.sql_type} NOT NULL"


def _holds(sql_type: str, value: Any) -> bool:
    match value:
        case list():
            return sql_type.endswith("[]") and all(_holds(sql_type[:-2], item) for item in value)
        case dict():
            return sql_type == "jsonb" and msgspec.json.decode(msgspec.json.encode(value)) == value
        case bool():
            return sql_type == "boolean"
        case int():
            return sql_type == "double precision" or (sql_type == "bigint" and -(2**63) <= value < 2**63)
        case float():
            return sql_type == "double precision" and math.isfinite(value)
        case Decimal():
            return sql_type == "numeric" and value.is_finite()
        case datetime():
            return sql_type == "timestamptz" and value.tzinfo is not None
        case date():
            return sql_type == "date"
    return isinstance(value, str) and sql_type == "text" and "\0" not in value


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
    source: "Table | None" = None  # That of a rollup or a derived table.

    def build_on(self, source: "Table") -> None:
        self.source = source
        for cached in ("owner_at", "prefix"):
            vars(self).pop(cached, None)

    @cached_property
    def owner_at(self) -> int | None:
        """Which part of the key holds the ordering key of the events behind a row. None if a row spans several."""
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
        """A row that has no owner stands for itself."""
        return f"{self.prefix}{msgspec.json.encode(key).decode() if self.owner_at is None else key[self.owner_at]}"

    def owners_in(self, ordering_keys: Iterable[str]) -> set[str]:
        """The values that the owner column has in the rows of these ordering keys."""
        return {key.removeprefix(self.prefix) for key in ordering_keys if key.startswith(self.prefix)}

    def copy(self, row: Row) -> Row:
        twin = msgspec.structs.replace(row)
        for name in self.containers:
            value = getattr(row, name)
            setattr(twin, name, value[:] if type(value) is list else _deep_copy(value))
        return twin


def _deep_copy(document: Any) -> Any:
    flat = type(document) is dict and {dict, list}.isdisjoint(map(type, document.values()))
    return document.copy() if flat else copy.deepcopy(document)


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
    columns = tuple(_column(row, field) for field in fields)
    key = tuple(field.name for field in fields if field.required)
    if not key:
        raise BadDeclaration(f"{row.__name__} {NEEDS_AN_OWNER}")
    if any(column.nullable or column.sql_type.endswith(("]", "jsonb")) for column in columns[: len(key)]):
        raise BadDeclaration(f"{row.__name__}: the fields without a default are its key, so each needs a single value")
    for index in (*row.indexes, *row.unique):
        if isinstance(index, str) or not set(index) <= set(row.__struct_fields__):
            raise BadDeclaration(f'{row.__name__}: {index!r} is no tuple of its fields; write (("a", "b"), ("c",))')
    if not set(row.bookkeeping_columns) <= set(row.__struct_fields__):
        raise BadDeclaration(f'{row.__name__}: bookkeeping_columns must be a tuple of its fields, such as ("stamp",)')
    containers = tuple(column.name for column in columns if column.sql_type.endswith(("]", "jsonb")))
    return Table(row, name, columns, key, getter(key), containers, row.indexes, row.unique)


def is_row_class(thing: Any) -> bool:
    return isinstance(thing, type) and issubclass(thing, Row)


def source_of(name: str, row: Any) -> Table:
    """The table that the rollup or reaction of this name is declared on."""
    if isinstance(table := getattr(row, "table", None), Table):  # A rollup or a derived table.
        return table
    if not is_row_class(row):
        raise BadDeclaration(f"{name}: its second argument must be a subclass of Row, such as ItemProgress")
    return table_of(row)


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """The members of a union, or the type itself."""
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _column(row: type[Row], field: msgspec.structs.FieldInfo) -> Column:
    kinds = [get_args(kind)[0] if get_origin(kind) is Annotated else kind for kind in alternatives(field.type)]
    stored = [dict if get_origin(kind) is dict else kind for kind in kinds if kind is not NoneType]
    if len(stored) != 1 or stored[0] not in SQL_TYPES:
        raise BadDeclaration(
            f"{row.__name__}.{field.name} cannot be a column; use str, int, float, Decimal, bool, datetime, date, "
            "list[str], list[int] or dict, with or without `| None`"
        )
    column = Column(field.name, SQL_TYPES[stored[0]], nullable=NoneType in kinds)
    if field.default is not msgspec.NODEFAULT and not column.holds(field.default):
        advice = "add `| None` to its type" if field.default is None else "change its type or its default"
        raise BadDeclaration(f"{row.__name__}.{field.name} cannot hold its default, {field.default!r}; {advice}")
    return column
