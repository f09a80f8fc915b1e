"""Telling a message that the receiver refuses from a receiver that refuses everything, as with a wrong secret.

A refusal alone only makes a message a suspect, which waits and is retried like any other failure. It is final once the
receiver has refused the message, taken another, and then refused every suspect again. The last two steps are in one
round, so in one process with one secret, and an outage that begins or ends meanwhile cannot give that sequence.
For a mirror, read "row".
"""

from collections.abc import Sequence
from time import monotonic

from models.projection.projector import Refused
from models.projection.reactions import RetryAfter
from tasks.db.errors import Problem
from tasks.outbox.calls import Calls
from tasks.outbox.policy import Outcomes
from tasks.reactions.outbox import Planned

SUSPECT = "refused for now: "  # How a suspect's error starts. The class name that starts any other has no space.
_REFUSALS_IN_A_ROW = 10  # Suspects are repeated until there are this many, in case only some servers refuse them.

Group = Sequence[Planned]  # What one call sends.
_Errors = dict[int, BaseException | None]  # By the id of a group's first member.


class Declined(Refused, Problem):
    """A refusal by a built-in sender. Its text is ours, so health may quote it."""


class Gone(RetryAfter):
    """The receiver wants no more, so the reaction is paused."""


class Suspected(Exception):
    """A refusal that is not final."""

    def __init__(self, refusal: Refused) -> None:
        self.refusal = refusal


def is_suspect(planned: Planned) -> bool:
    return (planned.error or "").startswith(SUSPECT)


def review(groups: Sequence[Group], calls: Calls) -> Outcomes:
    """If anything was taken, call the suspects among the groups. Each `Refused` in the result is final."""
    errors = {group[0].id: error for group, error in calls.outcomes}
    before_a_take = set(list(errors)[: calls.before_last_taken])

    def was_refused_before_a_take(one: Planned) -> bool:
        if one.id not in errors:
            return is_suspect(one)
        return isinstance(errors[one.id], Refused) and (is_suspect(one) or one.id in before_a_take)

    final = set[int]()
    if None in errors.values() and not calls.stopped:
        suspects = [group for group in groups if len(group) == 1 and was_refused_before_a_take(group[0])]
        errors |= (again := _repeat(calls, suspects))
        if _all_refused(again):  # A receiver that takes what it has refused may yet take the others.
            final = set(again)

    def outcome(one: Planned) -> BaseException | None:
        error = errors[one.id]
        return Suspected(error) if isinstance(error, Refused) and not (one.id in final or one.dead_letter_id) else error

    return [(group, outcome(group[0])) for group in groups if group[0].id in errors]


def _repeat(first: Calls, suspects: list[Group]) -> _Errors:
    """Call the suspects over and over, for one slice at most, until the receiver does anything but refuse."""
    errors, ends = _Errors(), monotonic() + first.policy.seconds
    for _ in range(0, _REFUSALS_IN_A_ROW, len(suspects)) if suspects else ():
        calls = Calls(first.name, first.policy, first.send, answered=True)
        calls.run([[group] for group in suspects], ends - monotonic())
        errors |= {group[0].id: error for group, error in calls.outcomes}
        if monotonic() > ends or not _all_refused(errors):
            break
    return errors


def _all_refused(errors: _Errors) -> bool:
    return all(isinstance(error, Refused) for error in errors.values())
