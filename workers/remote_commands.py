"""Commands that fold, run by the workers: theirs is the deployed code, and they can afford to die of an event."""

from collections.abc import Sequence
from time import monotonic, sleep
from typing import Any

from tasks import dead_letters
from tasks.errors import NotFound, Problem
from tasks.selection import Selection
from tasks.work import MAINTENANCE_QUEUE, Work
from workers import bootstrap

_SILENCE_SECONDS = 120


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
    deadline = monotonic() + _SILENCE_SECONDS
    while (result := bootstrap.broker().result(task_id)) is None:
        if monotonic() > deadline:
            raise Problem(f"task {task_id} has not answered in {_SILENCE_SECONDS} s; running this again is safe")
        sleep(0.02)
    return result


def retry_dead_letters(selection: Selection, everything: bool = False) -> list[dict[str, Any]]:
    """A conflict has nothing to retry, so one is taken only if it is named."""
    letters = dead_letters.select_open(bootstrap.service(), selection, everything)
    return _for_each("replay", [letter for letter in letters if letter["projector"] or selection.ids])


def discard_dead_letters(selection: Selection, everything: bool = False) -> list[dict[str, Any]]:
    service = bootstrap.service()
    return _for_each("dlq_discard", dead_letters.select_open(service, selection, everything), service.registry.queues)


def _for_each(task: str, letters: Sequence[dict[str, Any]], queues: Sequence[str] = ()) -> list[dict[str, Any]]:
    """A task for each letter, so that a deadly one takes no other with it. It goes to its projector's queue, unless
    that is not among `queues`, as when the projector has been retired."""
    work = []
    for letter in letters:
        own = letter["projector"] if not queues or letter["projector"] in queues else None
        work.append(Work(f"projections.{task}", own or MAINTENANCE_QUEUE, {"dead_letter_id": letter["id"]}))
    return [_outcome(letter, result) for letter, result in zip(letters, run(work), strict=True)]


def _outcome(letter: dict[str, Any], result: Any) -> dict[str, Any]:
    attempt: dict[str, Any]
    if isinstance(result, NotFound):  # It was still retrying when it was chosen, and has gone through since.
        attempt = {"outcome": "released", "rows_changed": 0, "error": None}
    elif isinstance(result, Problem):
        attempt = {"outcome": "failed", "rows_changed": 0, "error": str(result)}
    else:
        attempt = result["projectors"].get(letter["projector"], {"outcome": "closed", "rows_changed": 0, "error": None})
    return {name: letter[name] for name in ("id", "projector", "ordering_key")} | attempt
