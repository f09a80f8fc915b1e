"""Pauses, lanes, rebuilds and resends."""

from collections.abc import Sequence

from models.quantities import counted
from tasks.operations.control import Paused
from tasks.refold.rebuild_jobs import Rebuild
from workers.outcomes import Outcome, Part


def of_pause(result: Paused) -> Outcome:
    name, parked = result["projector"], result.get("parked_at_cap")
    done = Part("done", f"{name} is {'paused' if result['paused'] else 'no longer paused'}")
    if not parked:
        return Outcome.of(done)
    again = f"it will pause again at the next key that fails, because its {counted(parked, 'parked key')} reach its cap"
    return Outcome.of(done, Part("warning", f"{again}; retry or discard its dead letters", parked))


def of_lanes(name: str, lanes: int, *, changed: bool) -> Outcome:
    count = counted(lanes, "lane")
    text = f"{name} has {count}" if changed else f"{name} will have {count} once its workers make the change"
    return Outcome.of(Part("done", text, lanes))


def of_started(rebuilds: Sequence[Rebuild]) -> Outcome:
    parts = (Part("done", f"a rebuild of {one['projector']} is requested") for one in rebuilds)
    return Outcome.of(*parts, otherwise="that user was erased or has no rows there, so there is nothing to rebuild")


def of_cancelled(rebuilds: Sequence[Rebuild]) -> Outcome:
    parts = (Part("done", f"the rebuild of {one['projector']} is cancelled; {work_of(one)}") for one in rebuilds)
    return Outcome.of(*parts, otherwise="nothing was cancelled: no such rebuild is running")


def work_of(one: Rebuild) -> str:
    done, failed = ("keys refolded", "are parked") if one["parallelism"] else ("source rows recomputed", "failed")
    counts = f"{one['keys']} {done}, {one['rows_changed']} rows changed"
    if one["keys_failed"]:
        counts += f"; {one['keys_failed']} kept their old rows and {failed}, see `projections dlq list`"
    return counts


def of_resend(mirror: str) -> Outcome:
    return Outcome.of(Part("done", f"{mirror} will send every row again"))
