"""BigQuery as a destination of the outbox: a sink for each table, and one that deletes erased users."""

from tasks.bigquery import claims, deleting, maintenance, sending, switch
from tasks.bigquery.journal_export import ANALYTICS
from tasks.bigquery.settings import BIGQUERY_QUEUE, settings_of
from tasks.outbox.sink import Destination
from tasks.projection import checkpoints
from tasks.runtime.service import Service


def destination(service: Service) -> Destination:
    seconds, timeout = service.timing.task_slice, settings_of(service).bq_sync_timeout_seconds
    return Destination(
        BIGQUERY_QUEUE,
        BIGQUERY_QUEUE,
        [*(sending.sink(service, export) for export in service.registry.exports.values()), deleting.SINK],
        seconds,
        silence=6 * timeout,
        recheck=service.timing.bigquery_stuck,
        longest=seconds + 3 * timeout,
        has_status=True,
        before=_prepare,
        after=maintenance.tidy,
    )


def _prepare(service: Service) -> None:
    switch.switch_on(service, only_new=True)
    claims.recover(service.database)
    # An appender or beat whose settings lack the sync does not wake the analytics projector, so the flush does.
    if analytics := service.registry.projectors.get(ANALYTICS):
        checkpoints.wake_behind(service, analytics)
