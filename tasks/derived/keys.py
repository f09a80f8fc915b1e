"""Row keys as JSON arrays, so that one engine column can store the keys of any table."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from decimal import Decimal
from typing import Any

import msgspec

from models.projection.columns import key_text
from models.projection.row import Key, Table
from tasks.db.row_tables import listed

_decode_exactly = msgspec.json.Decoder(list[tuple[Any, ...]], float_hook=Decimal).decode


def in_sql(table: Table) -> str:
    """A SQL expression for the current row's key as JSON."""
    return f"json_build_array({listed(table.key)})::text"


def parts_in_sql(table: Table, text: str, names: Iterable[str]) -> str:
    """SQL for the named columns of a JSON key, which is given as the SQL expression `text`."""
    places = map(table.key.index, names)
    return ", ".join(f"({text}::json ->> {at})::{table.columns[at].sql_type}" for at in places)


def encode(key: Key) -> str:
    """The key as JSON. An interval is not in ISO 8601, where neither PostgreSQL nor `decode` reads a negative one."""
    return key_text(str(part).replace(",", "") if isinstance(part, timedelta) else part for part in key)


def decode(table: Table, texts: Sequence[str]) -> list[Key]:
    found = _decode_exactly(f"[{','.join(texts)}]")
    is_text = all(column.kind.python_type is str for column in table.columns[: len(table.key)])
    return found if is_text else list(map(table.key_from_json, found))
