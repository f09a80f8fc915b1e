"""The second step of a reload, once only the new code runs: rebuild the tables whose rows the edit changes.

It compares rows, not code, so it needs no record of earlier code and notices an edit in any file.
"""

import logging
from collections.abc import Iterator
from time import sleep

from models.quantities import counted
from tasks.deploy import plan
from tasks.derived import failed, records
from tasks.journal import entries
from tasks.operations.reread import reread
from tasks.projection import checkpoints, parking, projector_state, watermarks
from tasks.queries.status import status
from tasks.reactions import deployment as reactions
from tasks.refold import rebuild_jobs, retries
from tasks.runtime.service import Service
from workers.local.reload.deploying import REBUILDING, own_projectors

log = logging.getLogger(__package__)

_POLL_SECONDS = 0.05
_EDITED = "its code gives other rows"


def refresh(service: Service) -> None:
    database, registry = service.database, service.registry
    for reaction in registry.reactions.values():
        reactions.after_edit(service, reaction)
    rebuilt = {*_start_rebuilds(service), *_reread(service)}
    head = entries.head(database)
    while any(_can_end(service, one) for one in rebuild_jobs.progress(database)) or _is_catching_up(service, head):
        sleep(_POLL_SECONDS)
    for projector in registry.with_rows():
        for key in checkpoints.parked_keys(database, projector) if projector.name not in rebuilt else ():
            retries.attempt(service, projector, key)
        if parked := checkpoints.parked_keys(database, projector):
            cause = ", ".join(parking.in_own_words(parking.causes(database, projector)))
            log.error("%s has parked %s, as %s", projector.name, counted(len(parked), "key"), cause)
    log.info("Up to date")


def _start_rebuilds(service: Service) -> Iterator[str]:
    database, own = service.database, own_projectors(service)
    states = projector_state.of_all(database)
    for projector in dict.fromkeys([*own, *service.registry.with_rows()]):
        owed = states[projector.name].rebuild_owed  # Restart it, since older code may have done part.
        if owed or (projector in own and plan.changes_rows(service, projector)):
            with database.transaction() as tx:
                checkpoints.lock_all(service, tx, projector.name)
                rebuild_jobs.owe(service, tx, projector, owed or _EDITED)
            if not owed:
                log.info(REBUILDING, projector.name, _EDITED)
            yield projector.name
        elif not projector.time_order:
            watermarks.forget_all(database, projector)  # They would be stale if time order came back.
    for name, derived in service.registry.derived.items():
        if failed.counts(database, name)[0] or plan.changes_rows(service, derived):
            rebuild_jobs.request(service, [name])
            log.info(REBUILDING, name, _EDITED)
            yield name


def _reread(service: Service) -> list[str]:
    """Reread the stored events, but delete none: a half-written reader must not cause the loss of an event."""
    report = reread(service, apply=True, may_delete=False)
    if deleted := report.erased + report.duplicates:
        log.warning(
            "Not all stored events were read again, since that would delete %s as repeated or erased; "
            "`projections events reread` does so",
            counted(deleted, "event"),
        )
    if report.unreadable:
        log.warning(
            "This code rejects %s, which it leaves unchanged; `projections events reread` says why",
            counted(report.unreadable, "stored event"),
        )
    for name in report.projectors:
        log.info(REBUILDING, name, "stored events are read differently")
    return report.projectors


def _is_catching_up(service: Service, position: int) -> bool:
    """Whether a projector is still behind `position`. A new or renamed projector catches up without a rebuild."""
    names = {projector.name for projector in service.registry.with_rows()}
    working = (one for one in status(service, position).projectors if one.state in ("running", "catching_up"))
    return any(one.pending_events and one.name in names and not one.troubles for one in working)


def _can_end(service: Service, rebuild: rebuild_jobs.Rebuild) -> bool:
    """False for the rebuild of a paused derived table, which waits until the operator resumes it."""
    return not ((record := records.of(service.database, rebuild["projector"])) and record.paused)
