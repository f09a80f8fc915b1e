"""Celery's settings: queues, routes and beat's schedule. They follow from the projectors that are declared."""

import sys
from typing import Any

if "workers.celery" not in sys.modules:  # `celery` without -A loads any `celeryconfig` that it can import.
    raise ModuleNotFoundError("this celeryconfig is only for `celery -A workers`", name=__name__)

from kombu import Queue

from tasks.operations.expiring import policy_of
from tasks.runtime.wakeups import MAINTENANCE_QUEUE
from workers.bootstrap import exiting_on_problem, service
from workers.fleet import transport
from workers.fleet.broker import connection_config

with exiting_on_problem():
    _settings, _registry = service().settings, service().registry

transport.install()
globals().update(connection_config(_settings))

task_queues = [Queue(name, routing_key=name) for name in _registry.queues]
task_default_queue = MAINTENANCE_QUEUE


def _to_the_projectors_queue(name: str, args: Any, kwargs: Any, *_: Any, **__: Any) -> dict[str, str] | None:
    is_per_projector = name.removeprefix("projections.") in (
        "project",
        "sweep",
        "retry_parked",
        "rebuild_chunks",
        "verify_sample",
    )
    return {"queue": kwargs["projector"]} if is_per_projector and "projector" in (kwargs or {}) else None


task_routes = [
    _to_the_projectors_queue,
    {one.routed: {"queue": one.queue} for one in _registry.extensions if one.routed},
]

# A task whose process dies goes back to its queue at once, so that the event behind the crash is isolated.
task_acks_late = True
task_reject_on_worker_lost = True
worker_lost_wait = 0.5
worker_concurrency = _settings.worker_count
worker_prefetch_multiplier = 1
worker_proc_alive_timeout = 30
worker_cancel_long_running_tasks_on_connection_loss = False
worker_send_task_events = True
worker_redirect_stdouts = False


def _every(seconds: float, task: str, **kwargs: str) -> dict[str, Any]:
    return {"task": f"projections.{task}", "schedule": seconds, "kwargs": kwargs}


beat_scheduler = "workers.fleet.beat:Scheduler"
beat_max_loop_interval = 5
beat_schedule = {
    "maintain": _every(_settings.flush_interval_seconds, "maintain"),
    **{task: _every(seconds, task) for one in _registry.extensions for task, seconds in one.periodic.items()},
    "prune": _every(min(600, _settings.retention_days * 86_400), "prune"),
}
if (_days := _settings.archive_after_days) is not None:
    # A tenth of the age, from 10 s to an hour. Rare runs find many events of a key to compress together.
    beat_schedule["archive"] = _every(min(max(_days * 8640, 10), 3600), "archive_old_events")
if policy_of(_registry.parser.codec):
    beat_schedule["redact"] = _every(_settings.flush_interval_seconds, "redact_expired")
for _name, _projector in _registry.projectors.items():
    beat_schedule[f"sweep {_name}"] = _every(service().sweep_interval(_projector), "sweep", projector=_name)
    if _projector.tables and _settings.verify_interval_seconds:
        beat_schedule[f"verify {_name}"] = _every(_settings.verify_interval_seconds, "verify_sample", projector=_name)
