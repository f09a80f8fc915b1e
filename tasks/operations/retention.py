"""Beat's erasure of inactive people: a pass over all users, continued in each maintenance task.

The pass stores no user's id. It keeps its place as the position of an event of the last user that it spared.

A worker without the setting leaves the pass to the workers that have it. It does not act on the recorded number of
days, because a restored backup would then erase people whose later events have yet to be replayed.
"""

from datetime import timedelta
from time import monotonic

from tasks.audit import actions, actors
from tasks.journal import lookup
from tasks.operations import inactivity
from tasks.operations.removal import ROUND
from tasks.runtime.extension import Finding
from tasks.runtime.service import Service
from tasks.runtime.wakeups import MAINTENANCE_QUEUE

_READ = "SELECT days, reached, extract(epoch FROM now() - due_at)::float FROM projection_engine.retention"
_OFF = "DELETE FROM projection_engine.retention"
_SAVE = f"{_OFF}; INSERT INTO projection_engine.retention (days, reached, due_at) VALUES (%s, %s, now() + %s)"


def erase_when_due(service: Service) -> None:
    """Continue the pass if it is due. This only leaves tombstones; `erasure.finish_all` deletes the data."""
    if (days := service.settings.erase_inactive_after_days) is None:
        return
    state = service.database.row(_READ)
    if (state[0] == days and state[2] < 0) if state else not days:
        return
    with service.exclusively("retention") as alone:
        if alone and not days:
            alone.database.run(_OFF)
        elif alone:
            if not (state := alone.database.row(_READ)) or state[0] != days:
                alone.database.run(_SAVE, state := [days, 0, timedelta()])
            _continue_pass(alone, days, state[1])


def _continue_pass(service: Service, days: float, reached: int) -> None:
    timing, suspects, positions, is_done = service.timing, list[str](), dict[str, int](), False
    settled = service.now() - timedelta(seconds=timing.import_grace)
    search = inactivity.Search(service, inactivity.cutoff(service, days), imported_before=settled)
    last, ends = lookup.at(service.database, reached), monotonic() + timing.task_slice
    for found, latest in search.pages(last.ordering_key if last else ""):
        suspects += found
        positions |= latest
        if len(suspects) >= ROUND or monotonic() > ends:
            break
    else:
        is_done = True
    if people := search.leave_tombstones(suspects):
        with (
            actors.acting(actors.Actor("beat", "task")),
            actions.recording(service, "erase", inactive_days=days, people=len(people)) as entry,
        ):
            entry.leave_pending("the workers finish it")
    reached = positions[max(spared)] if (spared := positions.keys() - people) else reached
    pause = min(timedelta(seconds=timing.retention_interval), timedelta(days=days))
    service.database.run(_SAVE, [days, 0, pause] if is_done else [days, reached, timedelta()])


def findings(service: Service) -> list[Finding]:
    work, workers = "the erasure of inactive people", f"the workers of the queue {MAINTENANCE_QUEUE}"
    if not (state := service.database.row(_READ)):
        unseen = f"{work} has not begun; it needs beat, and ERASE_INACTIVE_AFTER_DAYS set for {workers}"
        return [Finding("healthy", unseen)] if service.settings.erase_inactive_after_days else []
    setting = "which need ERASE_INACTIVE_AFTER_DAYS (0 turns the erasure off)"
    advice = f"the notes name any task that fails; otherwise check beat and {workers}, {setting}"
    stalled = Finding("degraded", f"{work} is {state[2]:,.0f} s overdue; {advice}")
    return [stalled] if state[2] >= service.timing.work_stalled else []
