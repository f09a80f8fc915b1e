"""Turning a queued row into what `insertAll` takes. A value that would fail a whole request fails only its row."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal, InvalidOperation
from functools import partial
from math import isfinite
from typing import Any, NamedTuple

import msgspec

from models.events.envelope import EPOCH
from models.projection.exports import Export, Field
from models.projection.intervals import interval_in
from tasks.bigquery.journal_export import EVENTS, IDENTIFYING

MAX_REQUEST_BYTES = 10_000_000
ROW_BUDGET = MAX_REQUEST_BYTES - 1000
_ROW_OVERHEAD = 80  # The insert id and the punctuation around a row.
_EXACT_IN_A_DOUBLE = 2**53
_to_json = msgspec.json.Encoder(decimal_format="number").encode


class Unsendable(Exception):
    """This row cannot be sent as it is."""


class Queued(NamedTuple):
    id: int
    stamp: int
    operation: str
    payload: str | None


class Encoded(NamedTuple):
    id: int
    insert_id: str
    values: dict[str, Any]
    size: int


def _json(value: Any) -> str:
    return _to_json(value).decode()


def _text(value: Any) -> str:
    return value if type(value) is str else _json(value) if isinstance(value, dict | list | bool) else str(value)


def _integer(value: Any) -> int | str:
    if type(value) is float and value.is_integer():
        value = int(value)
    return value if type(value) is int and abs(value) < _EXACT_IN_A_DOUBLE else str(value)


def _float(value: Any) -> float | str:
    """JSON has no NaN or Infinity, and BigQuery reads them from strings."""
    number = float(value)
    return number if isfinite(number) else json.dumps(number)


def _numeric(digits: int, places: int, value: Any) -> str:
    """An interval becomes its seconds. Extra decimal places are rounded, as BigQuery's CAST does."""
    try:
        number = Decimal(str(value))
    except InvalidOperation:
        span = value if isinstance(value, timedelta) else _interval(str(value))
        number = Decimal(span // timedelta.resolution).scaleb(-6)
    if not number.is_finite() or (number and number.adjusted() >= digits):
        raise ValueError(f"BigQuery's type holds only finite numbers with up to {digits} digits before the point")
    if int(number.as_tuple().exponent) < -places:
        number = number.quantize(Decimal(1).scaleb(-places), ROUND_HALF_UP, Context(digits + places + 1))
    return f"{number:f}"


def _interval(text: str) -> timedelta:
    try:
        return interval_in(text)
    except (ValueError, msgspec.ValidationError):
        raise ValueError("it is neither a number nor an interval of days and hours") from None


def _bool(value: Any) -> bool | str:
    return value if type(value) is bool else str(value)


def _timestamp(value: Any) -> str:
    """A time without a zone is taken as UTC, as BigQuery does."""
    instant = value if isinstance(value, datetime) else datetime.fromisoformat(value)
    return (instant.astimezone(UTC) if instant.tzinfo else instant.replace(tzinfo=UTC)).isoformat()


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "STRING": _text,
    "INT64": _integer,
    "FLOAT64": _float,
    "NUMERIC": partial(_numeric, 29, 9),
    "BIGNUMERIC": partial(_numeric, 38, 38),
    "BOOL": _bool,
    "TIMESTAMP": _timestamp,
    "DATE": str,
    "JSON": _json,
}


def _converter(field: Field) -> Callable[[Any], Any]:
    convert = _CONVERTERS[field.type]

    def each(values: Any) -> list[Any]:
        if not isinstance(values, list | tuple) or None in values:
            raise ValueError("a repeated field takes a list without nulls")
        return list(map(convert, values))

    return each if field.mode == "REPEATED" else convert


class Encoder:
    def __init__(self, export: Export, withhold: Callable[[dict[str, Any]], dict[str, Any]] | None = None) -> None:
        self._export, self._withhold = export, withhold
        self._converters = {field.name: _converter(field) for field in export.schema}
        exact = any(field.type.endswith("NUMERIC") for field in export.fields)
        self._decode = msgspec.json.Decoder(dict[str, Any], float_hook=Decimal if exact else None).decode

    def __call__(self, queued: Queued) -> Encoded | None:
        """None if there is nothing to send: the user was erased, or the table has no way to show a delete."""
        if queued.payload is None or (queued.operation == "DELETE" and not self._export.key):
            return None
        row, values = self._row(queued, queued.payload), {}
        for name, convert in self._converters.items():
            if (value := row.get(name)) is not None:
                try:
                    values[name] = convert(value)
                except Exception as error:
                    raise Unsendable(f"{name} cannot be sent: {error}") from None
        size = len(json.dumps(values)) + _ROW_OVERHEAD  # As Google's client writes it.
        if size > ROW_BUDGET:
            raise Unsendable(f"the row takes {size:,} bytes, and BigQuery's limit is 10 MB")
        # The insert id includes the stamp, because a restored database reuses queue ids.
        return Encoded(queued.id, f"{queued.stamp}-{queued.id}", values, size)

    def user_of(self, queued: Queued) -> str | None:
        """The `user_id` that the row would be sent with. None also if the export's `payload` function fails on it."""
        with suppress(Unsendable):
            if queued.payload and (user_id := self._row(queued, queued.payload).get("user_id")) is not None:
                return _text(user_id)
        return None

    def _row(self, queued: Queued, payload: str) -> dict[str, Any]:
        export = self._export
        try:
            row = self._decode(payload)
            if queued.operation == "DELETE" and export is EVENTS:
                row = {name: row.get(name) for name in IDENTIFYING}
            elif queued.operation == "DELETE":
                row = {name: row[name] for name in export.key}
            elif self._withhold:
                row = self._withhold(row)
            made = dict(export.payload(row)) if export.payload and queued.operation != "DELETE" else {}
        except Exception as error:
            raise Unsendable(f"the row cannot be made into a payload: {type(error).__name__}: {error}") from None
        if unknown := made.keys() - self._converters.keys():
            raise Unsendable(f"the export's payload gives {unknown.pop()!r}, which is none of its fields")
        row |= made
        if export.key:
            row["change_operation"], row["change_stamp"] = queued.operation, queued.stamp
            row["changed_at"] = EPOCH + timedelta(microseconds=queued.stamp)
        return row


def batches(rows: Iterable[Encoded], size: int) -> Iterator[list[Encoded]]:
    """Splits the rows, in order, into batches of at most `size` rows that fit in one request."""
    batch: list[Encoded] = []
    used = 0
    for row in rows:
        if len(batch) == size or used + row.size > ROW_BUDGET:
            yield batch
            batch, used = [], 0
        batch.append(row)
        used += row.size
    if batch:
        yield batch
