"""The kinds of column: what each can hold, and how its values come back from PostgreSQL."""

import copy
import math
import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property, partial, reduce
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin
from uuid import UUID

import msgspec
from msgspec import inspect

from models.events.nested import holds_decimals, parts_of
from models.events.normalizing import in_utc, normalizer
from models.events.values import bare
from models.projection.intervals import interval_in

CHOICES = (
    "str, int, float, Decimal, bool, datetime, date, timedelta, UUID, an enum or Literal of text or of whole numbers, "
    "a msgspec.Struct or dataclass, a list of one of these, or dict, with or without `| None`"
)
_NUMERIC_DIGITS, _NUMERIC_PLACES = 131_072, 16_383
_JSON = inspect.StrType | inspect.IntType | inspect.FloatType | inspect.BoolType | inspect.NoneType | inspect.AnyType
_SLICE = operator.itemgetter(slice(None))
_encode = msgspec.json.encode
# A view can have NaN or Infinity, which JSON lacks. As a decimal it becomes null, as it does as a float.
as_json = msgspec.json.Encoder(
    decimal_format=lambda number: msgspec.Raw(str(number)) if number.is_finite() else None, enc_hook=str
).encode


def _same(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Kind:
    """How one Python type is stored. `read` and `copy` raise `ValueError` for a value that it no longer allows."""

    python_type: Any
    sql_type: str
    holds: Callable[[Any], bool]  # Whether the column can hold a value. It may raise to give a reason.
    checked: bool = False  # Whether every write calls `holds`, because PostgreSQL would accept a bad value.
    read: Callable[[Any], Any] | None = None  # Converts the value that psycopg2 returns.
    copy: Callable[[Any], Any] | None = None  # Copies a value for a fold, which may change it in place.
    as_stored: Callable[[Any], Any] = _same  # What a value is once it has been written and read.


def _is_int(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and "\0" not in value


def _is_bigint(value: Any) -> bool:
    return _is_int(value) and -(2**63) <= value < 2**63


def _is_double(value: Any) -> bool:
    return (isinstance(value, float) or _is_int(value)) and math.isfinite(value)


def _is_numeric(value: Any) -> bool:
    if not (isinstance(value, Decimal) and value.is_finite()):
        return type(value) is int
    return value.adjusted() < _NUMERIC_DIGITS and int(value.as_tuple().exponent) >= -_NUMERIC_PLACES


def _as_numeric(value: Decimal | int) -> Decimal:
    """PostgreSQL keeps the digits after the point, but no exponent and no negative zero."""
    number = Decimal(f"{Decimal(value):f}")
    return number or number.copy_abs()


def _all(holds: Callable[[Any], bool], value: Any) -> bool:
    return isinstance(value, list) and all(map(holds, value))


def _is_object(value: Any) -> bool:
    return isinstance(value, dict) and msgspec.json.decode(data := _encode(value)) == value and _lacks_nul(data)


def _lacks_nul(data: bytes) -> bool:
    return b"\\u0000" not in data.replace(b"\\\\", b"")


def _copied(value: Any) -> Any:
    flat = type(value) is dict and {dict, list}.isdisjoint(map(type, value.values()))
    return value.copy() if flat else copy.deepcopy(value)


def _as_jsonb(value: Any) -> Any:
    """PostgreSQL gives an object's keys back by length and then by bytes."""
    if isinstance(value, dict):
        return {key: _as_jsonb(value[key]) for key in sorted(value, key=lambda key: (len(key.encode()), key))}
    return list(map(_as_jsonb, value)) if isinstance(value, list) else value


_KINDS = (
    Kind(str, "text", _is_text),
    Kind(int, "bigint", _is_bigint),
    Kind(float, "double precision", _is_double),
    Kind(Decimal, "numeric", _is_numeric, checked=True, as_stored=_as_numeric),
    Kind(bool, "boolean", lambda value: isinstance(value, bool)),
    Kind(datetime, "timestamptz", lambda value: isinstance(value, datetime) and bool(value.tzinfo), as_stored=in_utc),
    Kind(date, "date", lambda value: isinstance(value, date) and not isinstance(value, datetime)),
    Kind(timedelta, "interval", lambda value: isinstance(value, timedelta), checked=True),
    Kind(UUID, "uuid", lambda value: isinstance(value, UUID), checked=True, read=UUID),
    Kind(list[str], "text[]", partial(_all, _is_text), copy=_SLICE, as_stored=list),
    Kind(list[int], "bigint[]", partial(_all, _is_bigint), copy=_SLICE, as_stored=list),
    Kind(list[float], "double precision[]", partial(_all, _is_double), checked=True, copy=_SLICE, as_stored=list),
    Kind(dict, "jsonb", _is_object, checked=True, copy=_copied, as_stored=_as_jsonb),
)
_OF_SQL_TYPE = {kind.sql_type: kind for kind in _KINDS}
SQL_TYPES = {kind.python_type: kind.sql_type for kind in _KINDS}
PYTHON_TYPES = {kind.sql_type: kind.python_type for kind in _KINDS}


def _choice(declared: Any, sql_type: str) -> Kind:
    """The kind of an enum or a `Literal`, which is stored as its value."""
    if isinstance(declared, type):
        return Kind(declared, sql_type, lambda one: type(one) is declared, checked=True, read=declared, copy=declared)
    allowed = get_args(declared)

    def holds(value: Any) -> bool:
        return type(value) is type(allowed[0]) and value in allowed

    def copied(value: Any) -> Any:
        if not holds(value):
            raise ValueError(f"{value!r} is not one of {', '.join(map(repr, allowed))}")
        return value

    return Kind(declared, sql_type, holds, checked=True, copy=copied)


def _document(declared: Any) -> Kind:
    """The kind of any other type, which is stored as msgspec's JSON. A `Decimal` in it becomes a string."""
    decode, normal = msgspec.json.Decoder(declared).decode, normalizer(declared, stored=True) or _same

    def read(value: Any) -> Any:
        return normal(decode(_encode(value)))

    def holds(value: Any) -> bool:
        if (back := normal(decode(data := _encode(value)))) != value:
            raise ValueError(f"it would come back as {back!r}")
        return _lacks_nul(data)

    def as_stored(value: Any) -> Any:
        return read(_as_jsonb(msgspec.json.decode(_encode(value))))

    return Kind(declared, "jsonb", holds, checked=True, read=read, copy=read, as_stored=as_stored)


@dataclass(frozen=True)
class Column:
    name: str
    sql_type: str
    nullable: bool
    declared: Any = None  # Its Python type, if that is not the usual one of the SQL type.

    @cached_property
    def kind(self) -> Kind:
        if self.declared is None:
            return _OF_SQL_TYPE[self.sql_type]
        return _document(self.declared) if self.sql_type == "jsonb" else _choice(self.declared, self.sql_type)

    @property
    def is_single(self) -> bool:
        return is_single(self.sql_type)

    def is_found_by(self, annotation: Any) -> bool:
        """Whether an event field with this annotation could equal a value of this column."""
        if (other := column_of(self.name, annotation)) is None or not other.is_single:
            return True
        if isinstance(other.declared, type) and not issubclass(other.declared, str | int):
            return other.declared is self.declared
        widens = other.sql_type == "bigint" and self.sql_type in ("double precision", "numeric")
        return widens or other.sql_type == self.sql_type

    def holds(self, value: Any) -> bool:
        """Whether PostgreSQL would take the value, and give it back unchanged."""
        return self.refusal(value) is None

    def refusal(self, value: Any) -> str | None:
        """Why the column cannot hold the value, worded to follow the column's name. None if it can."""
        try:
            if self.nullable if value is None else self.kind.holds(value):
                return None
            cause = ""
        except (TypeError, ValueError, ArithmeticError, RecursionError, msgspec.MsgspecError) as error:
            cause = f": {error!s:.500}"
        kind = self.declared.__name__ if isinstance(self.declared, type) else self.declared or self
        return f"is a column of {kind}, so it cannot hold {value!r:.500}{cause}"

    @cached_property
    def has_decimals(self) -> bool:
        return self.sql_type == "numeric" or (self.declared is not None and holds_decimals(self.declared))

    def differs(self, old: Any, new: Any) -> bool:
        """As `!=`, except that 1.5 differs from 1.50, as it does for a reader of the table."""
        if (unequal := bool(old != new)) or not self.has_decimals or old is new:
            return unequal
        try:
            return repr(self.as_stored(old)) != repr(self.as_stored(new))
        except (TypeError, ValueError, ArithmeticError, msgspec.MsgspecError):  # The write says what is wrong.
            return True

    def as_stored(self, value: Any) -> Any:
        return None if value is None else self.kind.as_stored(value)

    def read(self, value: Any) -> Any:
        """Convert a stored value. A value that the type no longer allows is left as it is, for a refold to replace."""
        if value is not None and self.kind.read:
            with suppress(ValueError, msgspec.MsgspecError):
                return self.kind.read(value)
        return value

    def from_json(self, value: Any) -> Any:
        """Convert a scalar from JSON that PostgreSQL or msgspec wrote. Fractions must be decoded as `Decimal`."""
        if self.sql_type == "interval":
            return interval_in(value)
        plain = in_utc(msgspec.convert(value, PYTHON_TYPES[self.sql_type]))
        return self.read(plain) if self.declared else plain

    def __str__(self) -> str:
        return self.sql_type if self.nullable else f"{self.sql_type} NOT NULL"


def is_single(sql_type: str) -> bool:
    return not sql_type.endswith(("[]", "jsonb"))


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """The members of a union, or the type itself."""
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def column_of(name: str, annotation: Any) -> Column | None:
    """The column for a field with this annotation, or None if no column can hold the type."""
    members = _members(annotation)
    if not (types := [one for one in members if one is not NoneType]):
        return None
    nullable, declared = NoneType in members, reduce(operator.or_, types)
    if get_origin(declared) is list and len(items := _members(get_args(declared)[0])) == 1:
        declared = list[items[0]] if items[0] in (str, int, float) else declared  # type: ignore[valid-type]
    if declared in SQL_TYPES:
        return Column(name, SQL_TYPES[declared], nullable)
    try:
        return _declared_column(name, declared, nullable)
    except TypeError:  # msgspec cannot read it. A dict of JSON values needs no reading.
        return Column(name, "jsonb", nullable) if get_origin(declared) is dict else None


def _members(annotation: Any) -> list[Any]:
    """The types of a union, with `Annotated`, `NewType` and aliases unwrapped."""
    if get_origin(annotation) is Annotated:
        return _members(get_args(annotation)[0])
    if named := getattr(annotation, "__supertype__", None) or getattr(annotation, "__value__", None):
        return _members(named)
    found = alternatives(annotation)
    return [member for one in found for member in _members(one)] if len(found) > 1 else [annotation]


def _declared_column(name: str, declared: Any, nullable: bool) -> Column | None:
    kind = inspect.type_info(declared)
    members = [bare(one) for one in kind.types] if isinstance(kind, inspect.UnionType) else [kind]
    if all(get_origin(one) is Literal for one in alternatives(declared)):
        values = [value for one in alternatives(declared) for value in get_args(one)]
        allowed = tuple(value for value in values if value is not None)
        return _choice_column(name, Literal[allowed], nullable or None in values, allowed)
    if isinstance(kind, inspect.EnumType):
        return _choice_column(name, declared, nullable, tuple(member.value for member in kind.cls))
    if isinstance(kind, inspect.DictType) and _is_plain_json(kind):
        return Column(name, "jsonb", nullable)
    is_typed_list = isinstance(kind, inspect.ListType) and not isinstance(kind.item_type, inspect.AnyType)
    are_records = all(isinstance(one, inspect.StructType | inspect.DataclassType) for one in members)
    if not (is_typed_list or are_records or isinstance(kind, inspect.DictType)):
        return None
    msgspec.json.Decoder(declared)
    is_custom = any(isinstance(part, inspect.CustomType) for part in parts_of(kind))
    return None if is_custom else Column(name, "jsonb", nullable, declared)


def _choice_column(name: str, declared: Any, nullable: bool, values: tuple[Any, ...]) -> Column | None:
    fitting = (one for one in ("text", "bigint") if values and all(map(_OF_SQL_TYPE[one].holds, values)))
    return next((Column(name, sql_type, nullable, declared) for sql_type in fitting), None)


def _is_plain_json(kind: inspect.Type) -> bool:
    return all(
        isinstance(bare(part.key_type), inspect.StrType | inspect.AnyType)
        if isinstance(part, inspect.DictType)
        else isinstance(part, _JSON | inspect.ListType | inspect.UnionType | inspect.TypedDictType | inspect.CustomType)
        for part in parts_of(kind)
    )


def plain(value: Any) -> Any:
    """An enum member's value. Unlike members, values can be sorted."""
    return value.value if isinstance(value, Enum) else value


def sortable(key: Any) -> list[Any]:
    return list(map(plain, key))


def key_text(key: Any) -> str:
    """A key as JSON that is the same for equal keys, however their decimals and times are written."""
    return as_json([_without_zeros(part) if type(part) is Decimal else in_utc(part) for part in key]).decode()


def _without_zeros(number: Decimal) -> Decimal:
    text = f"{number:f}"
    return Decimal(text.rstrip("0") if "." in text else text) or Decimal(0)
