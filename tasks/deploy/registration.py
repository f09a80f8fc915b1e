"""Checking this process against the database's schema and calendar, and recording projectors' versions and lanes."""

from collections.abc import Collection

import msgspec

from models.events.calendar import Calendar
from models.projection.projector import Projector
from tasks.db import migrations, search_path
from tasks.db.database import Transaction
from tasks.db.errors import Problem
from tasks.journal.entries import HEAD
from tasks.projection import checkpoints, lane_count
from tasks.refold import rebuild_jobs
from tasks.runtime.service import Service

_ADD = f"""
    WITH added AS (
        INSERT INTO projection_engine.projectors
            (name, version, declared_lanes, history_through, columns, migrated_columns)
        VALUES (%(name)s, %(version)s, %(lanes)s, {HEAD}, %(columns)s::text[], %(columns)s::text[])
        ON CONFLICT DO NOTHING RETURNING name
    )
    INSERT INTO projection_engine.checkpoints (projector, lane, lanes, position, caught_up)
    SELECT name, lane, %(lanes)s, 0, {HEAD} = 0
    FROM added, generate_series(0, %(lanes)s - 1) lane;
    UPDATE projection_engine.projectors SET owners = owners || %(owners)s::jsonb
    WHERE name = %(name)s AND NOT owners @> %(owners)s::jsonb
"""
_OWNED_TABLES = "SELECT jsonb_object_keys(owners) FROM projection_engine.projectors WHERE name = %s"
_RECORDED = """
    SELECT version, declared_lanes, lanes FROM projection_engine.projectors, projection_engine.checkpoints
    WHERE name = %s AND projector = name AND lane = 0
"""
_SET_DECLARED_LANES = "UPDATE projection_engine.projectors SET declared_lanes = %s WHERE name = %s"
_CALENDAR = "SELECT study_timezone, day_starts_at FROM projection_engine.calendar"
_SET_CALENDAR = "UPDATE projection_engine.calendar SET study_timezone = %s, day_starts_at = %s"


def check(service: Service) -> None:
    """Raise `Problem` if this process cannot work with the database."""
    calendar = migrations.up_to_date(service.database) and service.database.row(_CALENDAR)
    if not calendar:
        raise Problem("the database is not up to date; run `projections migrate`").public()
    search_path.check(service.database, service.registry.relations)
    if (recorded := Calendar(*calendar)) != service.settings.calendar:
        raise Problem(
            f"this process has {service.settings.calendar}, but the tables were built with {recorded}. "
            "Start it with those. Changing them takes a rebuild: "
            "while the database runs, run `projections migrate --adopt-calendar` with the new values"
        ).public()


def check_queues(service: Service, queues: Collection[str]) -> None:
    """A worker would listen on a mistyped queue for ever, and look healthy."""
    if queues and not set(queues) & set(service.registry.queues):
        raise Problem(f"there is no queue {', '.join(queues)}; there are {', '.join(service.registry.queues)}")


def register(service: Service) -> None:
    """Give new projectors their checkpoints, at the start of the journal."""
    for projector in service.registry.projectors.values():
        owned = service.database.values(_OWNED_TABLES, [projector.name])  # Not read, as one may be locked.
        for table in projector.tables:
            if table.name not in owned and service.database.value(f'SELECT EXISTS (SELECT FROM "{table.name}")'):
                raise Problem(
                    f"{table.name} has rows that {projector.name} did not write, so events would count twice; "
                    "keep the projector's old name, or give the table a new one, or stop its old writer and empty it"
                )
        owners = msgspec.json.encode({table.name: table.owner for table in projector.tables}).decode()
        declared = {"name": projector.name, "version": projector.version, "lanes": projector.lanes, "owners": owners}
        service.database.run(_ADD, declared | {"columns": sorted(projector.columns)})


def take_over(service: Service, queues: Collection[str]) -> None:
    """A worker starts on these queues: a higher version, other columns or other lanes take effect now."""
    check(service)
    register(service)
    for projector in service.registry.projectors.values():
        if projector.name in queues:
            with service.database.transaction() as tx:
                _take_over(service, tx, projector)


def _take_over(service: Service, tx: Transaction, projector: Projector) -> None:
    tx.advisory_lock(f"declare {projector.name}", wait=True)
    version, declared_lanes, lanes = tx.row(_RECORDED, [projector.name])
    if projector.version > version:
        rebuild_jobs.adopt_version(service, tx, projector)
        if projector.tables:
            rebuild_jobs.start(service, tx, projector)
    rebuild_jobs.adopt_columns(service, tx, projector)
    if projector.version >= version and projector.lanes != (lanes if projector.inline else declared_lanes):
        lane_count.request(service, tx, projector, projector.lanes)
        tx.run(_SET_DECLARED_LANES, [projector.lanes, projector.name])


def adopt_calendar(service: Service) -> None:
    calendar = service.settings.calendar
    with service.database.transaction() as tx:
        if Calendar(*tx.row(f"{_CALENDAR} FOR UPDATE")) != calendar:
            for projector in sorted(service.registry.projectors.values(), key=lambda one: not one.inline):
                checkpoints.lock_all(service, tx, projector.name)
            tx.run(_SET_CALENDAR, [calendar.timezone, calendar.day_starts_at])
            for projector in service.registry.with_rows():
                rebuild_jobs.owe(tx, projector, f"the calendar changed to {calendar}")
                rebuild_jobs.start(service, tx, projector)
