"""Converting one JSON value of a plain event to its field's type, or saying why that cannot be done."""

import json
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from functools import partial
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from models.errors import Invalid
from models.events.envelope import MAX_ID_LENGTH, MAX_INT64, MAX_NUMBER

Converter = Callable[[Any], Any]
T = TypeVar("T")

LOWER_CASE_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
NO_OFFSET = "has no UTC offset; add Z or +09:00"
_OMITTED_ZERO = (
    "; protobuf's JSON leaves out a number that is zero, so if it was zero, "
    "have the publisher print default values, or mark the field `optional` in its .proto"
)
_NUMBER = re.compile(r"[+-]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]+)?|nan|inf|infinity)", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"[+-]?[0-9]{1,30}")
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_PAST_MICROSECONDS = re.compile(r"(?<=\.[0-9]{6})[0-9]+")
_AT_PATH = re.compile(r" - at `\$([\w.\[\]-]{1,1000})`$", re.ASCII)  # How msgspec ends an error in a nested value.
_ID = inspect.StrType(min_length=1, max_length=MAX_ID_LENGTH)


class _InvalidPart(Invalid):
    """An error in a nested value. Its text starts with a path such as `[2].sku`, which joins the field's name."""


def read_id(value: Any) -> str:
    """Read a value as an `Id`. The caller adds the field's name to any error."""
    return _text(_ID, {"id": True}, value)


def read_count(value: Any) -> int:
    """Read a value as a `Count`. The caller adds the field's name to any error."""
    return int(_number(inspect.IntType(ge=0, le=MAX_NUMBER), (), value))


def plain_converter(kind: inspect.Type, *, partly: bool = False) -> Converter | None:
    """A converter for text, numbers, times and tuples of them. With `partly`, msgspec checks other constraints."""
    kind, extra = bare(kind), extra_of(kind)
    match kind:
        case inspect.UnionType(types=(only, inspect.NoneType()) | (inspect.NoneType(), only)):
            read = plain_converter(only if isinstance(only, inspect.Metadata) else inspect.Metadata(only, extra=extra))
            return read and partial(_optional, read)
        case inspect.StrType() if partly or kind.pattern is None:
            return partial(_text, kind, extra)
        case inspect.IntType() | inspect.FloatType() if partly or kind.gt is kind.lt is kind.multiple_of is None:
            return partial(_number, kind, extra.get("names", ()))
        case inspect.DateTimeType(tz=True):
            return instant_of
        case inspect.VarTupleType(min_length=None, max_length=None) if read_item := plain_converter(kind.item_type):
            return partial(each, read_item)
    return None


def _optional(read: Converter, value: Any) -> Any:
    return None if value is None else read(value)


def _text(kind: inspect.StrType, extra: Mapping[str, Any], value: Any) -> str:
    if "id" in extra and type(value) is int:
        value = str(value)
    if not isinstance(value, str):
        if "any_value" in extra:
            return json.dumps(value, default=float)
        raise Invalid(f"must be text{' or an integer' if 'id' in extra else ''}, not {shown(value)}")
    if len(value) < (kind.min_length or 0):
        raise Invalid(f"is shorter than {kind.min_length} characters" if value else "is empty")
    if kind.max_length is not None and len(value) > kind.max_length:
        raise Invalid(f"is longer than {kind.max_length} characters")
    if found := _UNSTORABLE.search(value):
        raise Invalid("contains NUL" if found[0] == "\0" else "contains a lone surrogate")
    return value


def _number(kind: inspect.IntType | inspect.FloatType, names: tuple[str, ...], value: Any) -> int | float:
    number = _spelled_number(value, names) if isinstance(value, str) else value
    number = float(number) if isinstance(number, Decimal) else number
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise Invalid(f"must be a number{' or one of ' if names else ''}{', '.join(names)}, not {shown(value)}")
    if isinstance(number, float) and not math.isfinite(number):
        raise Invalid("is not a finite number")
    if kind.ge is not None and number < kind.ge:
        raise Invalid("is negative" if kind.ge == 0 else f"is too small; the limit is {kind.ge:,}")
    if kind.le is not None and number > kind.le:
        raise Invalid(f"is too large; the limit is {kind.le:,}")
    if isinstance(kind, inspect.FloatType):
        return float(converted(float, number))
    if number != int(number):
        raise Invalid(f"must be a whole number, not {shown(value)}")
    if kind.le == MAX_INT64 and isinstance(number, float) and abs(number) >= 2**53:  # A float has lost digits.
        raise Invalid("is too large to be written with a fraction or an exponent; send only its digits")
    return int(number)


def decimal_of(value: Any) -> Decimal:
    try:
        return msgspec.convert(value, Decimal)
    except msgspec.ValidationError:
        raise Invalid(f"must be a number, not {shown(value)}") from None


def _spelled_number(text: str, names: tuple[str, ...]) -> int | float | None:
    if _WHOLE_NUMBER.fullmatch(text):
        return int(text)
    if _NUMBER.fullmatch(text):
        return float(text)
    sent = text.replace("_", "").lower()
    return next((number for number, name in enumerate(names) if name.replace("_", "").lower() == sent), None)


def instant_of(value: Any) -> datetime:
    try:
        instant = msgspec.convert(_PAST_MICROSECONDS.sub("", value), datetime)
    except (TypeError, ValueError, msgspec.ValidationError):
        raise Invalid(f"must be a time such as 2026-05-04T12:00:00Z, not {shown(value)}") from None
    if instant.tzinfo is None:
        raise Invalid(NO_OFFSET)
    return instant


def missing(kind: inspect.Type) -> Invalid:
    """The error for a required field that was not sent."""
    is_number = isinstance(bare(kind), inspect.IntType | inspect.FloatType)
    return Invalid(f"is missing{_OMITTED_ZERO if is_number else ''}")


def bare(kind: inspect.Type) -> inspect.Type:
    return kind.type if isinstance(kind, inspect.Metadata) else kind


def extra_of(kind: inspect.Type) -> dict[str, Any]:
    return (kind.extra or {}) if isinstance(kind, inspect.Metadata) else {}


def members_of(kind: inspect.Type) -> tuple[inspect.Type, ...]:
    """A union's members, or any other type alone."""
    return union.types if isinstance(union := bare(kind), inspect.UnionType) else (kind,)


def if_valid(read: Callable[..., T], *arguments: Any) -> T | None:
    with suppress(Invalid):
        return read(*arguments)
    return None


def each(read_item: Converter, value: Any) -> tuple[Any, ...]:
    if not isinstance(value, list):
        raise Invalid(f"must be a list, not {shown(value)}")
    return tuple(within(index, read_item, item) for index, item in enumerate(value))


def within(step: int | str | list[str], read: Converter, value: Any) -> Any:
    """Convert a nested value, and add `step` to any error's path: an index, a field's name, or `[dict_key]`."""
    try:
        return read(value)
    except Invalid as invalid:
        path = f".{step}" if isinstance(step, str) else f"[{step if isinstance(step, int) else shown(step[0])}]"
        raise _InvalidPart(located(path, invalid)) from None


def located(name: str, invalid: Invalid) -> Invalid:
    """A converter's error with the field's name before it: `lines[2].sku is empty`."""
    return Invalid(f"{name}{'' if isinstance(invalid, _InvalidPart) else ' '}{invalid}")


def converted(annotation: Any, value: Any) -> Any:
    try:
        return msgspec.convert(value, annotation, str_keys=True)
    except Exception as error:  # A nested struct's __post_init__ can raise anything.
        text = str(error) if isinstance(error, msgspec.ValidationError) else repr(error)
        if found := _AT_PATH.search(text):
            raise _InvalidPart(f"{found[1]} is wrong: {text[: found.start()][:200]!a}") from None
        raise Invalid(f"is wrong: {text[:200]!a}") from None


def shown(value: Any) -> str:
    """A short quotation that is safe in any log, terminal or column."""
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    if isinstance(value, str) and '":' in value:  # JSON in a string, which may be a whole event with personal fields.
        value = f"{value.partition(':')[0]}:..."
    text = json.dumps(value, default=float)
    return text if len(text) <= 60 else f"{text[:57]}..."
