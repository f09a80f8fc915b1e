"""The command lines of the service's own processes."""

import sys
from collections.abc import Sequence

from workers.settings import Settings

CELERY = (sys.executable, "-m", "celery", "-A", "workers")
PROJECTIONS = (sys.executable, "-m", "workers")
WORKER = (*CELERY, "worker", "--without-gossip", "--without-mingle")


def commands(settings: Settings) -> dict[str, Sequence[str]]:
    wanted: dict[str, Sequence[str]] = {
        "worker": (*WORKER, "-n", "worker@%h"),
        "beat": (*CELERY, "--quiet", "beat"),
        "api": (*PROJECTIONS, "serve"),
        "flower": (*PROJECTIONS, "flower"),
    }
    if settings.subscriptions:
        wanted["bridge"] = (*PROJECTIONS, "bridge")
    return wanted
