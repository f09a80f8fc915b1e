"""The BigQuery sync's tasks."""

from typing import Any

from celery import current_task

from tasks.bigquery import flushing, operations
from tasks.celery_tasks.decorators import command, wake_up
from tasks.runtime.service import Service


@wake_up
def bq_flush(service: Service) -> None:
    flushing.flush_in_worker(service, current_task.request.hostname or "")


@command
def bq_status(service: Service) -> Any:
    return operations.status(service)


@command
def bq_retry(service: Service, ids: list[int] | None = None) -> Any:
    return operations.retry(service, ids)


@command
def bq_clear_failed(service: Service, everything: bool = False) -> Any:
    return operations.clear_failed(service, everything)
