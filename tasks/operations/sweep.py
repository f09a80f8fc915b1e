"""Beat's periodic tasks: find the work that PostgreSQL says is waiting, in case its wake-up was lost."""

from contextlib import ExitStack
from dataclasses import replace

from models.projection.projector import Projector
from tasks.ingest import notices, quarantine, rejected, resent, unapplied
from tasks.journal import damage, gap_search, segments
from tasks.journal.selection import Selection
from tasks.operations import erasure, readmission, retention
from tasks.projection import checkpoints, dead_letters, lane_count, parked_keys, parking, projector_state
from tasks.refold import rebuild_jobs
from tasks.runtime.extension import extensions_of
from tasks.runtime.service import Service
from tasks.runtime.wakeups import project_lane, retry_parked


def sweep(service: Service, projector: Projector) -> None:
    """Wake a projector's waiting work. It runs on the projector's queue, so it needs no worker of another queue."""
    service = service.with_short_lock_timeout()
    with service.database.transaction() as tx:
        service.database.cut_off_frozen(tx)
        rebuild_jobs.adopt_columns(service, tx, projector)  # This worker may have started before `migrate` ran.
        if not (lanes := checkpoints.read(service, tx, [projector])):
            return checkpoints.check_known(tx, projector.name)
        retries_are_due, rebuilds = parked_keys.due(tx, projector), rebuild_jobs.progress(tx)
    if lanes[0].fenced and (fenced := _record_refusal(service, projector)):
        raise checkpoints.Fenced(fenced)
    if lanes[0].paused:
        parking.lift_cap(service, projector)
    else:
        behind = (project_lane(projector.name, lane.number) for lane in lanes if lane.position < lane.head)
        service.wake(replace(one, merge=None) for one in behind)  # Unmerged, in case the queued task was lost.
    if lanes[0].barrier is not None:
        lane_count.replace_if_due(service, projector)
    if retries_are_due:
        service.wake([retry_parked(projector.name)])
    for rebuild in rebuilds:
        if rebuild["projector"] == projector.name:
            service.wake(rebuild_jobs.first_tasks(rebuild))


def _record_refusal(service: Service, projector: Projector) -> str | None:
    """Record and return why this process is fenced. It checks again under the lock, as a deploy may have just ended."""
    with service.database.transaction() as tx:
        projector_state.lock(tx, projector.name)
        if fenced := next((lane.fenced for lane in checkpoints.read(service, tx, [projector])), None):
            projector_state.shut_out(tx, projector.name, fenced)
    return fenced


def maintain(service: Service) -> None:
    with ExitStack() as finally_run:  # The callbacks run last, in reverse order, even if an earlier step fails.
        for step in (gap_search.find_next_events, resent.among_all):
            finally_run.callback(step, service)
        for step in (readmission.append_held, erasure.finish_all, retention.erase_when_due):
            finally_run.callback(step, service)
        for extension in extensions_of(service):
            extension.on_maintenance(service)
        unapplied.notice_the_overdue(service)
        _watch_the_archive(service)


def _watch_the_archive(service: Service) -> None:
    """Search for damaged segments, and retry the work that waited for a segment which is now repaired."""
    database = service.database
    damage.search(service)
    damage.note(database, [*parking.awaited_segments(database), *quarantine.awaited_segments(database)])
    for number in damage.mended(database):
        parking.retry_those_failing(database, cause := segments.why_damaged(number))
        rejected.retry(service, Selection(error=cause))
        damage.forget(database, number)


def prune(service: Service) -> None:
    for of_table in (quarantine.prune, dead_letters.prune, rebuild_jobs.prune, notices.prune):
        of_table(service.database, service.settings.retention_days)
