"""The operator's commands as tasks, for `celery call`, Flower and other programs."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from celery import current_task

from tasks.broker import progress
from tasks.celery_tasks.decorators import command
from tasks.db.arguments import key_of, one_key
from tasks.db.errors import StillFailing
from tasks.ingest import rejected
from tasks.journal.selection import Selection
from tasks.operations import control, correcting, erasure, merging, verification
from tasks.projection import dead_letters
from tasks.queries.event_filter import Filter
from tasks.reactions import deployment
from tasks.refold import rebuild_jobs
from tasks.refold import replay as replays
from tasks.runtime.service import Service

_LISTED = 1000


@command
def replay(
    service: Service,
    user_id: str | None = None,
    event_id: str | None = None,
    dead_letter_id: int | None = None,
    ordering_key: str | None = None,
) -> Any:
    result = replays.replay(service, key_of(user_id, ordering_key), event_id, dead_letter_id)
    if errors := [f"{name} still fails: {one['error']}" for name, one in result["projectors"].items() if one["error"]]:
        raise StillFailing("; ".join(errors), result)
    return result


@command
def dlq_list(
    service: Service, projector: str | None = None, user_id: str | None = None, error: str | None = None
) -> Any:
    return dead_letters.select(service, Selection((), projector, user_id, error), limit=_LISTED)


@command
def dlq_show(service: Service, dead_letter_id: int) -> Any:
    return _for_redis(service, dead_letters.show(service, dead_letter_id), f"dlq show {dead_letter_id}")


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
    return _for_redis(service, rejected.show(service, rejected_id), f"rejected show {rejected_id}")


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
    return {"rebuild_ids": rebuild_jobs.request(service, _named(projector), user_id, from_position)}


@partial(command, acks_late=False)  # Otherwise a fold that kills its worker would be redelivered for ever.
def verify(
    service: Service,
    projector: str | None = None,
    user_id: str | None = None,
    repair: bool = False,
    ordering_key: str | None = None,
) -> Any:
    def note(done: int, total: int) -> None:
        current_task.update_state(state=progress.STATE, meta=progress.noted(service.broker, "running", done, total))

    return verification.verify(service, _named(projector), key_of(user_id, ordering_key), repair, note)


@command
def erase(service: Service, user_id: str | None = None, ordering_key: str | None = None) -> Any:
    result = erasure.erase(service, one_key(user_id, ordering_key))
    if "pending" in result:
        raise StillFailing(f"the erasure is not complete: {'; '.join(result['pending'])}", result)
    return result


@command
def events_void(service: Service, reason: str | None = None, **chosen: Any) -> Any:
    return correcting.correct(service, Filter.of(service.settings.calendar, **chosen), reason, "void")


@command
def events_restore(service: Service, reason: str | None = None, as_sent: bool = False, **chosen: Any) -> Any:
    how: correcting.How = "as_sent" if as_sent else "restore"
    return correcting.correct(service, Filter.of(service.settings.calendar, **chosen), reason, how)


@command
def merge(service: Service, user_id: str, into_user_id: str, reason: str | None = None) -> Any:
    return merging.merge(service, user_id, into_user_id, reason)


@command
def unmerge(service: Service, user_id: str, reason: str | None = None) -> Any:
    return merging.unmerge(service, user_id, reason)


@command
def reactions_resend(service: Service, reaction: str) -> Any:
    return deployment.resend(service, reaction)


def _for_redis(service: Service, record: Mapping[str, Any], command: str) -> Mapping[str, Any]:
    """A result stays in Redis and in Flower, which no redaction reaches."""
    if not (service.registry.parser.has_personal or service.registry.personal_columns):
        return record
    withheld = {"data": f"(withheld, because it may be personal; run `projections {command}`)", "attributes": {}}
    return {name: value for name, value in record.items() if name != "data_base64"} | withheld


def _named(projector: str | None) -> Sequence[str]:
    return () if projector is None else [projector]
