"""Running a sequence on a new service and on the model, until they differ."""

import traceback
from collections import Counter
from copy import deepcopy
from dataclasses import dataclass, field, replace

from tests.together import comparison, recording, redacting, tampering
from tests.together.model import Model
from tests.together.operations import CatchUp, Mend, Resume, Retry


@dataclass
class Outcome:
    performed: list = field(default_factory=list)  # Without the operations that were left out.
    differences: list = field(default_factory=list)
    raised: bool = False  # Whether the difference is an exception.
    effects: Counter = field(default_factory=Counter)  # How often each operation had one.


def run(new_service, operations):
    """In the end whatever is paused or parked is released, and everything is compared."""
    model, outcome = Model(), Outcome()
    with new_service() as live:
        for operation in operations:
            model = _apply(operation, live, model, outcome)
        ending = Outcome(differences=outcome.differences, raised=outcome.raised)
        releases = [recording.Move(), *map(Resume, sorted(model.paused)), tampering.Restore(), Mend(), Retry()]
        for operation in [*releases, CatchUp()]:
            model = _apply(operation, live, model, ending)
    return replace(outcome, raised=ending.raised)


def _apply(operation, live, before, outcome):
    """Returns the model after it."""
    if outcome.differences:
        return before
    try:
        if not hasattr(operation, "batched"):
            live.append()
        if not operation.is_possible(live, before) or recording.is_left_out(operation, before):
            return before
        operation.expect(after := deepcopy(before))
        if tampering.is_left_out(operation, before, after):
            return before
        if tampering.is_rejected(operation, before):
            after = replace(deepcopy(before), rejected=[*before.rejected, operation])
        outcome.performed.append(operation)
        tampering.before_erasures(live, after)
        outcome.effects[type(operation).__name__] += bool(operation.perform(live, before, after))
        outcome.differences += [*comparison.attempts(after), *operation.differences(live, after)]
        outcome.differences += redacting.differences(live, after) if isinstance(operation, CatchUp) else ()
        outcome.differences += live.device.differences(live, after, operation)
        outcome.differences += live.teacher.differences(live, after, operation)
    except Exception as error:
        outcome.differences.append(f"{type(error).__name__} was raised in {operation}:\n{traceback.format_exc()}")
        outcome.raised = True
        return before
    return after
