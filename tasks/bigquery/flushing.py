"""BigQuery as a destination of the outbox: a sink for each table, one for erased users and one for redactions."""

from tasks.bigquery import claims, deleting, maintenance, redacting, sending, switch
from tasks.bigquery.journal_export import ANALYTICS
from tasks.bigquery.settings import BIGQUERY_QUEUE, settings_of
from tasks.outbox.sink import Destination
from tasks.projection import checkpoints
from tasks.runtime.service import Service


def destination(service: Service) -> Destination:
    seconds, timeout = service.timing.task_slice, settings_of(service).bq_sync_timeout_seconds
    sinks = [sending.sink(service, export) for export in service.registry.exports.values()]
    return Destination(
        BIGQUERY_QUEUE,
        BIGQUERY_QUEUE,
        [*sinks, deleting.SINK, redacting.SINK],
        seconds,
        silence=6 * timeout,
        recheck=service.timing.bigquery_stuck,
        longest=seconds + 3 * timeout,
        has_status=True,
        before=_prepare,
        after=lambda service: maintenance.tidy(service) or redacting.has_more(service),
    )


def _prepare(service: Service) -> None:
    switch.switch_on(service, only_new=True)
    claims.recover(service.database)
    redacting.advance(service)
    # An appender or beat whose settings lack the sync does not wake the analytics projector, so the flush does.
    if analytics := service.registry.projectors.get(ANALYTICS):
        checkpoints.wake_behind(service, analytics)
