"""Which rows BigQuery finds invalid for a table."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import msgspec

OLDEST_PARTITION, NEWEST_PARTITION = timedelta(days=3650), timedelta(days=366)


def _integer(value):
    """A JSON number is read as a double, so a larger one would be rounded."""
    return -(2**63) <= int(value) < 2**63 if type(value) is str else type(value) is int and abs(value) <= 2**53


def _json(value):
    return type(value) is str and [msgspec.json.decode(value)]


_ACCEPTS = {
    "STRING": lambda value: not isinstance(value, dict | list),
    "INT64": _integer,
    "FLOAT64": lambda value: [float(value)],
    "NUMERIC": lambda value: Decimal(value).is_finite(),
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
