"""The environment of a test's service. It inherits no setting that names a server, a file or an account."""

import os
import re
import secrets
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from tasks.db.errors import Problem
from workers.local.stack.ports import free_port
from workers.settings import is_setting

_INHERITED_SETTINGS = re.compile(
    r"LEARNING_MODELS|EVENT_TYPE_PREFIXES|STUDY_TIMEZONE|DAY_STARTS_AT|HISTORY_AFTER_DAYS|GAP_GRACE_SECONDS"
    r"|MAX_\w+|BATCH_SIZE|API_TOKEN|TOKEN_\w+|CORS_ORIGINS|LOG_LEVEL|TIMING__\w+"
)
# Libraries read these, and would connect to what they name.
_OF_LIBRARIES = re.compile(r"PG[A-Z]+|(CELERY|OTEL|BQ|PUBSUB|GOOGLE)_\w+")
_DEFAULTS = {
    "WORKER_COUNT": "1",
    "FLUSH_INTERVAL_SECONDS": "1",
    "VERIFY_INTERVAL_SECONDS": "0",
    "TIMING__RUNNER_TICK": "0.2",
    "LOG_LEVEL": "warning",
    "PYTHONUNBUFFERED": "1",
    # A busy machine must not pass for an outage.
    "FROZEN_AFTER_SECONDS": "60",
    "TIMING__HEARTBEAT_SILENCE": "60",
    "TIMING__REDIS_TIMEOUT": "30",
    "TIMING__CELERY_TIMEOUT": "30",
    "TIMING__HEALTH_ANSWER": "30",
    "TIMING__INLINE_LOCK_WAIT": "20",
}


def adopt(modules: Sequence[str], given: Mapping[str, str], folders: Sequence[str], **own: str) -> None:
    """Replace this process's environment. `given` is from pytest's configuration, and `folders` hold the modules."""
    if refused := [name for name in given if not _is_inherited(name)]:
        raise Problem(f"projections_settings cannot set {refused[0]}; docs/reference/python-api.md lists what it can")
    inherited = {name: value for name, value in os.environ.items() if _is_inherited(name)}
    sys.path[:] = dict.fromkeys(str(Path(folder).absolute()) for folder in (*sys.path, *folders))
    own |= {"PROJECTOR_MODULES": ",".join(modules), "PYTHONPATH": os.pathsep.join(sys.path)}
    own |= {"METRICS_PORT": str(free_port()), "TIMING__CLOCK_READING": "0"}
    made = {name: secrets.token_hex(24) for name in ("API_TOKEN", "TOKEN_SECRETS") if not inherited.get(name)}
    os.environ.clear()
    os.environ.update(_DEFAULTS | inherited | made | dict(given) | own)


def _is_inherited(name: str) -> bool:
    return bool(_INHERITED_SETTINGS.fullmatch(name)) or not (is_setting(name) or _OF_LIBRARIES.fullmatch(name))
