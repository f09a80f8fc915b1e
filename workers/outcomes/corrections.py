"""Voids, restores and redactions."""

from collections import Counter
from collections.abc import Sequence

from models.quantities import counted
from tasks.operations.correcting import Corrected, Forecast, How, LeftAlone
from tasks.operations.redaction import Redacted
from workers.outcomes import Kind, Outcome, Part

_MOST_CAUSES = 10


def of_correction(how: How, done: Corrected) -> Outcome:
    fate, causes = "voided" if how == "void" else "restored", "; ".join(done.reasons)
    return Outcome.of(
        Part.counting("done", done.corrected, "event", fate),
        Part.counting("failed", done.rejected, "event", f"not {fate}", causes),
        Part.counting(
            "pending", done.waiting, "event", "must wait, so do this again later", None if done.rejected else causes
        ),
        *_left_alone(done.left),
        otherwise=f"nothing was {fate}: no chosen event is left that this would change",
    )


def of_forecast(how: How, found: Forecast) -> Outcome:
    """What the operator should know before confirming a void or a restore."""
    if not found.events:
        return of_correction(how, Corrected(0, 0, [], found.to_position, left=found.left))
    return Outcome.of_warnings(*_left_alone(found.left))


def _left_alone(left: LeftAlone) -> list[Part | None]:
    amended = 'left as amended; to take an amendment back, use "Restore as sent" on its page, or `--as-sent`'
    voided = "left voided, as its publisher or its user wanted; to restore one all the same, name its id"
    return [
        Part.counting("unchanged", left.amended, "amended event", amended),
        Part.counting("unchanged", left.voided, "event", voided),
    ]


def extent(found: Redacted) -> str:
    others = f", and {found.messages:,} of the conflicts and rejected messages" if found.messages else ""
    return counted(found.events, "event") + others


def of_redaction(names: Sequence[str], done: Redacted) -> Outcome:
    fields = ", ".join(map(repr, names))
    return Outcome.of(
        Part("done", f"removed {fields} from {extent(done)}", done.events) if done.events or done.messages else None,
        *_not_redacted("failed", done),
        *(Part("pending", "pending", cause=cause) for cause in done.pending),
        otherwise=f"no chosen event that can be redacted has {fields}",
    )


def of_redaction_forecast(names: Sequence[str], found: Redacted) -> Outcome:
    if found.events or found.messages:
        return Outcome.of_warnings(*_not_redacted("warning", found))
    return of_redaction(names, found)


def _not_redacted(kind: Kind, done: Redacted) -> list[Part]:
    first = {cause: position for position, cause in sorted(done.failed.items(), reverse=True)}
    return [
        Part(kind, f"not redacted: {counted(count, 'event')}, the first at position {first[cause]}", count, cause)
        for cause, count in Counter(done.failed.values()).most_common(_MOST_CAUSES)
    ]
