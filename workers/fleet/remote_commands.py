"""Sending commands to the workers. Folds run there, because workers have the deployed code and survive a crash."""

from collections.abc import Iterator, Sequence
from time import monotonic, sleep
from typing import Any, Literal, NotRequired, cast

from typing_extensions import TypedDict

from tasks.db.errors import NotFound, Problem
from tasks.deploy import registration
from tasks.journal.selection import Selection
from tasks.projection import dead_letters
from tasks.projection.dead_letters import DeadLetter
from tasks.runtime.wakeups import MAINTENANCE_QUEUE, Work
from workers import bootstrap

UNFINISHED = object()
_POLL_SECONDS = 0.02


class Attempt(TypedDict):
    id: int
    projector: str | None
    ordering_key: str
    outcome: Literal["released", "mended", "unchanged", "failed", "closed"]
    rows_changed: int
    error: str | None
    was: str  # The dead letter's state before the attempt, which shows whether it was already closed.
    state: str  # Its state afterwards.
    unanswered: NotRequired[bool]  # The error is not the event's: the task was refused, or no worker answered.
    next_id: int | None  # If a later event of the key failed, the id of its dead letter.


def run(work: Sequence[Work]) -> list[Any]:
    """Each command's result, or the `Problem` that it raised."""
    try:
        registration.check_broker(bootstrap.service())
    except Problem as problem:
        return [problem] * len(work)
    return [sent if isinstance(sent, Problem) else _result(sent) for sent in list(map(_try_submit, work))]


def submit(work: Work) -> str:
    """Send a command without waiting for it, and return its task id."""
    registration.check_broker(bootstrap.service())
    return bootstrap.broker().submit(work)


def _try_submit(work: Work) -> str | Problem:
    try:
        return bootstrap.broker().submit(work)
    except Problem as problem:
        return problem


def run_one(task: str, **arguments: Any) -> Any:
    [result] = run([Work(f"projections.{task}", MAINTENANCE_QUEUE, arguments)])
    if isinstance(result, Problem):
        raise result
    return result


def _result(task_id: str) -> Any:
    seconds = bootstrap.service().timing.command_result
    if (result := next(one for one in polls(task_id, seconds) if one is not None)) is UNFINISHED:
        raise Problem(f"task {task_id} has not answered in {seconds:g} s; running this again is safe")
    return result


def polls(task_id: str, seconds: float) -> Iterator[Any]:
    """Poll for a task's result. Yields None after each empty poll, and finally the result or `UNFINISHED`."""
    ends = monotonic() + seconds
    while (result := bootstrap.broker().result(task_id)) is None and monotonic() < ends:
        sleep(_POLL_SECONDS)
        yield None
    yield UNFINISHED if result is None else result


def retry_dead_letters(selection: Selection, everything: bool = False) -> list[Attempt]:
    """A conflict has no fold to retry, so it is included only when it is selected by id."""
    letters = dead_letters.select_open(bootstrap.service(), selection, everything)
    return _for_each("replay", [letter for letter in letters if letter["projector"] or selection.ids])


def discard_dead_letters(selection: Selection, everything: bool = False) -> list[Attempt]:
    service = bootstrap.service()
    return _for_each("dlq_discard", dead_letters.select_open(service, selection, everything), service.registry.queues)


def _for_each(task: str, letters: Sequence[DeadLetter], queues: Sequence[str] = ()) -> list[Attempt]:
    """Run one task per dead letter, so that a crash affects only that letter.

    A task goes to its projector's queue, or to the maintenance queue if `queues` shows that the projector is retired.
    """
    work = []
    for letter in letters:
        own = letter["projector"] if not queues or letter["projector"] in queues else None
        work.append(Work(f"projections.{task}", own or MAINTENANCE_QUEUE, {"dead_letter_id": letter["id"]}))
    return [_outcome(letter, result) for letter, result in zip(letters, run(work), strict=True)]


def _outcome(letter: DeadLetter, result: Any) -> Attempt:
    attempt: Any
    if isinstance(result, NotFound):  # It was still retrying when it was selected, and has succeeded since.
        attempt = {"outcome": "released", "rows_changed": 0, "error": None}
    elif isinstance(result, Problem):
        attempt = {"outcome": "failed", "rows_changed": 0, "error": str(result), "unanswered": True}
    else:
        attempt = result["projectors"].get(letter["projector"], {"outcome": "closed", "rows_changed": 0, "error": None})
    named = {"id": letter["id"], "projector": letter["projector"], "ordering_key": letter["ordering_key"]}
    return cast(Attempt, named | attempt | {"was": letter["state"]} | dead_letters.fate(bootstrap.service(), letter))
