"""The combinations that the service is known to get wrong, which random sequences leave out.

Each has a sequence that shows it, and a function that recognises the operation that would lead to it, given the model
before and after. Once a fault is fixed, its sequence passes, which fails a test: then move the sequence to
`test_regressions.py` and delete the function.
"""

from tests.together.journal import target_of
from tests.together.operations import (
    Append,
    CatchUp,
    Duplicate,
    Erase,
    Reread,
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
