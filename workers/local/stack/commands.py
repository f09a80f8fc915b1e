"""The command lines of the service's own processes."""

import sys
from collections.abc import Sequence

from workers.settings import Settings

CELERY = (sys.executable, "-m", "celery", "-A", "workers")
PROJECTIONS = (sys.executable, "-m", "workers")
_WORKER = (*CELERY, "worker")


def commands(settings: Settings) -> dict[str, Sequence[str]]:
    wanted: dict[str, Sequence[str]] = {
        "worker": worker_command(),
        "beat": (*CELERY, "--quiet", "beat"),
        "api": (*PROJECTIONS, "serve"),
        "flower": (*PROJECTIONS, "flower"),
    }
    if settings.subscriptions:
        wanted["bridge"] = (*PROJECTIONS, "bridge")
    return wanted


def worker_command(*queues: str, name: str = "", concurrency: int | None = None) -> tuple[str, ...]:
    """With no queues it serves them all. Two workers for the same queues need a `name` each."""
    hostname = f"{name or '+'.join(queues) or 'worker'}@%h"
    options = (*(("-Q", ",".join(queues)) if queues else ()), *(("-c", str(concurrency)) if concurrency else ()))
    return (*_WORKER, "--without-gossip", "--without-mingle", "-n", hostname, *options)


def queues_of(command: Sequence[str], declared: Sequence[str]) -> set[str]:
    """The queues that a command consumes: none, unless it starts a worker."""
    if tuple(command[: len(_WORKER)]) != _WORKER:
        return set()
    return set(command[command.index("-Q") + 1].split(",") if "-Q" in command else declared)
