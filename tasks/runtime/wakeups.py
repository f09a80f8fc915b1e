"""Wake-ups. The work itself is recorded in PostgreSQL, so any of these may be lost, late or repeated.

A task names no user or other key, because no erasure reaches the broker's queues or Flower.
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
    merge: str | None = None  # While a task with this name waits in the queue, another is not sent.
    delay: float = 0
    unless: str | None = None  # It is not sent while this lease is held. A runner gets a signal instead.


Wake = Callable[[Iterable[Work]], None]

# Work without a queue is a signal to whoever listens on the channel of its name.
APPENDED = Work("projections:appended", "")
ADVANCED = Work("projections:advanced", "")  # A checkpoint has moved, which may end a wait for a write.
ROWS_CHANGED = "projections:rows"
PROJECT = "projections.project"  # A runner that has the lease gets the signal APPENDED in its place.
MAINTAIN = Work("projections.maintain", MAINTENANCE_QUEUE, merge="maintain")


def rows_changed(keys_by_table: str) -> Work:
    """As JSON. The first part of a key alone stands for all of that owner's rows."""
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
