"""Retries and discards of dead letters, and replays."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from models.quantities import counted
from tasks.projection.dead_letters import OPEN
from workers.fleet.remote_commands import Attempt
from workers.outcomes import Kind, Outcome, Part

Wanted = Literal["resolved", "discarded"]
_REPLAYED = {"released": "has released the key", "mended": "has mended the rows"}


def of_dead_letters(wanted: Wanted, attempts: Sequence[Attempt]) -> Outcome:
    """Report what became of each dead letter, and separately whether its key is still parked."""
    fates = defaultdict[tuple[Kind, str], list[Attempt]](list)
    for one in attempts:
        fates[_fate(wanted, one)].append(one)
    return Outcome.of(
        *(
            Part.counting(kind, len(own), "dead letter", fate, own[0]["error"] if kind == "failed" else None)
            for (kind, fate), own in sorted(fates.items())
        ),
        _still_parked([one for one in attempts if one["state"] not in OPEN and one["next_id"]]),
        *(
            Part("failed", "its key still fails", cause=one["error"])
            for one in _closed_but_failing(wanted, attempts)[:1]
        ),
        otherwise="nothing was done: no open dead letter matches",
    )


def _fate(wanted: Wanted, one: Attempt) -> tuple[Kind, str]:
    if one["state"] in OPEN:
        if wanted == "discarded":
            return "failed", "not discarded"
        return "failed", "not retried" if one.get("unanswered") else "failed again"
    if one["was"] not in OPEN:
        return "unchanged", f"had already been {one['was']}"
    return ("done", wanted) if one["state"] == wanted else ("unchanged", f"had just been {one['state']} by another")


def _closed_but_failing(wanted: Wanted, attempts: Sequence[Attempt]) -> list[Attempt]:
    """The dead letters that were closed as asked, but whose key still fails with no later event to blame."""
    return [one for one in attempts if one["error"] and one["state"] == wanted and not one["next_id"]]


def _still_parked(attempts: Sequence[Attempt]) -> Part | None:
    if not attempts:
        return None
    first = attempts[0]
    whose = "the next event" if len(attempts) == 1 else f"for {len(attempts):,} of them the next event"
    where = f"{'see' if len(attempts) == 1 else 'the first is'} dead letter {first['next_id']}"
    return Part("failed", f"{whose} fails too ({where})", len(attempts), first["error"])


def of_replay(result: Mapping[str, Any]) -> Outcome:
    parts = [_of_projector(name, attempt) for name, attempt in result["projectors"].items()]
    return Outcome.of(*parts, otherwise="nothing changed: the rows were right already")


def _of_projector(name: str, attempt: Mapping[str, Any]) -> Part | None:
    if attempt["error"]:
        return Part("failed", f"{name} still fails", cause=attempt["error"])
    if not (fate := _REPLAYED.get(attempt["outcome"])):
        return None
    return Part("done", f"{name} {fate}; {counted(attempt['rows_changed'], 'row')} changed", attempt["rows_changed"])
