"""The combinations that the service is known to get wrong, which random sequences leave out.

Each has a sequence that shows it, and a function that recognises the operation that would lead to it, given the model
before and after. Once a fault is fixed, its sequence passes, which fails a test: then move the sequence to
`test_regressions.py` and delete the function.
"""

from tests.together.journal import MERGED, target_of
from tests.together.operations import (
    Append,
    Archive,
    CatchUp,
    Deliver,
    Deploy,
    Duplicate,
    Erase,
    Merge,
    MoveTime,
    Park,
    Pause,
    Replay,
    Reread,
    Resume,
    Void,
)

KNOWN_FAULTS = {}


def shown_by(*operations):
    return lambda function: KNOWN_FAULTS.setdefault(function, operations)


def _new_event(operation, before):
    return operation.event(before) if hasattr(operation, "event") else {}


def _gone(before, after):
    return [old for old, new in zip(before.journal.events, after.journal.events, strict=False) if old and not new]


def _newly_erased(before, after):
    return after.journal.erased - before.journal.erased


@shown_by(Append(1, "annika"), Duplicate(1, user="bobby"))
def id_of_another_user(operation, before, after):
    """One user's event keeps out another user's that has the same id."""
    event, journal = _new_event(operation, before), before.journal
    keys = {journal.key_of(one) for one in journal.kept() if one["event_id"] == event.get("event_id")}
    return keys and journal.key_of(event) not in keys | journal.erased


@shown_by(Append(1, "annika", "create", prefixed=True), Void(2, "annika", 1), Reread())
def reread_moves_a_corrected_event(operation, before, after):
    """A reread that changes an event's key brings it back as it was before it was voided or amended."""
    pairs = zip(before.journal.events, after.journal.events, strict=False)
    return isinstance(operation, Reread) and any(
        old and new and target_of(old) and before.journal.key_of(old) != after.journal.key_of(new) for old, new in pairs
    )


@shown_by(Reread(), Append(1, "annika", "create", prefixed=True), CatchUp(), Reread(), Erase("annika"))
def erasure_of_a_moved_event(operation, before, after):
    """BigQuery keeps the earlier copy of an event that a reread has moved to a user who is or gets erased."""
    return any(one["event_id"] in after.moved for one in _gone(before, after))


@shown_by(Deploy("mirror"), Pause("mirror"), Append(1, "annika"), CatchUp(), Erase("annika"))
def erasure_while_a_mirror_is_paused(operation, before, after):
    """An erasure succeeds while a paused mirror's entries still name the user."""
    recalls = (one for one in before.sent.values() if "recall_quality" in one.get("event", one))
    return "mirror" in before.paused and any(one["user_id"] in _newly_erased(before, after) for one in recalls)


@shown_by(Append(1, "annika"), Replay(1, by_event=True), Erase("annika"))
def erasure_of_a_replayed_event(operation, before, after):
    """The record of actions keeps the ids of an erased user's events."""
    return after.replayed - {one["event_id"] for one in after.journal.kept()}


@shown_by(Append(1, "annika"), Deploy("milestones"))
def backlog_before_a_reaction(operation, before, after):
    """Events that were in the journal before a reaction was deployed send messages, if they were not yet folded."""
    if not (isinstance(operation, Deploy) and (notify := before.notifies.get(operation.reaction))):
        return False
    positions = range(before.level[notify.projector], len(before.arrivals))
    states = (notify.calls(before.events(notify.projector, through)) for through in positions)
    return any(calls != notify.possible.keys() for calls in [*states, notify.calls(before.events(notify.projector))])


@shown_by(
    Deploy("milestones"),
    Append(1, "annika"),
    Append(2, "gustav"),
    CatchUp(),
    Merge(3, "gustav", "annika"),
    Replay(1),
)
def replay_before_a_merge_is_applied(operation, before, after):
    """A replay takes a merge that its projector has yet to apply for history, so what it calls for is never sent."""
    return isinstance(operation, Replay) and any(
        name in before.deployed
        and one["event_type"] == MERGED
        and before.journal.owner(one["user_id"]) == operation.key(before)
        for name, notify in before.notifies.items()
        for one in before.waiting(notify.projector)
    )


def _cancelled_timers(model):
    """The users with a timer that is due in rows that are behind, though it was cancelled in time."""
    possible = model.notifies["timers"].possible.items() if "timers" in model.deployed else ()
    return {model.journal.owner(call.user) for call, until in possible if until < call.at <= model.hour < call.until}


_TIMER = Deploy("timers"), Append(1, "annika", "alarm"), CatchUp()
_CANCEL = Append(2, "annika", "alarm", value=0)


@shown_by(*_TIMER, Park("alarm", _CANCEL), MoveTime(), CatchUp())
def timer_of_a_parked_user(operation, before, after):
    """A timer fires although the event that cancels it waits behind a dead letter."""
    return _cancelled_timers(after) & after.may_be_parked("alarm")


@shown_by(*_TIMER, _CANCEL, Archive(), MoveTime(), Deliver())
def timer_behind_the_archive(operation, before, after):
    """A timer fires although the event that cancels it waits in an archived backlog."""
    return _cancelled_timers(after) and after.level["alarm"] < after.archived


@shown_by(
    Deploy("milestones"),
    Append(1, "gustav"),
    Pause("milestones"),
    CatchUp(),
    Resume("milestones"),
    Deliver(lost=True),
    Merge(2, "gustav", "annika"),
)
def merge_after_a_failed_message(operation, before, after):
    """A guest's message that failed is sent under another id after the merge."""
    failed = {user for notify in before.notifies.values() for user, _ in notify.ids.keys() - notify.answered}
    return any(before.journal.owner(user) != after.journal.owner(user) for user in failed - after.journal.erased)
