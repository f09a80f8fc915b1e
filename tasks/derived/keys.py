"""Rows' keys as JSON arrays, in which form the engine's own tables can hold those of any table."""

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
    """The key of the row that a statement is at."""
    return f"json_build_array({listed(table.key)})::text"


def parts_in_sql(table: Table, text: str, names: Iterable[str]) -> str:
    """These columns of the key that the SQL expression `text` gives."""
    places = map(table.key.index, names)
    return ", ".join(f"({text}::json ->> {at})::{table.columns[at].sql_type}" for at in places)


def encode(key: Key) -> str:
    """Both PostgreSQL and `decode` read it. Neither would read a negative interval in ISO 8601."""
    return key_text(str(part).replace(",", "") if isinstance(part, timedelta) else part for part in key)


def decode(table: Table, texts: Sequence[str]) -> list[Key]:
    found = _decode_exactly(f"[{','.join(texts)}]")
    is_text = all(column.kind.python_type is str for column in table.columns[: len(table.key)])
    return found if is_text else list(map(table.key_from_json, found))
