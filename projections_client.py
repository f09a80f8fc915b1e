"""Recording an event in an app's own transaction. See docs/how-to/inbox.md.

This module imports only the standard library, so it can also be copied into an app that does not install the service.
"""

import json
import sys
from collections.abc import Mapping
from dataclasses import asdict, is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from inspect import iscoroutinefunction
from typing import Any
from uuid import UUID

__all__ = ["record", "record_async"]

_RECORD = "SELECT projection_engine.record(CAST({} AS jsonb)) AS event_id"


def record(connection: Any, event: Mapping[str, Any]) -> str:
    """Record the event in the connection's transaction, and return its `event_id`. It commits nothing.

    `connection` is one of psycopg 2 or 3, Django's `django.db.connection`, or SQLAlchemy's `Connection` or `Session`.
    """
    if _is_async(connection):
        raise TypeError("this connection is async; use `await record_async(connection, event)`")
    if hasattr(connection, "scalar"):
        return _id_in(connection.scalar(*_for_sqlalchemy(event)))
    if not hasattr(connection, "cursor"):
        raise TypeError(f"record takes a connection or a session, not {type(connection).__name__}")
    with connection.cursor() as cursor:
        cursor.execute(_RECORD.format("%s"), [_encoded(event)])
        return _id_in(cursor.fetchone())


async def record_async(connection: Any, event: Mapping[str, Any]) -> str:
    """Like `record`, for psycopg 3's `AsyncConnection`, or SQLAlchemy's `AsyncConnection` or `AsyncSession`."""
    if not _is_async(connection):
        raise TypeError(f"record_async takes an async connection or session, not {type(connection).__name__}")
    if hasattr(connection, "scalar"):
        return _id_in(await connection.scalar(*_for_sqlalchemy(event)))
    cursor = await connection.execute(_RECORD.format("%s"), [_encoded(event)])
    return _id_in(await cursor.fetchone())


def _is_async(connection: Any) -> bool:
    return iscoroutinefunction(getattr(connection, "execute", None))


def _for_sqlalchemy(event: Mapping[str, Any]) -> tuple[Any, dict[str, str]]:
    return sys.modules["sqlalchemy"].text(_RECORD.format(":event")), {"event": _encoded(event)}


def _id_in(row: Any) -> str:
    """Get the id from a row of any kind, since the app chooses its connection's row factory."""
    event_id: str = row["event_id"] if isinstance(row, Mapping) else row if isinstance(row, str) else row[0]
    return event_id


def _encoded(event: Mapping[str, Any]) -> str:
    if not isinstance(event, Mapping):
        raise TypeError(f"an event is a dict, not {type(event).__name__}")
    return json.dumps(event, default=_as_json, allow_nan=False)


def _as_json(value: Any) -> Any:
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        size = abs(value)
        return f"{'' if size == value else '-'}P{size.days}DT{size.seconds}.{size.microseconds:06}S"
    if isinstance(value, Decimal | UUID):
        return str(value)
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Mapping):
        return dict(value)
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    raise TypeError(f"an event cannot hold a value of the type {type(value).__name__}")
