"""Merges, erasures and their undoing."""

from collections.abc import Iterator, Mapping
from typing import Any

from models.quantities import counted
from tasks.operations.merging import Merge, Unmerge
from tasks.operations.readmission import Readmission
from workers.outcomes import Outcome, Part

_MOST_NAMED = 10


def of_merge(user_id: str, merge: Merge) -> Outcome:
    into = merge["into_user_id"]
    if merge.get("already") or (merge["done"] and "position" not in merge):
        return Outcome.of(otherwise=f"{user_id!r} was merged into {into!r} already")
    doubts = [Part("warning", doubt) for doubt in _doubts(user_id, merge)]
    if not merge["done"]:
        return Outcome.of_warnings(*doubts)
    moved = Part(
        "done", f"{user_id!r} is merged into {into!r}; {counted(merge['events'], 'event')} moved", merge["events"]
    )
    return Outcome.of(
        moved, *doubts, Part("warning", f"if that was a mistake, unmerge {user_id!r}") if doubts else None
    )


def _doubts(user_id: str, merge: Merge) -> Iterator[str]:
    """Signs of a mistyped id. They only warn, since a guest may be merged into an account that has no events yet."""
    for one, events in ((user_id, merge["events"]), (merge["into_user_id"], merge["events_there"])):
        if one != one.strip():
            yield f"{one!r} has a space at its start or end"
        if not events:
            yield f"{one!r} had no events, so check the id"
    if merge["near"]:
        yield f"you may have meant {' or '.join(map(repr, merge['near']))}"


def of_unmerge(user_id: str, unmerge: Unmerge) -> Outcome:
    if not unmerge["done"]:
        return Outcome.of_warnings()
    owner, voided = unmerge["from_user_id"], counted(unmerge["merges"], "merge")
    return Outcome.of(
        Part("done", f"{user_id!r} is no longer merged into {owner!r}; voided {voided}", unmerge["merges"])
    )


def of_erasure(result: Mapping[str, Any]) -> Outcome:
    """The outcome of erasing one person or many."""
    numbers = {what: n for what, n in result.items() if isinstance(n, int) and (n or what != "resumed")}
    counts = ", ".join(f"{what.replace('_', ' ')} {n:,}" for what, n in numbers.items())
    if "pending" in result:
        first = Part("pending", f"not erased yet; {'' if 'people' in result else 'removed '}so far: {counts}")
    elif result.get("people") == result.get("resumed") == 0:
        first = Part("unchanged", "nobody to erase")
    else:
        first = Part("done", f"erased: {counts}")
    left = result.get("unfinished", ())
    named = ", ".join(left[:_MOST_NAMED]) + (", and more" if len(left) > _MOST_NAMED else "")
    return Outcome.of(
        first,
        *(Part("pending", "pending", cause=cause) for cause in result.get("pending", ())),
        Part("pending", "unfinished", len(left), named) if left else None,
        *(Part("warning", "warning", cause=warning) for warning in result.get("warnings", ())),
    )


def of_readmission(result: Readmission) -> Outcome:
    accepted = f"events that occur from {result['since'].isoformat()} on are accepted"
    done = Part("done", f"readmitted: {accepted}") if result["changed"] else None
    return Outcome.of(done, otherwise=f"readmitted already: {accepted}")
