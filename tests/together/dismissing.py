"""An operator dismisses the rejected messages. That changes no table, and loses no message that only waits."""

from tests.together.operations import Operation, Reject
from tests.together.tampering import Restore


class Dismiss(Operation):
    """It also stores the ids that each message claims, which a later erasure must find."""

    def perform(self, live, before, after):
        counts = live.site.json("rejected", "dismiss", "--all", status=None)
        still_open = live.site.json("rejected", "list")
        assert [one["waits"] for one in still_open] == [True] * counts["waiting"], still_open
        assert bool(counts["waiting"]) or not before.rejected
        return counts["dismissed"]


def with_dismissals(operations):
    """One follows each invalid message, and one comes while messages may wait for a damaged segment."""
    for operation in operations:
        if isinstance(operation, Restore):
            yield Dismiss()
        yield operation
        if isinstance(operation, Reject):
            yield Dismiss()
