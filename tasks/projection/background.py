"""Reporting failures of background work, which has no caller to tell, to `status`, health and the log."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from models.errors import storable
from models.events.concealing import masked_text
from tasks.broker import troubles
from tasks.db.errors import Problem, without_values
from tasks.projection.checkpoints import Fenced
from tasks.runtime.service import Service

log = logging.getLogger(__name__)

_REPEAT_SECONDS = 30


class TaskFailed(Exception):
    """Replaces an unexpected error in the log and in Flower, because its text may name a user."""

    def __str__(self) -> str:
        return f"{self.args[0]}; `projections status` has its text"


@contextmanager
def reported(service: Service, name: str, task: str, projector: str | None) -> Iterator[None]:
    """Record a failure as a `Trouble`, which shows until work of the same name succeeds. A `Problem` is not raised."""
    broker = service.broker
    try:
        yield
    except Exception as error:
        if not isinstance(error, Fenced):  # `status` shows that already, and it is normal during a rolling deploy.
            trouble = troubles.Trouble(task, projector, _cause(error))
            troubles.record(broker, name, trouble, 15 + 3 * service.settings.flush_interval_seconds)
        if not isinstance(error, Problem):
            raise TaskFailed(type(error).__name__).with_traceback(error.__traceback__) from None
        _log_throttled(service.logged_at, f"projections.{task} will be tried again: {error}")
    else:
        troubles.clear(broker, name)


def _cause(error: Exception) -> str:
    if isinstance(error, Problem | TaskFailed):
        return storable(str(error))
    return storable(f"{type(error).__name__}: {without_values(masked_text(error))}")[:1000] + "; see the worker's log"


def _log_throttled(logged_at: dict[str, float], text: str) -> None:
    now = monotonic()
    for old in [line for line, at in list(logged_at.items()) if now - at > _REPEAT_SECONDS]:
        logged_at.pop(old, None)
    if logged_at.setdefault(text, now) == now:
        log.warning("%s", text)
