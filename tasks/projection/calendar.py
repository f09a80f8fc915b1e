"""The calendar that the tables were built with, and the zones' offsets that views read."""

from datetime import UTC, datetime
from functools import cache

import tzdata

from models.events.calendar import ZONE_NAMES, Calendar, offset_periods
from tasks.db import arrays
from tasks.db.database import Statements
from tasks.runtime.service import Service

ZONE_YEARS = 12

_ADD = """
    INSERT INTO projection_engine.calendar (study_timezone, day_starts_at) VALUES (%s, %s) ON CONFLICT DO NOTHING
"""
_ZONES_VERSION = "SELECT zones_version FROM projection_engine.calendar"
_NEW_ZONES = "UPDATE projection_engine.calendar SET zones_version = %(version)s WHERE zones_version <> %(version)s"
_SET_OFFSETS = """
    DELETE FROM projection_engine.zone_offsets;
    INSERT INTO projection_engine.zone_offsets
    SELECT zone, coalesce(since, '-infinity'), seconds * interval '1 second'
    FROM unnest(%s::text[], %s::timestamptz[], %s::float[]) AS sent (zone, since, seconds)
"""
_RECORDED = "SELECT study_timezone, day_starts_at FROM projection_engine.calendar"
_REPLACE = "UPDATE projection_engine.calendar SET study_timezone = %s, day_starts_at = %s"


def recorded(tx: Statements, *, lock: bool = False) -> Calendar | None:
    row = tx.row(f"{_RECORDED} FOR UPDATE" if lock else _RECORDED)
    return Calendar(*row) if row else None


def replace(tx: Statements, calendar: Calendar) -> None:
    tx.run(_REPLACE, [calendar.timezone, calendar.day_starts_at])


def record(service: Service) -> None:
    """Record the calendar if it is new, and the zones' offsets. Computing them is slow, so it precedes any lock."""
    calendar, year = service.settings.calendar, service.now().year
    if service.database.value(_ZONES_VERSION) == (
        version := f"{tzdata.IANA_VERSION}, {len(ZONE_NAMES)} zones, from {year}"
    ):
        return
    periods = _offset_periods(year)
    with service.database.transaction(by_key=False) as tx:
        tx.run(_ADD, [calendar.timezone, calendar.day_starts_at])
        if tx.run(_NEW_ZONES, {"version": version}).rowcount:
            tx.run(_SET_OFFSETS, arrays.columns(periods))


@cache
def _offset_periods(year: int) -> list[tuple[str, datetime | None, float]]:
    start, end = datetime(year - 1, 12, 1, tzinfo=UTC), datetime(year + ZONE_YEARS, 1, 1, tzinfo=UTC)
    return [
        (name, since, offset.total_seconds())
        for name in ZONE_NAMES
        for since, offset in offset_periods(name, start, end)
    ]
