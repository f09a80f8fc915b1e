"""Telling a message that the receiver refuses from a receiver that refuses everything, as with a wrong secret.

A refusal alone only makes a message a suspect, which waits and is retried like any other failure. It is final once the
receiver has refused the message, taken another, and refused it again. The last two are in one round, so in one process
with one secret, and an outage that begins or ends meanwhile cannot give that sequence. For a mirror, read "row".
"""

from collections.abc import Callable
from datetime import datetime

from models.projection.projector import Refused
from tasks.db.errors import Problem
from tasks.reactions.calls import Calls, Expired
from tasks.reactions.outbox import Outbox, Planned

KEYS_OF_AN_OUTAGE = 4  # Fewer that fail are taken for those keys' own trouble.
_MOST_OVERTAKEN = 3
_OVERTAKE_EVERY, _OVERTAKE_FIRST = 8, 3  # In failed rounds. Seldom, since an outage that ends just then breaks order.
SUSPECT = "refused, "  # How a suspect's error starts. The class name that starts any other has no space.
_AMONG_TAKEN = f"{SUSPECT}while others were taken"

Group = list[Planned]  # What one call sends.
Outcomes = list[tuple[Group, BaseException | None]]


class Declined(Refused, Problem):
    """A refusal by a built-in sender. Its text is ours, so health may quote it."""


class Suspected(Exception):
    """A refusal that is not final."""

    def __init__(self, refusal: Refused, *, among_taken: bool) -> None:
        super().__init__(_AMONG_TAKEN if among_taken else f"{SUSPECT}and nothing has been taken since")
        self.refusal = refusal


def is_suspect(planned: Planned) -> bool:
    return (planned.error or "").startswith(SUSPECT)


def run(outbox: Outbox, call: Callable[[Group], object], lines: list[list[Group]], concurrency: int) -> Outcomes:
    """Call the lines that are due and, if anything is taken, the suspects. Each `Refused` in the result is final."""
    reaction, seconds, failures = outbox.reaction, outbox.service.timing.task_slice, outbox.state["failures"]
    few = len(lines) < KEYS_OF_AN_OUTAGE  # Then no other key may come to show that the receiver works.
    overtake = _MOST_OVERTAKEN if few and failures % _OVERTAKE_EVERY == _OVERTAKE_FIRST else 0
    first = Calls(reaction, call, [line for line in lines if _is_due(line[0][0], outbox.now)], seconds, overtake)
    errors = {group[0].id: error for group, error in first.run(concurrency)}
    taken, before_a_take, final = None in errors.values(), set(list(errors)[: first.before_last_taken]), set[int]()

    def is_owed_a_verdict(one: Planned) -> bool:
        refused = isinstance(errors.get(one.id), Refused)
        return (refused and one.id in before_a_take) or (is_suspect(one) and (refused or one.id not in errors))

    if taken and not first.stopped:
        again = [[group for group in line if len(group) == 1 and is_owed_a_verdict(group[0])] for line in lines]
        second = Calls(reaction, call, list(filter(None, again)), seconds, overtake, answered=True)
        verdicts = {group[0].id: error for group, error in second.run(concurrency)}
        errors, final = errors | verdicts, set(verdicts)
    elif few and all((group[0].error or "").startswith(_AMONG_TAKEN) for line in lines for group in line):
        final = set(errors)  # They were the last of a round in which the rest was taken, and nothing has come since.
    return [outcome for line in lines for outcome in _of_line(line, errors, final, taken=taken)]


def _is_due(planned: Planned, now: datetime) -> bool:
    return planned.retry_at is None or planned.retry_at <= now


def _of_line(line: list[Group], errors: dict[int, BaseException | None], final: set[int], *, taken: bool) -> Outcomes:
    """Only its first failure is kept. Those that were tried behind it go on waiting for it, and so stay in order."""
    outcomes, failed = Outcomes(), False
    for group in (group for group in line if group[0].id in errors):
        error = errors[group[0].id]
        if isinstance(error, Refused) and group[0].id not in final and not group[0].dead_letter_id:
            error = Suspected(error, among_taken=taken)
        if error is None or isinstance(error, Refused | Expired):
            outcomes.append((group, error))
        elif not failed:
            outcomes.append((group, error))
            failed = True
    return outcomes
