"""Wake-ups. The work itself is recorded in PostgreSQL, so any of these may be lost, late or repeated."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

MAINTENANCE_QUEUE = "maintenance"
CACHE_QUEUE = "cache"
BIGQUERY_QUEUE = "bigquery"
SLICE_SECONDS = 1.0  # How long a task keeps a worker before it queues up again behind the others.


@dataclass(frozen=True)
class Work:
    task: str
    queue: str
    arguments: Mapping[str, str | int] = field(default_factory=dict)
    merge: str | None = None  # While a task with this name waits in the queue, another is not sent.
    delay: float = 0
    insist: bool = False  # Send it even so: the one that was waiting may have been lost.


Wake = Callable[[Iterable[Work]], None]

# Not a task: tells whoever follows the journal that it has grown.
APPENDED = Work("projections:appended", "")
INVALIDATE = Work("projections.invalidate_cache", CACHE_QUEUE, merge="invalidate", delay=0.2)
SCAN = Work("projections.scan_cache", CACHE_QUEUE, merge="scan", delay=1)
PUBLISH_DEAD_LETTERS = Work("projections.publish_dead_letters", MAINTENANCE_QUEUE, merge="publish")


def project_key(projector: str, ordering_key: str, lane: int) -> Work:
    arguments = {"projector": projector, "ordering_key": ordering_key}
    return Work("projections.project", projector, arguments, merge=f"{projector} {lane}")


def project_lane(projector: str, lane: int, *, insist: bool = False) -> Work:
    arguments: dict[str, str | int] = {"projector": projector, "lane": lane}
    return Work("projections.project", projector, arguments, merge=f"{projector} {lane}", insist=insist)


def retry_parked(projector: str, delay: float = 0) -> Work:
    return Work("projections.retry_parked", projector, {"projector": projector}, delay=delay)


def rebuild_chunks(projector: str, rebuild_id: int, runner: int) -> Work:
    arguments: dict[str, str | int] = {"projector": projector, "rebuild_id": rebuild_id, "runner": runner}
    return Work("projections.rebuild_chunks", projector, arguments)
