"""Bringing a database up to date: a step of its own, in one transaction, under a lock."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

import psycopg2
import sqlalchemy as sa
import tzdata
from alembic import command
from alembic.config import Config

from models.calendar import ZONE_NAMES, offset_periods
from tasks import arrays, registration, tables
from tasks.database import Database, Transaction, translated
from tasks.errors import Problem
from tasks.service import Service

ZONE_YEARS = 12

_SET_CALENDAR = """
    INSERT INTO projection_engine.calendar (study_timezone, day_starts_at) VALUES (%s, %s) ON CONFLICT DO NOTHING
"""
_NEW_ZONES = "UPDATE projection_engine.calendar SET zones_version = %(version)s WHERE zones_version <> %(version)s"
_SET_OFFSETS = """
    DELETE FROM projection_engine.zone_offsets;
    INSERT INTO projection_engine.zone_offsets
    SELECT zone, coalesce(since, '-infinity'), seconds * interval '1 second'
    FROM unnest(%s::text[], %s::timestamptz[], %s::float[]) AS sent (zone, since, seconds)
"""


def migrate(service: Service, *, adopt_calendar: bool = False) -> None:
    calendar = service.settings.calendar
    with connected(service.database) as connection:
        tx = Transaction(connection.connection.dbapi_connection)
        if (encoding := tx.value("SHOW server_encoding")) != "UTF8":
            raise Problem(f"the database's encoding is {encoding}, and events can hold any text; create it as UTF8")
        tx.claim("migrate", wait=True)
        if (registration.revision(tx) or "") < registration.latest_revision():
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(registration.MIGRATIONS).replace("%", "%%"))
            command.upgrade(config, "head")
        outside = [
            one for one in service.registry.projectors.values() if not all(table.built_in for table in one.tables)
        ]
        tables.create_missing(connection, outside)
        tx.run(_SET_CALENDAR, [calendar.timezone, calendar.day_starts_at])
        _refresh_zones(tx)
    registration.register(service)
    if adopt_calendar:
        registration.adopt_calendar(service)
    registration.check(service)


@contextmanager
def connected(database: Database) -> Iterator[sa.Connection]:
    """A transaction for SQLAlchemy and Alembic, which only the schema needs."""
    engine = sa.create_engine(
        "postgresql+psycopg2://", creator=database.connect, poolclass=sa.NullPool, isolation_level="READ COMMITTED"
    )
    try:
        with engine.begin() as connection:
            yield connection
    except sa.exc.DBAPIError as error:
        cause = translated(error.orig) if isinstance(error.orig, psycopg2.OperationalError) else error.orig
        raise Problem(f"the migration failed and changed nothing: {cause}") from None


def _refresh_zones(tx: Transaction) -> None:
    year = datetime.now(UTC).year
    if tx.run(_NEW_ZONES, {"version": f"{tzdata.IANA_VERSION} from {year}"}).rowcount:
        start, end = datetime(year - 1, 12, 1, tzinfo=UTC), datetime(year + ZONE_YEARS, 1, 1, tzinfo=UTC)
        periods = [
            (name, since, offset.total_seconds())
            for name in ZONE_NAMES
            for since, offset in offset_periods(name, start, end)
        ]
        tx.run(_SET_OFFSETS, [arrays.array(column) for column in zip(*periods, strict=True)])
