"""Telling a message that the receiver refuses from a receiver that refuses everything, as with a wrong secret.

A refusal alone only makes a message a suspect, which waits and is retried like any other failure. It is final once the
receiver has refused the message, taken another, and then refused every suspect again. The last two steps are in one
round, so in one process with one secret, and an outage that begins or ends meanwhile cannot give that sequence.
For a mirror, read "row".
"""

from collections.abc import Callable
from time import monotonic

from models.projection.projector import Refused
from tasks.db.errors import Problem
from tasks.reactions.calls import Calls
from tasks.reactions.outbox import Outbox, Planned

SUSPECT = "refused for now: "  # How a suspect's error starts. The class name that starts any other has no space.
_REFUSALS_IN_A_ROW = 10  # Suspects are repeated until there are this many, in case only some servers refuse them.

Group = list[Planned]  # What one call sends.
Outcomes = list[tuple[Group, BaseException | None]]
_Errors = dict[int, BaseException | None]  # By the id of a group's first member.


class Declined(Refused, Problem):
    """A refusal by a built-in sender. Its text is ours, so health may quote it."""


class Suspected(Exception):
    """A refusal that is not final."""

    def __init__(self, refusal: Refused) -> None:
        self.refusal = refusal


def is_suspect(planned: Planned) -> bool:
    return (planned.error or "").startswith(SUSPECT)


def run(outbox: Outbox, call: Callable[[Group], object], lines: list[list[Group]], concurrency: int) -> Outcomes:
    """Call the lines that are due and, if anything is taken, the suspects. Each `Refused` in the result is final."""
    groups = [group for line in lines for group in line]
    due = [line for line in lines if (line[0][0].retry_at or outbox.now) <= outbox.now]
    calls = Calls(outbox.reaction, call, due, outbox.service.timing.task_slice)
    errors = {group[0].id: error for group, error in calls.run(concurrency)}
    before_a_take = set(list(errors)[: calls.before_last_taken])

    def was_refused_before_a_take(one: Planned) -> bool:
        if one.id not in errors:
            return is_suspect(one)
        return isinstance(errors[one.id], Refused) and (is_suspect(one) or one.id in before_a_take)

    final = set[int]()
    if None in errors.values() and not calls.stopped:
        suspects = [group for group in groups if len(group) == 1 and was_refused_before_a_take(group[0])]
        errors |= (again := _repeat(outbox, call, suspects, concurrency))
        if _all_refused(again):  # A receiver that takes what it has refused may yet take the others.
            final = set(again)

    def outcome(one: Planned) -> BaseException | None:
        error = errors[one.id]
        return Suspected(error) if isinstance(error, Refused) and not (one.id in final or one.dead_letter_id) else error

    return [(group, outcome(group[0])) for group in groups if group[0].id in errors]


def _repeat(outbox: Outbox, call: Callable[[Group], object], suspects: list[Group], concurrency: int) -> _Errors:
    """Call the suspects over and over, for one slice at most, until the receiver does anything but refuse."""
    errors, ends = _Errors(), monotonic() + outbox.service.timing.task_slice
    for _ in range(0, _REFUSALS_IN_A_ROW, len(suspects)) if suspects else ():
        calls = Calls(outbox.reaction, call, [[group] for group in suspects], ends - monotonic(), answered=True)
        errors |= {group[0].id: error for group, error in calls.run(concurrency)}
        if monotonic() > ends or not _all_refused(errors):
            break
    return errors


def _all_refused(errors: _Errors) -> bool:
    return all(isinstance(error, Refused) for error in errors.values())
