"""Columns of values as PostgreSQL array literals, so that a whole batch is one statement with a few parameters."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec

from models.projection.columns import plain
from models.projection.intervals import interval_text
from tasks.db.errors import Unwritable

Item = TypeVar("Item")

_encode = msgspec.json.Encoder().encode


def chunks(items: Sequence[Item], size: int) -> Iterator[Sequence[Item]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def array(values: Iterable[Any]) -> str:
    """An array literal of text, numbers, booleans, dates or None. Their JSON serves as one, unless it has escapes."""
    listed = values if isinstance(values, list | tuple) else list(values)
    encoded = _encode(listed)
    if b"\\" in encoded:
        return "{" + ",".join(map(_element, listed)) + "}"
    return f"{{{encoded[1:-1].decode()}}}"


def _element(value: Any) -> str:
    if isinstance(value := plain(value), str):
        return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
    return _encode(value).decode()


def columns(records: Iterable[Sequence[Any]]) -> list[str]:
    """An array for each column of these records, for `unnest`."""
    return [array(values) for values in zip(*records, strict=True)]


_AS_TEXT: dict[str, Callable[[Any], str]] = {
    "jsonb": lambda value: _encode(value).decode(),
    "interval": interval_text,
    **dict.fromkeys(("text[]", "bigint[]", "double precision[]"), array),
}


def text(value: Any, sql_type: str) -> str:
    """One value of a row as text, for a statement to cast."""
    if write := _AS_TEXT.get(sql_type):
        return write(value)
    return value if isinstance(value := plain(value), str) else _encode(value).decode().strip('"')


def column(values: Sequence[Any], sql_type: str) -> str:
    """One column of rows as an array literal. Arrays cannot nest, so lists and objects are sent as text."""
    if write := _AS_TEXT.get(sql_type):
        return array([None if value is None else write(value) for value in values])
    literal = array(values)
    if sql_type == "timestamptz" and literal.count('Z"') + literal.count("null") != len(values):
        return array([value and _in_utc(value) for value in values])
    if sql_type == "double precision" and "null" in literal and literal.count("null") != values.count(None):
        raise Unwritable("a number is not finite")
    return literal


def _in_utc(instant: datetime) -> datetime:
    """RFC 3339 allows offsets that PostgreSQL does not."""
    if instant.tzinfo is None:
        raise Unwritable("a time has no zone")
    return instant.astimezone(UTC)
