"""Wake-ups: the tasks and signals that announce work. The work is in PostgreSQL, so any may be lost or repeated.

A wake-up's task names no user or other key, because no erasure reaches the broker's queues or Flower.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

MAINTENANCE_QUEUE = "maintenance"
MERGE_HEADER = "projections_merge"  # Carries `Work.merge` to the task.


@dataclass(frozen=True)
class Work:
    task: str
    queue: str
    arguments: Mapping[str, str | int] = field(default_factory=dict)
    merge: str | None = None  # The task is not sent while another task with this value waits in the queue.
    delay: float = 0
    unless: str | None = None  # The task is not sent while this lease is held. The runner gets a signal instead.


Wake = Callable[[Iterable[Work]], None]

# Work without a queue is a signal, which is published on the Redis channel that `task` names.
APPENDED = Work("projections:appended", "")
ADVANCED = Work("projections:advanced", "")  # A checkpoint has moved, which may end a wait for a write.
ROWS_CHANGED = "projections:rows"
PROJECT = "projections.project"  # A runner that has the lease gets the signal APPENDED in its place.
MAINTAIN = Work("projections.maintain", MAINTENANCE_QUEUE, merge="maintain")


def rows_changed(keys_by_table: str) -> Work:
    """The signal for changed rows, given their keys as JSON. A key's first part alone means all its owner's rows."""
    return Work(ROWS_CHANGED, "", {"data": keys_by_table})


def runner_lease(projector: str) -> str:
    return f"projections:runner:{projector}"


def project_lane(projector: str, lane: int, *, delay: float = 0) -> Work:
    arguments: dict[str, str | int] = {"projector": projector, "lane": lane}
    return Work(PROJECT, projector, arguments, f"{projector} {lane}", delay, runner_lease(projector))


def sweep(projector: str) -> Work:
    return Work("projections.sweep", projector, {"projector": projector}, unless=runner_lease(projector))


def retry_parked(projector: str, delay: float = 0) -> Work:
    return Work("projections.retry_parked", projector, {"projector": projector}, delay=delay)


def rebuild_chunks(projector: str, rebuild_id: int, runner: int) -> Work:
    arguments: dict[str, str | int] = {"projector": projector, "rebuild_id": rebuild_id, "runner": runner}
    return Work("projections.rebuild_chunks", projector, arguments, merge=f"rebuild {rebuild_id} {runner}")
