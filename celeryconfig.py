"""Celery's settings: queues, routes and beat's schedule. They follow from the projectors that are declared."""

from typing import Any

from kombu import Queue

from tasks.work import BIGQUERY_QUEUE, CACHE_QUEUE, MAINTENANCE_QUEUE
from workers import transport
from workers.bootstrap import exiting_on_problem, service
from workers.broker import connection_config

with exiting_on_problem():
    _settings, _registry = service().settings, service().registry

transport.install()
globals().update(connection_config(_settings))

task_queues = [Queue(name, routing_key=name) for name in _registry.queues]
task_default_queue = MAINTENANCE_QUEUE


def _to_its_projector(name: str, args: Any, kwargs: Any, *_: Any, **__: Any) -> dict[str, str] | None:
    folds = name.removeprefix("projections.") in ("project", "sweep", "retry_parked", "rebuild_chunks", "verify_sample")
    return {"queue": kwargs["projector"]} if folds and "projector" in (kwargs or {}) else None


task_routes = [
    _to_its_projector,
    {"projections.*_cache": {"queue": CACHE_QUEUE}, "projections.bq_*": {"queue": BIGQUERY_QUEUE}},
]

# A task whose process dies goes back to its queue at once, which is how the search for a deadly event goes on.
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
    """A round that has waited for several more to be sent is of no use."""
    options = {"expires": max(3 * seconds, 30)}
    return {"task": f"projections.{task}", "schedule": seconds, "kwargs": kwargs, "options": options}


# The schedule is kept in memory, so beat needs no disk, and two of them only do each round twice.
beat_scheduler = "celery.beat:Scheduler"
beat_max_loop_interval = 5
beat_schedule = {
    "maintain": _every(_settings.flush_interval_seconds, "maintain"),
    "sweep the cache": _every(_settings.flush_interval_seconds, "sweep_cache"),
    "flush to BigQuery": _every(_settings.bq_sync_interval_seconds, "bq_flush"),
    "prune": _every(min(600, _settings.retention_days * 86_400), "prune"),
}
for _name, _projector in _registry.projectors.items():
    _period = _projector.poll_interval or _settings.flush_interval_seconds
    beat_schedule[f"sweep {_name}"] = _every(_period, "sweep", projector=_name)
    if _projector.tables and _settings.verify_interval_seconds:
        beat_schedule[f"verify {_name}"] = _every(_settings.verify_interval_seconds, "verify_sample", projector=_name)
