"""The operator's commands as tasks, for `celery call`, Flower and other programs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tasks import control, dead_letters, erasure, rebuild_runs, rejected, verification
from tasks import replay as replays
from tasks.declared.kinds import command
from tasks.selection import Selection
from tasks.service import Service

_LISTED = 1000


@command
def replay(
    service: Service, user_id: str | None = None, event_id: str | None = None, dead_letter_id: int | None = None
) -> Any:
    return replays.replay(service, user_id, event_id, dead_letter_id)


@command
def dlq_list(
    service: Service, projector: str | None = None, user_id: str | None = None, error: str | None = None
) -> Any:
    return dead_letters.select(service, Selection((), projector, user_id, error), limit=_LISTED)


@command
def dlq_show(service: Service, dead_letter_id: int) -> Any:
    return dead_letters.show(service, dead_letter_id)


@command
def dlq_discard(service: Service, dead_letter_id: int) -> Any:
    return replays.discard(service, dead_letter_id)


@command
def rejected_list(
    service: Service, projector: str | None = None, user_id: str | None = None, error: str | None = None
) -> Any:
    return rejected.select(service, Selection((), projector, user_id, error), _LISTED)


@command
def rejected_show(service: Service, rejected_id: int) -> Any:
    return rejected.show(service, rejected_id)


@command
def rejected_retry(service: Service, rejected_id: int | None = None, everything: bool = False) -> Any:
    return rejected.retry(service, Selection(() if rejected_id is None else [rejected_id]), everything)


@command
def pause(service: Service, projector: str) -> Any:
    return control.pause(service, projector)


@command
def resume(service: Service, projector: str) -> Any:
    return control.resume(service, projector)


@command
def rebuild(service: Service, projector: str | None = None, user_id: str | None = None, from_position: int = 0) -> Any:
    return {"rebuild_ids": rebuild_runs.request(service, _named(projector), user_id, from_position)}


@partial(command, acks_late=False)  # Nothing would stop a fold that kills its worker from being sent round for ever.
def verify(service: Service, projector: str | None = None, user_id: str | None = None, repair: bool = False) -> Any:
    return verification.verify(service, _named(projector), user_id, repair)


@command
def erase(service: Service, user_id: str) -> Any:
    return erasure.erase(service, user_id)


def _named(projector: str | None) -> Sequence[str]:
    return () if projector is None else [projector]
