"""How far a command's task has got. Celery stores this as the task's result until the task ends."""

from dataclasses import dataclass
from typing import Any, Literal

from redis import Redis

STATE = "PROGRESS"  # The task's state in Celery until it ends.


@dataclass
class TaskProgress:
    state: Literal["queued", "running", "unknown"]
    done: int = 0
    total: int | None = None
    silent_seconds: int | None = None  # Since the last progress. It keeps growing if the worker was killed.


def noted(broker: Redis, state: str, done: int = 0, total: int | None = None) -> dict[str, Any]:
    return {"state": state, "done": done, "total": total, "at": _now(broker)}


def read(broker: Redis, note: dict[str, Any] | None) -> TaskProgress:
    return (
        TaskProgress(note["state"], note["done"], note["total"], _now(broker) - note["at"])
        if note
        else TaskProgress("unknown")
    )


def _now(broker: Redis) -> int:
    clock: Any = broker.time()
    return int(clock[0])
