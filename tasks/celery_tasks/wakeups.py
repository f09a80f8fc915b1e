"""The tasks that the service sends to itself."""

from functools import partial

from tasks.celery_tasks.decorators import wake_up
from tasks.operations import archiving, expiring, sampling
from tasks.operations import sweep as periodic
from tasks.outbox import waking
from tasks.projection import lanes
from tasks.refold import rebuild_worker, retries
from tasks.runtime.service import Service


@wake_up
def project(service: Service, projector: str, lane: int = 0) -> None:
    lanes.project(service, service.registry.projector(projector), lane)


@wake_up
def retry_parked(service: Service, projector: str) -> None:
    retries.retry_due(service, service.registry.projector(projector))


@wake_up
def rebuild_chunks(service: Service, projector: str, rebuild_id: int, runner: int) -> None:
    rebuild_worker.run(service, service.registry.projector(projector), rebuild_id, runner)


@wake_up
def sweep(service: Service, projector: str) -> None:
    periodic.sweep(service, service.registry.projector(projector))


@partial(wake_up, acks_late=False)
def verify_sample(service: Service, projector: str) -> None:
    sampling.verify_sample(service, service.registry.projector(projector))


@wake_up
def deliver(service: Service, destination: str) -> None:
    waking.deliver(service, destination)


@wake_up
def maintain(service: Service) -> None:
    periodic.maintain(service)


@wake_up
def archive_old_events(service: Service) -> None:
    archiving.archive_when_due(service)


@wake_up
def redact_expired(service: Service) -> None:
    expiring.redact_expired(service)


@wake_up
def prune(service: Service) -> None:
    periodic.prune(service)
