"""Reading one JSON value as a field's type, in any spelling that publishers use, or saying why it cannot be."""

import json
import math
import re
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from typing import Any

import msgspec
from msgspec import inspect

from models.errors import Invalid

Reader = Callable[[Any], Any]

_NUMBER = re.compile(r"[+-]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]+)?|nan|inf|infinity)", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"[+-]?[0-9]{1,30}")
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_PAST_MICROSECONDS = re.compile(r"(?<=\.[0-9]{6})[0-9]+")


def plain_name(name: str) -> str:
    return name.replace("_", "").lower()


def reader(annotation: Any) -> Reader:
    """A function from a JSON value to the annotated type. Its `Invalid` reads on from the field's name."""
    return _reader(inspect.type_info(annotation), {}) or partial(_converted, annotation)


def _reader(kind: inspect.Type, extra: Mapping[str, Any]) -> Reader | None:
    match kind:
        case inspect.Metadata():
            return _reader(kind.type, kind.extra or {})
        case inspect.UnionType(types=(only, inspect.NoneType()) | (inspect.NoneType(), only)):
            return _reader(only, extra)
        case inspect.StrType(pattern=None):
            return partial(_text, kind, extra)
        case inspect.IntType() | inspect.FloatType() if kind.gt is kind.lt is kind.multiple_of is None:
            return partial(_number, kind, extra.get("names", ()))
        case inspect.DateTimeType(tz=True):
            return _instant
        case inspect.VarTupleType(min_length=None, max_length=None) if read_item := _reader(kind.item_type, {}):
            return partial(_items, read_item)
    return None


def _text(kind: inspect.StrType, extra: Mapping[str, Any], value: Any) -> str:
    if "id" in extra and type(value) is int:
        value = str(value)
    if not isinstance(value, str):
        if "any_value" in extra:
            return json.dumps(value)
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
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise Invalid(f"must be a number{' or one of ' if names else ''}{', '.join(names)}, not {shown(value)}")
    if isinstance(number, float) and not math.isfinite(number):
        raise Invalid("is not a finite number")
    if kind.ge is not None and number < kind.ge:
        raise Invalid("is negative" if kind.ge == 0 else f"is too small; the limit is {kind.ge:,}")
    if kind.le is not None and number > kind.le:
        raise Invalid(f"is too large; the limit is {kind.le:,}")
    if isinstance(kind, inspect.FloatType):
        return float(_converted(float, number))
    if number != int(number):
        raise Invalid(f"must be a whole number, not {shown(value)}")
    return int(number)


def _spelled_number(text: str, names: tuple[str, ...]) -> int | float | None:
    if _WHOLE_NUMBER.fullmatch(text):
        return int(text)
    if _NUMBER.fullmatch(text):
        return float(text)
    sent = plain_name(text)
    return next((number for number, name in enumerate(names) if name.lower() == sent), None)


def _instant(value: Any) -> datetime:
    try:
        instant = msgspec.convert(_PAST_MICROSECONDS.sub("", value), datetime)
    except (TypeError, ValueError, msgspec.ValidationError):
        raise Invalid(f"must be an RFC 3339 time such as 2026-05-04T12:00:00Z, not {shown(value)}") from None
    if instant.tzinfo is None:
        raise Invalid("has no UTC offset; add Z or +09:00")
    return instant


def _items(read_item: Reader, value: Any) -> tuple[Any, ...]:
    if not isinstance(value, list):
        raise Invalid(f"must be a list, not {shown(value)}")
    try:
        return tuple(map(read_item, value))
    except Invalid as invalid:
        raise Invalid(f"has an entry that {invalid}") from None


def _converted(annotation: Any, value: Any) -> Any:
    try:
        return msgspec.convert(value, annotation)
    except (msgspec.ValidationError, OverflowError, UnicodeError) as error:
        raise Invalid(f"is wrong: {str(error)[:200]!a}") from None


def shown(value: Any) -> str:
    """A short quotation that is safe in any log, terminal or column."""
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
