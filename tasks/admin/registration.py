"""Agreeing with the database on its schema, its calendar, and each projector's version and lanes."""

from collections.abc import Collection
from functools import cache
from pathlib import Path

import msgspec

from models.calendar import Calendar
from models.projector import Projector
from tasks import checkpoints, control, rebuilds
from tasks.database import Statements, Transaction
from tasks.errors import Problem
from tasks.service import Service

# A wheel carries the migrations inside this package; a checkout has them beside it.
_PACKAGE = Path(__file__).parent
MIGRATIONS = _PACKAGE / "alembic" if (_PACKAGE / "alembic").is_dir() else _PACKAGE.parent / "alembic"

_ADD = """
    WITH added AS (
        INSERT INTO projection_engine.projectors (name, version, declared_lanes)
        VALUES (%(name)s, %(version)s, %(lanes)s) ON CONFLICT DO NOTHING RETURNING name
    )
    INSERT INTO projection_engine.checkpoints (projector, lane, lanes, position, caught_up)
    SELECT name, lane, %(lanes)s, 0, head.position = 0
    FROM added, projection_engine.head, generate_series(0, %(lanes)s - 1) lane;
    UPDATE projection_engine.projectors SET owners = owners || %(owners)s::jsonb
    WHERE name = %(name)s AND NOT owners @> %(owners)s::jsonb
"""
_FILLED_BY_ANOTHER = """
    SELECT NOT EXISTS (SELECT FROM projection_engine.projectors WHERE name = %s AND owners ? %s)
           AND EXISTS (SELECT FROM "{}")
"""
_RECORDED = """
    SELECT version, declared_lanes, lanes FROM projection_engine.projectors, projection_engine.checkpoints
    WHERE name = %s AND projector = name AND lane = 0
"""
_SET_VERSION = """
    UPDATE projection_engine.projectors SET version = %(version)s, shut_out = NULL, shut_out_at = NULL
    WHERE name = %(name)s;
    DELETE FROM projection_engine.time_marks WHERE projector = %(name)s
"""
_SET_DECLARED_LANES = "UPDATE projection_engine.projectors SET declared_lanes = %s WHERE name = %s"
_CALENDAR = "SELECT study_timezone, day_starts_at FROM projection_engine.calendar"
_SET_CALENDAR = "UPDATE projection_engine.calendar SET study_timezone = %s, day_starts_at = %s"


@cache
def latest_revision() -> str:
    """Revisions are numbered, so that this check needs no Alembic and a newer database is recognised as such."""
    return max(path.name[:4] for path in (MIGRATIONS / "versions").glob("[0-9]*.py"))


def revision(tx: Statements) -> str | None:
    migrated = tx.value("SELECT to_regclass('projection_engine.alembic_version')")
    return tx.value("SELECT version_num FROM projection_engine.alembic_version") if migrated else None


def check(service: Service) -> None:
    """Raise `Problem` if this process cannot work with the database."""
    calendar = (revision(service.database) or "") >= latest_revision() and service.database.row(_CALENDAR)
    if not calendar:
        raise Problem("the database is not up to date; run `projections migrate`")
    if (recorded := Calendar(*calendar)) != service.settings.calendar:
        raise Problem(
            f"this process has {service.settings.calendar}, but the tables were built with {recorded}. "
            "Start it with those. Changing them takes a rebuild: "
            "while the database runs, run `projections migrate --adopt-calendar` with the new values"
        )


def check_queues(service: Service, queues: Collection[str]) -> None:
    """A worker would listen on a mistyped queue for ever, and look healthy."""
    if queues and not set(queues) & set(service.registry.queues):
        raise Problem(f"there is no queue {', '.join(queues)}; there are {', '.join(service.registry.queues)}")


def register(service: Service) -> None:
    """Give new projectors their checkpoints, at the start of the journal."""
    for projector in service.registry.projectors.values():
        for table in projector.tables:
            if service.database.value(_FILLED_BY_ANOTHER.format(table.name), [projector.name, table.name]):
                raise Problem(
                    f"{table.name} has rows that {projector.name} did not write, so events would count twice; "
                    "keep the projector's old name, or give the table a new one, or stop its old writer and empty it"
                )
        owners = msgspec.json.encode({table.name: table.owner for table in projector.tables}).decode()
        declared = {"name": projector.name, "version": projector.version, "lanes": projector.lanes, "owners": owners}
        service.database.run(_ADD, declared)


def take_over(service: Service, queues: Collection[str]) -> None:
    """A worker starts on these queues: a higher version, or other lanes, take effect now that they can be served."""
    check(service)
    register(service)
    for projector in service.registry.projectors.values():
        if projector.name in queues:
            with service.database.transaction() as tx:
                _take_over(service, tx, projector)


def _take_over(service: Service, tx: Transaction, projector: Projector) -> None:
    tx.claim(f"declare {projector.name}", wait=True)
    version, declared_lanes, lanes = tx.row(_RECORDED, [projector.name])
    if projector.version > version:
        adopt_version(service, tx, projector)
        if projector.tables:
            rebuilds.start(service, tx, projector)
    if projector.version >= version and projector.lanes != (lanes if projector.inline else declared_lanes):
        control.ask_for_lanes(service, tx, projector, projector.lanes)
        tx.run(_SET_DECLARED_LANES, [projector.lanes, projector.name])


def adopt_version(service: Service, tx: Transaction, projector: Projector) -> None:
    """With every lane locked, so that no other version's write lands after this one's rebuild has looked."""
    checkpoints.lock_all(service, tx, projector.name)
    tx.run(_SET_VERSION, {"name": projector.name, "version": projector.version})


def adopt_calendar(service: Service) -> None:
    calendar = service.settings.calendar
    with service.database.transaction() as tx:
        if Calendar(*tx.row(f"{_CALENDAR} FOR UPDATE")) != calendar:
            for name in sorted(
                service.registry.projectors, key=lambda name: not service.registry.projectors[name].inline
            ):
                checkpoints.lock_all(service, tx, name)
            tx.run(_SET_CALENDAR, [calendar.timezone, calendar.day_starts_at])
            for projector in service.registry.with_rows():
                rebuilds.start(service, tx, projector)
