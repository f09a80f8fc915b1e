"""Applying one event with plain single-row SQL. The folds are the service's own, so only the machinery differs."""

import json
from functools import cache
from typing import Any

from msgspec.structs import astuple

from models.calendar import Calendar
from models.event import Event
from models.folding import Folding
from models.projector import Projector
from models.projectors.catalog import catalog
from models.projectors.progress import progress
from models.projectors.sessions import sessions
from models.projectors.stats import stats
from models.row import Table

PROJECTORS = {projector.name: projector for projector in (progress, sessions, stats, catalog)}


@cache
def _statements(table: Table) -> tuple[str, str]:
    names = [column.name for column in table.columns]
    values = ", ".join(f"%s::{column.sql_type}" for column in table.columns)
    updates = ", ".join(f"{name} = excluded.{name}" for name in names[len(table.key) :])
    return (
        f"SELECT {', '.join(names)} FROM {table.name} WHERE {' AND '.join(f'{name} = %s' for name in table.key)}",
        f"INSERT INTO {table.name} ({', '.join(names)}) VALUES ({values}) "
        f"ON CONFLICT ({', '.join(table.key)}) DO UPDATE SET {updates}",
    )


@cache
def _folding(projector: Projector) -> Folding:
    return Folding(projector, Calendar())


def apply(cursor: Any, projector: Projector, event: Event) -> None:
    folding = _folding(projector)
    folding.reset()
    for table, keys in folding.keys([event]).items():
        stored = folding.rows[table].stored = {}
        for key in keys:
            cursor.execute(_statements(table)[0], key)
            if found := cursor.fetchone():
                stored[key] = table.row(*(found.values() if isinstance(found, dict) else found))
    folding.apply(event)
    for change in folding.changes():
        values = [json.dumps(value) if isinstance(value, dict) else value for value in astuple(change.after)]
        cursor.execute(_statements(change.table)[1], values)
