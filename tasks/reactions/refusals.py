"""Telling a bad message from a receiver that refuses everything, as it does with a wrong secret.

A refusal makes a message a suspect, which is retried like any other failure. The refusal is final once the receiver has
refused the message, accepted another, and then refused every suspect again. The last two steps happen in one round, so
in one process with one secret, and an outage that begins or ends meanwhile cannot produce that sequence. A mirror's
rows are treated in the same way.
"""

from collections.abc import Sequence
from time import monotonic

from models.projection.projector import Refused
from models.projection.reactions import RetryAfter
from tasks.db.errors import Problem
from tasks.outbox.calls import Calls
from tasks.outbox.policy import Outcomes
from tasks.reactions.outbox import Planned

SUSPECT = "refused for now: "  # The prefix of a suspect's error. Other errors start with a class name.
# Suspects are sent until this many refusals, in case only some of the receiver's servers refuse them.
_REFUSALS_IN_A_ROW = 10

Group = Sequence[Planned]  # What one call sends.
_Errors = dict[int, BaseException | None]  # By the id of a group's first member.


class Declined(Refused, Problem):
    """A refusal by a built-in sender. Its text is ours, so health may quote it."""


class Gone(RetryAfter):
    """The receiver answered 410 Gone, so the reaction is paused."""


class Suspected(Exception):
    """A refusal that is not final."""

    def __init__(self, refusal: Refused) -> None:
        self.refusal = refusal


def is_suspect(planned: Planned) -> bool:
    return (planned.error or "").startswith(SUSPECT)


def review(groups: Sequence[Group], calls: Calls) -> Outcomes:
    """If any call succeeded, sends the suspects again. Each `Refused` in the result is final."""
    errors = {group[0].id: error for group, error in calls.outcomes}
    before_a_success = set(list(errors)[: calls.before_last_success])

    def was_refused_before_a_success(one: Planned) -> bool:
        if one.id not in errors:
            return is_suspect(one)
        return isinstance(errors[one.id], Refused) and (is_suspect(one) or one.id in before_a_success)

    final = set[int]()
    if None in errors.values() and not calls.stopped:
        suspects = [group for group in groups if len(group) == 1 and was_refused_before_a_success(group[0])]
        errors |= (again := _repeat(calls, suspects))
        if _all_refused(again):  # If the receiver accepted one suspect, it may yet accept the others.
            final = set(again)

    def outcome(one: Planned) -> BaseException | None:
        error = errors[one.id]
        return Suspected(error) if isinstance(error, Refused) and not (one.id in final or one.dead_letter_id) else error

    return [(group, outcome(group[0])) for group in groups if group[0].id in errors]


def _repeat(first: Calls, suspects: list[Group]) -> _Errors:
    """Sends the suspects repeatedly, within the round's time limit, until the receiver does anything but refuse."""
    errors, ends = _Errors(), monotonic() + first.policy.seconds
    for _ in range(0, _REFUSALS_IN_A_ROW, len(suspects)) if suspects else ():
        calls = Calls(first.name, first.policy, first.send, has_succeeded=True)
        calls.run([[group] for group in suspects], ends - monotonic())
        errors |= {group[0].id: error for group, error in calls.outcomes}
        if monotonic() > ends or not _all_refused(errors):
            break
    return errors


def _all_refused(errors: _Errors) -> bool:
    return all(isinstance(error, Refused) for error in errors.values())
