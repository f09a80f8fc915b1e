"""Dismissing notices."""

from tasks.ingest.notices import Dismissed
from workers.outcomes import Outcome, Part


def dismissed(counts: Dismissed) -> Outcome:
    return Outcome.of(
        Part.counting("done", counts["dismissed"], "notice", "dismissed, until new events give cause"),
        Part.counting("failed", counts["renewed"], "notice", "not dismissed", "more events have caused it meanwhile"),
        otherwise="no notice matches",
    )
