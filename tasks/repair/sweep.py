"""Beat's rounds: find the work that PostgreSQL says is waiting, whatever became of its wake-ups."""

from dataclasses import replace

from models.projector import Projector
from tasks import checkpoints, control, dead_letters, erasure, rebuilds, retries
from tasks.service import Service
from tasks.work import PUBLISH_DEAD_LETTERS, project_lane, retry_parked

_BEHIND = """
    SELECT lane FROM projection_engine.checkpoints JOIN projection_engine.projectors ON name = projector
    WHERE name = %s AND paused IS NULL AND position < (SELECT position FROM projection_engine.head)
"""
_SHUT_OUT = "UPDATE projection_engine.projectors SET shut_out = %s, shut_out_at = now() WHERE name = %s"
_PRUNE = """
    DELETE FROM projection_engine.rejected WHERE rejected_at < now() - %(days)s * interval '1 day';
    DELETE FROM projection_engine.dead_letters
    WHERE state IN ('resolved', 'discarded') AND closed_at < now() - %(days)s * interval '1 day'
      AND id NOT IN (SELECT dead_letter_id FROM projection_engine.parked);
    DELETE FROM projection_engine.rebuilds WHERE finished_at < now() - %(days)s * interval '1 day';
    DELETE FROM projection_engine.rebuild_chunks
    WHERE rebuild_id IN (SELECT id FROM projection_engine.rebuilds WHERE state <> 'running');
    DELETE FROM projection_engine.folds_in_progress WHERE started_at < now() - interval '1 day';
    DELETE FROM projection_engine.bridges WHERE reported_at < now() - %(days)s * interval '1 day'
"""


def wake_lanes(service: Service, projector: Projector) -> None:
    behind = service.database.values(_BEHIND, [projector.name])
    service.wake([project_lane(projector.name, lane, insist=True) for lane in behind])


def sweep(service: Service, projector: Projector) -> None:
    """Runs on the projector's own queue, so a worker that serves only that queue heals it too."""
    try:
        checkpoints.check_may_write(service, service.database, projector)
    except checkpoints.ShutOut as shut_out:
        service.database.run(_SHUT_OUT, [shut_out.reason, projector.name])
        raise
    service.database.cut_off_frozen()
    wake_lanes(service, projector)
    control.replace_lanes(service, projector)
    if retries.due(service.database, projector):
        service.wake([retry_parked(projector.name)])
    for rebuild in rebuilds.progress(service.database):
        if rebuild["projector"] == projector.name:
            service.wake(rebuilds.runners(rebuild))


def maintain(service: Service) -> None:
    if service.settings.uses_pubsub and dead_letters.unpublished(service, 1):
        service.wake([replace(PUBLISH_DEAD_LETTERS, insist=True)])
    erasure.finish_all(service)


def prune(service: Service) -> None:
    service.database.run(_PRUNE, {"days": service.settings.retention_days})
