"""A reaction's task: plan and send in rounds, in one process at a time, and say when to look again."""

import math
from threading import Thread
from time import monotonic

from models.projection.reactions import Mirror
from tasks.audit import actions, actors
from tasks.projection.background import reported
from tasks.reactions import holding, planning, sending
from tasks.reactions.outbox import THE_ROW, Declared, Outbox, locked, wake_up
from tasks.reactions.refusals import Outcomes
from tasks.reactions.sending import Send
from tasks.runtime.service import Service

_HOLD_SECONDS = 0.2  # How long the task keeps its pool process from other tasks.
_POLL_SECONDS = 0.5  # While something is due but held back.


# Seconds until there is work, and the clock. Planning goes on during a pause, but a mirror's backfill does not.
_NEXT = """
    SELECT CASE WHEN sending IS NOT NULL OR (backfill_after IS NOT NULL AND kind = 'notify') OR (
        SELECT true FROM projection_engine.row_states WHERE reaction = reactions.name ORDER BY id LIMIT 1
    ) THEN '-Infinity'
    WHEN NOT paused AND first IS NOT NULL THEN extract(epoch FROM greatest(first, retry_at) - now())::float
    END, extract(epoch FROM now())::float
    FROM projection_engine.reactions, least(
        CASE WHEN backfill_after IS NOT NULL THEN now() END,
        (SELECT min(retry_at) FROM projection_engine.planned WHERE reaction = reactions.name),
        (SELECT min(due_at) FROM projection_engine.planned WHERE reaction = reactions.name AND retry_at IS NULL)
    ) first WHERE name = %s
"""


def react(service: Service, reaction: Declared, send: Send) -> None:
    """In a thread that outlives the task, so that a receiver that hangs keeps no pool process from other work."""
    thread = Thread(target=_run_and_report, args=[service, reaction, send], daemon=True)
    thread.start()
    thread.join(_HOLD_SECONDS if service.expendable else None)


def _run_and_report(service: Service, reaction: Declared, send: Send) -> None:
    with reported(service, _lock_name(reaction), "react", reaction.name):
        run(service, reaction, send)


def run(service: Service, reaction: Declared, send: Send) -> None:
    wait, now = service.database.row(_NEXT, [reaction.name]) or (0, 0)
    if wait is not None and wait <= 0:
        with service.exclusively(_lock_name(reaction), idle=_idle(service, reaction)) as alone:
            if not alone:
                return
            ends = monotonic() + service.timing.reaction_run
            while (busy := _round(alone, reaction, send)) and monotonic() < ends:
                pass
        # A task that found the lock held has left, so the holder looks again once it has let go.
        wait, now = service.database.row(_NEXT, [reaction.name]) or (None, 0)
        if busy or wait == -math.inf:
            return service.wake([wake_up(reaction.name)])
    if wait is not None and wait < 2 * service.settings.flush_interval_seconds:  # Otherwise beat comes first.
        tick = math.ceil((now + (wait if wait > 0 else _POLL_SECONDS)) * 4) / 4
        service.wake([wake_up(reaction.name, tick - now, str(tick))])


def _lock_name(reaction: Declared) -> str:
    return f"reaction {reaction.name}"


def _idle(service: Service, reaction: Declared) -> float:
    """No statement runs while calls are made, for up to two slices. The last call of each may start at its end."""
    return 2 * (service.timing.task_slice + reaction.time_limit) + 4


def _round(service: Service, reaction: Declared, send: Send) -> bool:
    """Returns whether another round may have work."""
    with locked(service, reaction) as outbox:
        _blame(outbox)
        state, is_mirror = outbox.state, isinstance(reaction, Mirror)
        may_send = not state["paused"] and (state["retry_at"] is None or state["retry_at"] <= outbox.now)
        progress = holding.progress(service, outbox.tx, reaction)
        backfill = not is_mirror or (may_send and not state["failures"])
        drained = planning.plan(outbox, backfill=backfill)
        due = sending.due(outbox, progress) if may_send and (drained or is_mirror) else []
        if not due:
            if is_mirror and may_send and not backfill:
                state["failures"] = 0  # Nothing is due, so the next page is what tries the receiver.
            return not drained or (backfill and state["backfill_after"] is not None)
        call = sending.prepare(outbox, due, send)
    _record(service, reaction, call())
    return True


def _record(service: Service, reaction: Declared, outcomes: Outcomes) -> None:
    """A pause at the receiver's wish is recorded among the actions. With no actor, nothing is."""
    gone = sending.gone_in(outcomes)
    with (
        actors.acting(actors.Actor("the receiver", "task") if gone else None),
        actions.recording(service, "pause", name=reaction.name, reason=str(gone)),
        locked(service, reaction) as outbox,
    ):
        sending.record(outbox, outcomes)


def _blame(outbox: Outbox) -> None:
    if ids := outbox.state["sending"]:
        sending.record(outbox, [(outbox.select("id = ANY(%(ids)s::bigint[])", ids=ids), sending.DIED)])


def retry(service: Service, reaction: Declared, letter_id: int, key: str, send: Send) -> str | None:
    """Try a dead letter now, even during a pause. Returns the error if it is still one."""
    of_letter = "ordering_key = %(key)s AND dead_letter_id = %(id)s"
    with service.exclusively(_lock_name(reaction), wait=True, idle=_idle(service, reaction)) as alone:
        assert alone
        drained = False
        while not drained:
            with locked(alone, reaction) as outbox:
                _blame(outbox)
                drained = planning.plan(outbox, backfill=False)
        with locked(alone, reaction) as outbox:
            dead = outbox.select(of_letter, key=key, id=letter_id)
            if dead and dead[0].name == THE_ROW and not isinstance(reaction, Mirror):
                planning.plan_again(outbox, dead.pop())
            call = sending.prepare(outbox, dead, send)
        _record(alone, reaction, call())
        with locked(alone, reaction) as outbox:
            still = outbox.select(of_letter, key=key, id=letter_id)
    service.wake([wake_up(reaction.name)])
    return still[0].error if still else None
