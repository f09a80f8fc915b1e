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
    """Refold the key that one of `user_id`, `ordering_key`, `event_id` and `dead_letter_id` names, and release it.

    An event id that several keys have also needs its user or key. The result has each projector's `outcome` and
    `rows_changed` under `projectors`. If a fold still fails, so does the task.
    """
    result = replays.replay(service, key_of(user_id, ordering_key), event_id, dead_letter_id)
    if errors := [f"{name} still fails: {one['error']}" for name, one in result["projectors"].items() if one["error"]]:
        raise StillFailing("; ".join(errors), result)
    return result


@command
def dlq_list(
    service: Service, projector: str | None = None, user_id: str | None = None, error: str | None = None
) -> Any:
    """Return the oldest 1,000 dead letters, filtered by `projector`, `user_id` and text in the `error`."""
    return dead_letters.select(service, Selection((), projector, user_id, error), limit=_LISTED)


@command
def dlq_show(service: Service, dead_letter_id: int) -> Any:
    """Return the dead letter `dead_letter_id`.

    A result stays in Redis, so the message is withheld if any field or column is marked `Personal`.
    """
    return _for_redis(service, dead_letters.show(service, dead_letter_id), f"dlq show {dead_letter_id}")


@command
def dlq_discard(service: Service, dead_letter_id: int) -> Any:
    """Skip the event of `dead_letter_id` permanently, and apply the events that wait behind it.

    The result is like that of `replay`, but the task succeeds even if a later event fails: see each projector's
    `error`.
    """
    return replays.discard(service, dead_letter_id)


@command
def rejected_list(
    service: Service, projector: str | None = None, user_id: str | None = None, error: str | None = None
) -> Any:
    """Return the oldest 1,000 open rejected messages, filtered by `projector`, `user_id` and text in the `error`."""
    return rejected.select(service, Selection((), projector, user_id, error), _LISTED)


@command
def rejected_show(service: Service, rejected_id: int) -> Any:
    """Return the rejected message `rejected_id`. Its bytes are withheld as in `dlq_show`."""
    return _for_redis(service, rejected.show(service, rejected_id), f"rejected show {rejected_id}")


@command
def rejected_retry(service: Service, rejected_id: int | None = None, everything: bool = False) -> Any:
    """Append the message `rejected_id` again, or all open rejected messages if `everything` is true.

    Returns the counts `accepted`, `duplicate` and `rejected`, and any `dropped`, `erased` or `waiting`.
    """
    return rejected.retry(service, Selection(() if rejected_id is None else [rejected_id]), everything)


@command
def pause(service: Service, projector: str) -> Any:
    """Pause `projector`, which may also name a derived table or a reaction. Returns the name and `paused`."""
    return control.pause(service, projector)


@command
def resume(service: Service, projector: str) -> Any:
    """Resume `projector`, which may also name a derived table or a reaction. Returns the name and `paused`."""
    return control.resume(service, projector)


@command
def rebuild(service: Service, projector: str | None = None, user_id: str | None = None, from_position: int = 0) -> Any:
    """Start to rebuild `projector`, or all projectors. Returns `rebuild_ids` without waiting for the rebuilds.

    `user_id` and `from_position` narrow the rebuild as the command's options do.
    """
    return {"rebuild_ids": rebuild_jobs.request(service, _named(projector), user_id, from_position)}


@partial(command, acks_late=False)  # Otherwise a fold that kills its worker would be redelivered for ever.
def verify(
    service: Service,
    projector: str | None = None,
    user_id: str | None = None,
    repair: bool = False,
    ordering_key: str | None = None,
) -> Any:
    """Verify `projector`, or everything, for all keys or for one `user_id` or `ordering_key`. `repair` also repairs.

    Returns the counts `keys`, `differing` and `repaired`, and the first `differences`. The task succeeds even if rows
    differ.
    """

    def note(done: int, total: int) -> None:
        current_task.update_state(state=progress.STATE, meta=progress.noted(service.broker, "running", done, total))

    return verification.verify(service, _named(projector), key_of(user_id, ordering_key), repair, note)


@command
def erase(service: Service, user_id: str | None = None, ordering_key: str | None = None) -> Any:
    """Erase `user_id` or `ordering_key`. Returns counts of what was removed, and fails while anything is pending."""
    result = erasure.erase(service, one_key(user_id, ordering_key))
    if "pending" in result:
        raise StillFailing(f"the erasure is not complete: {'; '.join(result['pending'])}", result)
    return result


@command
def events_void(service: Service, reason: str | None = None, **filters: Any) -> Any:
    """Void the events that the filters choose, and record the `reason`.

    At least one filter is required: `event_ids`, `user_id`, `ordering_key`, `event_type`, `item_id`, `from_position`,
    `to_position`, `since`, `until`, `received_since` or `received_until`. Returns the counts `corrected`, `rejected`
    and `waiting`.
    """
    return correcting.correct(service, Filter.of(service.settings.calendar, **filters), reason, "void")


@command
def events_restore(service: Service, reason: str | None = None, as_sent: bool = False, **filters: Any) -> Any:
    """Restore voided events, with the filters, `reason` and result of `events_void`.

    `as_sent` also undoes amendments.
    """
    how: correcting.How = "as_sent" if as_sent else "restore"
    return correcting.correct(service, Filter.of(service.settings.calendar, **filters), reason, how)


@command
def merge(service: Service, user_id: str, into_user_id: str, reason: str | None = None) -> Any:
    """Merge `user_id` into `into_user_id`, and record the `reason`. Returns the number of `events` that moved."""
    return merging.merge(service, user_id, into_user_id, reason)


@command
def unmerge(service: Service, user_id: str, reason: str | None = None) -> Any:
    """Void the merges of `user_id`, and record the `reason`. Returns the number of `merges` that were voided."""
    return merging.unmerge(service, user_id, reason)


@command
def reactions_resend(service: Service, reaction: str) -> Any:
    """Make the mirror named `reaction` send every row again. Returns without waiting for the rows to be sent."""
    return deployment.resend(service, reaction)


def _for_redis(service: Service, record: Mapping[str, Any], command: str) -> Mapping[str, Any]:
    """Withhold a message that may be personal, because no redaction reaches a result in Redis or Flower."""
    if not (service.registry.parser.has_personal or service.registry.personal_columns):
        return record
    withheld = {"data": f"(withheld, because it may be personal; run `projections {command}`)", "attributes": {}}
    return {name: value for name, value in record.items() if name != "data_base64"} | withheld


def _named(projector: str | None) -> Sequence[str]:
    return () if projector is None else [projector]
