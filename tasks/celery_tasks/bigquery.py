"""The BigQuery sync's tasks."""

from typing import Any

from tasks.bigquery import operations
from tasks.bigquery.settings import BIGQUERY_QUEUE, settings_of
from tasks.celery_tasks.decorators import command, wake_up
from tasks.outbox import waking
from tasks.runtime.service import Service


@wake_up
def bq_flush(service: Service) -> None:
    """Send what is queued for BigQuery, if the sync is enabled on the worker. The task has no result."""
    if settings_of(service).bq_sync_enabled:
        waking.deliver(service, BIGQUERY_QUEUE)


@command
def bq_status(service: Service) -> Any:
    """Return what `projections bq status --json` prints."""
    return operations.status(service)


@command
def bq_retry(service: Service, ids: list[int] | None = None) -> Any:
    """Queue the failed rows with these `ids` again, or all failed rows. Returns `retriedCount`."""
    return operations.retry(service, ids)


@command
def bq_clear_failed(service: Service, everything: bool = False) -> Any:
    """Drop the invalid rows; `everything` is the command's `--all`. Returns `clearedCount` and `keptCount`."""
    return operations.clear_failed(service, everything)
