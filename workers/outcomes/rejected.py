"""Retrying and dismissing rejected messages."""

from tasks.ingest.rejected import Dismissed, Retried
from workers.outcomes import Outcome, Part

_NONE = "no rejected message matches"
_UNCHECKED = "a strict projector cannot check events now; see `projections status`"
_WAITING = "beat appends those that wait for a damaged segment or an erasure, and their senders will not repeat them"


def retried(counts: Retried) -> Outcome:
    return Outcome.of(
        Part.counting("done", counts["accepted"], "message", "accepted"),
        Part.counting("done", counts["duplicate"], "message", "already in the journal"),
        Part.counting("done", counts.get("dropped", 0), "message", "dropped by a reader"),
        Part.counting("warning", counts.get("erased", 0), "message", "dropped", "the user was erased"),
        Part.counting("failed", counts["rejected"], "message", "rejected again"),
        Part.counting("pending", counts.get("waiting", 0), "message", "must wait", _UNCHECKED),
        otherwise=_NONE,
    )


def dismissed(counts: Dismissed) -> Outcome:
    return Outcome.of(
        Part.counting("done", counts["dismissed"], "message", "dismissed"),
        Part.counting("unchanged", counts["closed"], "message", "already dismissed or sent correctly"),
        Part.counting("failed", counts["waiting"], "message", "not dismissed", _WAITING),
        otherwise=_NONE,
    )
