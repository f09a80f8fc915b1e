"""A reaction as a sink of the outbox: each round plans, and then sends what is due."""

from dataclasses import replace
from functools import partial

from models.projection.reactions import Mirror
from tasks.audit import actions, actors
from tasks.outbox import loop
from tasks.outbox.policy import Outcomes, Pace, Policy
from tasks.outbox.sink import Destination, Round, Sink
from tasks.projection import rollups
from tasks.reactions import deployment, holding, planning, sending
from tasks.reactions.outbox import THE_ROW, Declared, Outbox, locked, sink_name, wake_up
from tasks.reactions.sending import Send
from tasks.runtime.service import Service

_HOLD_SECONDS = 0.2  # After this long, the task frees its pool process and a thread goes on.

# Planning goes on during a pause, but a mirror's backfill does not.
_DUE = """
    SELECT CASE WHEN sending IS NOT NULL OR (backfill_after IS NOT NULL AND kind = 'notify') OR (
        SELECT true FROM projection_engine.row_states WHERE reaction = reactions.name ORDER BY id LIMIT 1
    ) THEN '-infinity' WHEN NOT paused THEN least(
        CASE WHEN backfill_after IS NOT NULL THEN now() END,
        (SELECT min(retry_at) FROM projection_engine.planned WHERE reaction = reactions.name),
        (SELECT min(due_at) FROM projection_engine.planned WHERE reaction = reactions.name AND retry_at IS NULL)
    ) END FROM projection_engine.reactions WHERE name = %s
"""


def destination(service: Service, reaction: Declared, send: Send) -> Destination:
    name, timing = sink_name(reaction.name), service.timing
    concurrency = 1 if isinstance(reaction, Mirror) else reaction.concurrency
    policy = Policy(seconds=timing.task_slice, time_limit=reaction.time_limit, concurrency=concurrency, items_wait=True)
    sink = Sink(name, partial(_take, reaction, send), policy, _DUE, [reaction.name])
    # A round sends for one `task_slice` and repeats suspects for another. A call may start at the end of each.
    silence = 2 * (timing.task_slice + reaction.time_limit)
    return Destination(name, reaction.name, [sink], timing.reaction_run, silence, hold=_HOLD_SECONDS, has_status=True)


def _take(reaction: Declared, send: Send, service: Service, _: Pace) -> Round:
    with locked(service, reaction) as outbox:
        _record_crash(outbox)
        is_mirror, may_send = isinstance(reaction, Mirror), not (outbox.state["paused"] or outbox.pace.wait)
        holds = holding.holds(service, outbox.tx, reaction)
        backfill = may_send and not outbox.pace.failures if is_mirror else not _awaits_a_fill(outbox)
        drained = planning.plan(outbox, backfill=backfill)
        if may_send and (drained or is_mirror) and (due := sending.due(outbox, holds)):
            return replace(sending.prepare(outbox, due, send), settle=partial(_record, service, reaction))
        if is_mirror and may_send:  # Nothing is due, so let the backfill's next page probe the receiver.
            outbox.pace = replace(outbox.pace, failures=0)
        return Round(more=not drained or (backfill and outbox.state["backfill_after"] is not None))


def _awaits_a_fill(outbox: Outbox) -> bool:
    """Whether a new notify must wait for a rollup's fill. Until then its trigger marks every change as history."""
    names = outbox.state["backfill_after"] is not None and deployment.rollups_under(outbox.service, outbox.reaction)
    return bool(names and set(names).intersection(rollups.unfilled(outbox.service, outbox.tx)))


def _record(service: Service, reaction: Declared, outcomes: Outcomes) -> int:
    """Records the outcomes. If the receiver asked to stop, the pause also goes into the log of actions."""
    gone = sending.gone_in(outcomes)
    with (
        actors.acting(actors.Actor("the receiver", "task") if gone else None),
        actions.recording(service, "pause", name=reaction.name, reason=str(gone)),
        locked(service, reaction) as outbox,
    ):
        sending.record(outbox, outcomes)
    return outbox.counts["sent"]


def _record_crash(outbox: Outbox) -> None:
    """Messages that are still marked as in flight were being sent by a process that died."""
    if ids := outbox.state["sending"]:
        sending.record(outbox, [(outbox.select("id = ANY(%(ids)s::bigint[])", ids=ids), sending.DIED)])


def retry(service: Service, reaction: Declared, letter_id: int, key: str, send: Send) -> str | None:
    """Retries a dead letter now, even during a pause. Returns the error if it fails again."""
    of_letter = "ordering_key = %(key)s AND dead_letter_id = %(id)s"
    with loop.locked(service, target := destination(service, reaction, send), wait=True) as session:
        assert session
        drained = False
        while not drained:
            with locked(session, reaction) as outbox:
                _record_crash(outbox)
                drained = planning.plan(outbox, backfill=False)
        with locked(session, reaction) as outbox:
            dead = outbox.select(of_letter, key=key, id=letter_id)
            if dead and dead[0].name == THE_ROW and not isinstance(reaction, Mirror):
                planning.plan_again(outbox, dead.pop())
            round_ = sending.prepare(outbox, dead, send)
        _record(session, reaction, loop.call(target.sinks[0], round_))
        with locked(session, reaction) as outbox:
            still = outbox.select(of_letter, key=key, id=letter_id)
    service.wake([wake_up(reaction.name)])
    return still[0].error if still else None
