"""Voids, restores and redactions."""

from collections import Counter
from collections.abc import Sequence

from models.plurals import counted
from tasks.operations.correcting import Corrected, Forecast, How
from tasks.operations.redaction import Redacted
from workers.outcomes import Outcome, Part

_MOST_CAUSES = 10


def of_correction(how: How, done: Corrected) -> Outcome:
    fate, causes = "voided" if how == "void" else "restored", "; ".join(done.reasons)
    return Outcome.of(
        Part.counting("done", done.corrected, "event", fate),
        Part.counting("failed", done.rejected, "event", f"not {fate}", causes),
        Part.counting(
            "pending", done.waiting, "event", "must wait, so do this again later", None if done.rejected else causes
        ),
        _still_amended(done.amended),
        otherwise=f"nothing was {fate}: no chosen event is left that this would change",
    )


def of_forecast(how: How, found: Forecast) -> Outcome:
    """A forecast's outcome is what to know beforehand."""
    if not found.events:
        return of_correction(how, Corrected(0, 0, [], found.to_position, amended=found.amended))
    return Outcome.of_warnings(_still_amended(found.amended))


def _still_amended(events: int) -> Part | None:
    advice = "to take an amendment back, restore the event as it was first sent (`--as-sent`)"
    return Part.counting("unchanged", events, "amended event", f"left as amended; {advice}")


def extent(found: Redacted) -> str:
    others = f", and {found.messages:,} of the conflicts and rejected messages" if found.messages else ""
    return counted(found.events, "event") + others


def of_redaction(names: Sequence[str], done: Redacted) -> Outcome:
    fields = ", ".join(map(repr, names))
    first = {cause: position for position, cause in sorted(done.failed.items(), reverse=True)}
    return Outcome.of(
        Part("done", f"removed {fields} from {extent(done)}", done.events)
        if done.events or done.messages
        else Part("unchanged", f"no chosen event that can be redacted has {fields}"),
        *(
            Part("failed", f"not redacted: {counted(count, 'event')}, the first at position {first[why]}", count, why)
            for why, count in Counter(done.failed.values()).most_common(_MOST_CAUSES)
        ),
        *(Part("pending", "pending", cause=cause) for cause in done.pending),
    )
