"""Checking that this process fits its database and broker, and recording projectors' versions and lanes."""

from collections.abc import Collection

from models.projection.projector import Projector
from tasks.db import migrations, search_path
from tasks.db.database import Transaction
from tasks.db.errors import Outage, Problem
from tasks.projection import calendar, checkpoints, lane_count, projector_state
from tasks.refold import rebuild_jobs
from tasks.runtime.service import Service

_MAY_READ_ID = "SELECT has_function_privilege('pg_control_system()', 'EXECUTE')"
# A standby has the system identifier of its primary, so the id survives a failover, but not pg_upgrade.
_DATABASE_ID = "SELECT system_identifier || '/' || current_database() FROM pg_control_system()"


def check(service: Service) -> None:
    """Raise `Problem` if this process cannot work with the database."""
    if not (recorded := migrations.up_to_date(service.database) and calendar.recorded(service.database)):
        raise Problem("the database is not up to date; run `projections migrate`").public()
    search_path.check(service.database, service.registry.relations)
    if recorded != service.settings.calendar:
        raise Problem(
            f"this process has {service.settings.calendar}, but the tables were built with {recorded}. "
            "Start it with those. Changing them takes a rebuild: "
            "while the database runs, run `projections migrate --adopt-calendar` with the new values"
        ).public()


def check_broker(service: Service) -> None:
    """Raise `Outage` while workers of another database use the broker, since they would run this one's commands."""
    if (announced := service.heartbeats.announced_databases()) and (own := database_id(service)) and announced != {own}:
        raise Outage(
            "workers of another PostgreSQL database use this broker; stop them, "
            "or give each deployment its own CELERY_BROKER_URL"
        ).public()


def database_id(service: Service) -> str | None:
    """None if the provider has revoked the privilege, which every role has by default."""
    return service.database.value(_DATABASE_ID) if service.database.value(_MAY_READ_ID) else None


def check_queues(service: Service, queues: Collection[str]) -> None:
    """Raise `Problem` if none of the queues exists. A worker on a mistyped queue would look healthy and do nothing."""
    if queues and not set(queues) & set(service.registry.queues):
        raise Problem(f"there is no queue {', '.join(queues)}; there are {', '.join(service.registry.queues)}")


def register(service: Service) -> None:
    """Give new projectors their checkpoints, at the start of the journal."""
    for projector in service.registry.projectors.values():
        owned = projector_state.of(service.database, projector.name).owners  # Skipped below: one may be locked.
        for table in projector.tables:
            if table.name not in owned and service.database.value(f'SELECT EXISTS (SELECT FROM "{table.name}")'):
                raise Problem(
                    f"{table.name} has rows that {projector.name} did not write, so events would count twice; "
                    "keep the projector's old name, or give the table a new one, or stop its old writer and empty it"
                )
        projector_state.add(service.database, projector)


def record_checked_types(service: Service) -> None:
    """Only `migrate` calls this, so that an old worker that restarts cannot lift a rule.

    A projector that is not loaded counts as retired only when its tables are gone, since its module may be forgotten.
    """
    for name, state in projector_state.of_all(service.database).items():
        if projector := service.registry.projectors.get(name):
            projector_state.record_checked_types(service.database, projector)
        elif not state.existing_tables:
            projector_state.clear_checked_types(service.database, state)


def take_over(service: Service, queues: Collection[str]) -> None:
    """Called when a worker starts. Its projectors' higher versions, new columns and lane counts take effect."""
    check(service)
    check_broker(service)
    register(service)
    for projector in service.registry.projectors.values():
        if projector.name in queues:
            with service.database.transaction() as tx:
                _take_over(service, tx, projector)


def _take_over(service: Service, tx: Transaction, projector: Projector) -> None:
    tx.advisory_lock(f"declare {projector.name}", wait=True)
    state = projector_state.of(tx, projector.name)
    lanes = len(checkpoints.of_lanes(tx, projector)) if projector.inline else state.declared_lanes
    if projector.version > state.version:
        rebuild_jobs.adopt_version(service, tx, projector)
        if projector.tables:
            rebuild_jobs.start(service, tx, projector)
    rebuild_jobs.adopt_columns(service, tx, projector)
    if projector.version >= state.version and projector.lanes != lanes:
        lane_count.request(service, tx, projector, projector.lanes)
        projector_state.declare_lanes(tx, projector)


def adopt_calendar(service: Service) -> None:
    """Record this process's calendar in the database, and owe every projector a rebuild if the calendar changed."""
    own = service.settings.calendar
    with service.database.transaction() as tx:
        if calendar.recorded(tx, lock=True) != own:
            checkpoints.lock_every_projector(service, tx)
            calendar.replace(tx, own)
            projector_state.clear_shut_out(tx)
            for projector in service.registry.with_rows():
                rebuild_jobs.owe(service, tx, projector, f"the calendar changed to {own}")
