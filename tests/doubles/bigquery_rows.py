"""Which rows BigQuery finds invalid for a table, and whether those that it holds equal PostgreSQL's."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import msgspec

OLDEST_PARTITION, NEWEST_PARTITION = timedelta(days=3650), timedelta(days=366)


def _integer(value):
    """A JSON number is read as a double, so a larger one would be rounded."""
    return -(2**63) <= int(value) < 2**63 if type(value) is str else type(value) is int and abs(value) <= 2**53


def _numeric(value, digits, places):
    number = Decimal(value)
    return number.is_finite() and number.adjusted() < digits and number.as_tuple().exponent >= -places


def _json(value):
    return type(value) is str and [msgspec.json.decode(value)]


_ACCEPTS = {
    "STRING": lambda value: not isinstance(value, dict | list),
    "INT64": _integer,
    "FLOAT64": lambda value: [float(value)],
    "NUMERIC": lambda value: _numeric(value, 29, 9),
    "BIGNUMERIC": lambda value: _numeric(value, 38, 38),
    "BOOL": lambda value: str(value).lower() in ("true", "false"),
    "TIMESTAMP": datetime.fromisoformat,
    "DATE": date.fromisoformat,
    "JSON": _json,
}


def _each(accepts):
    return lambda values: type(values) is list and all(value is not None and accepts(value) for value in values)


def _invalid(name, message):
    return {"reason": "invalid", "location": name, "message": message}


class Schema:
    def __init__(self, table):
        fields = table["schema"]["fields"]
        self._accepts = {
            field["name"]: _each(_ACCEPTS[field["type"]]) if field["mode"] == "REPEATED" else _ACCEPTS[field["type"]]
            for field in fields
        }
        undefaulted = [field for field in fields if not field.get("defaultValueExpression")]
        self._required = [field["name"] for field in undefaulted if field["mode"] == "REQUIRED"]
        self._partition = (table.get("timePartitioning") or {}).get("field")
        today = datetime.now(UTC).date()
        self._days = str(today - OLDEST_PARTITION), str(today + NEWEST_PARTITION)

    def error_in(self, row):
        for name, value in row.items():
            if name not in self._accepts:
                return _invalid(name, f"no such field: {name}.")
            try:
                accepted = value is None or self._accepts[name](value)
            except (ValueError, TypeError, ArithmeticError, msgspec.DecodeError):
                accepted = False
            if not accepted:
                return _invalid(name, f"Cannot convert value: {value}")
        for name in self._required:
            if row.get(name) is None:
                return _invalid(name, f"Missing required field: {name}.")
        if (when := row.get(self._partition)) and not self._days[0] <= when[:10] <= self._days[1]:
            return _invalid(self._partition, f"Value {when} is outside the allowed bounds for streaming.")
        return None


_READERS = {"INT64": int, "TIMESTAMP": datetime.fromisoformat, "DATE": date.fromisoformat, "JSON": msgspec.json.decode}
_EVENTS = """
    SELECT event_id, event_type, substring(ordering_key FROM '^user:(.*)') AS user_id, position, received_at, data,
           (data->>'occurred_at')::timestamptz AS occurred_at, data->>'aggregate_id' AS aggregate_id,
           (data->>'aggregate_version')::bigint AS aggregate_version
    FROM (
        SELECT event_id, event_type, ordering_key, position, received_at, convert_from(data, 'UTF8')::jsonb AS data
        FROM projection_engine.journal
    ) events
"""


def differences(database, export, latest):
    """How a change log's latest rows, as sent or as queried, differ from PostgreSQL's: `(key, there, here)` each."""
    with database.transaction(by_key=False) as tx:
        stored = tx.records(_EVENTS if export.source == "journal" else f"SELECT * FROM {export.source}")
    latest = list(latest)
    there, here = _by_key(export, latest), _by_key(export, stored)
    found = [(key, there.get(key), here.get(key)) for key in there | here if there.get(key) != here.get(key)]
    return found + [("repeated keys", len(latest), len(there))] * (len(latest) != len(there))


def _by_key(export, rows):
    fields = [field for field in export.fields if (export.source, field.name) != ("journal", "origin")]
    read = ({field.name: _read(field, row.get(field.name)) for field in fields} for row in rows)
    return {tuple(row[name] for name in export.key): row for row in read}


def _read(field, value):
    return _READERS[field.type](value) if type(value) is str and field.type in _READERS else value
