"""Run the commands that fold on the workers, which have the deployed code and survive a fold that crashes."""

from collections.abc import Iterator, Sequence
from time import monotonic, sleep
from typing import Any, Literal, NotRequired, cast

from typing_extensions import TypedDict

from tasks.db.errors import NotFound, Problem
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
    was: str  # The letter's state before, so that one which was closed already can be told apart.
    state: str  # Its state afterwards.
    unanswered: NotRequired[bool]  # The error is not the event's: the task was refused, or no worker answered.
    next_id: int | None  # The letter of another event, on which the key is parked now.


def run(work: Sequence[Work]) -> list[Any]:
    """Each command's result, or the `Problem` that it raised."""
    return [sent if isinstance(sent, Problem) else _result(sent) for sent in list(map(_submit, work))]


def _submit(work: Work) -> str | Problem:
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
    """The wait for a task, in steps: None for each that finds no result, and then the result or `UNFINISHED`."""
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
    """One task per dead letter, so that a crash affects only that one. Each goes to its projector's queue, or to the
    maintenance queue if `queues` is given and lacks it, as for a retired projector."""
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
