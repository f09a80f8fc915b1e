"""Applying one event with plain single-row SQL. The folds are the service's own, so only the machinery differs."""

import json
from functools import cache
from typing import Any

from msgspec.structs import astuple

from models.events.calendar import Calendar
from models.events.envelope import Event
from models.events.message import Entry
from models.learning.catalog import catalog
from models.learning.progress import progress
from models.learning.sessions import sessions
from models.learning.stats import stats
from models.projection.driver import Driver
from models.projection.projector import Projector
from models.projection.row import Table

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
def _driver(projector: Projector) -> Driver:
    return Driver(projector, Calendar())


def apply(cursor: Any, projector: Projector, event: Event) -> None:
    driver, decoded = _driver(projector), [(Entry(0, "", "", ""), event)]
    for table, keys in driver.keys(decoded).items():
        driver.rows[table].clear()
        stored = driver.rows[table].stored = {}
        for key in keys:
            cursor.execute(_statements(table)[0], key)
            if found := cursor.fetchone():
                stored[key] = table.row(*(found.values() if isinstance(found, dict) else found))
    driver.apply(decoded)
    for change in driver.changes():
        values = [json.dumps(value) if isinstance(value, dict) else value for value in astuple(change.after)]
        cursor.execute(_statements(change.table)[1], values)
