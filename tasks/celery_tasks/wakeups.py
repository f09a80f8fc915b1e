"""The tasks that the service sends to itself."""

from functools import partial

from models.keys import slot_of
from tasks import cache, lanes, rebuild_runs, retries, verification
from tasks import sweep as rounds
from tasks.declared.kinds import wake_up
from tasks.service import Service


@wake_up
def project(service: Service, projector: str, ordering_key: str | None = None, lane: int = 0) -> None:
    slot = lane if ordering_key is None else slot_of(ordering_key)  # A lane's number is its first slot.
    lanes.project(service, service.registry.projector(projector), slot)


@wake_up
def retry_parked(service: Service, projector: str) -> None:
    retries.retry_due(service, service.registry.projector(projector))


@wake_up
def rebuild_chunks(service: Service, projector: str, rebuild_id: int, runner: int) -> None:
    rebuild_runs.run(service, service.registry.projector(projector), rebuild_id, runner)


@wake_up
def sweep(service: Service, projector: str) -> None:
    rounds.sweep(service, service.registry.projector(projector))


@partial(wake_up, acks_late=False)
def verify_sample(service: Service, projector: str) -> None:
    verification.verify_sample(service, service.registry.projector(projector))


@wake_up
def invalidate_cache(service: Service) -> None:
    cache.invalidate(service)


@wake_up
def scan_cache(service: Service) -> None:
    cache.scan(service)


@wake_up
def sweep_cache(service: Service) -> None:
    cache.invalidate(service)
    cache.scan(service)


@wake_up
def publish_dead_letters(service: Service) -> None:
    if service.settings.uses_pubsub:
        # Google's libraries are large, so only a process that needs them loads them.
        from tasks.pubsub import dead_letters

        dead_letters.publish_dead_letters(service)


@wake_up
def maintain(service: Service) -> None:
    rounds.maintain(service)


@wake_up
def prune(service: Service) -> None:
    rounds.prune(service)
