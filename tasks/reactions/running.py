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

_HOLD_SECONDS = 0.2  # How long the task keeps its pool process from other tasks.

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
    # A round makes calls for up to two slices, and the last call of each may start at its end.
    silence = 2 * (timing.task_slice + reaction.time_limit)
    return Destination(name, reaction.name, [sink], timing.reaction_run, silence, hold=_HOLD_SECONDS, has_status=True)


def _take(reaction: Declared, send: Send, service: Service, _: Pace) -> Round:
    with locked(service, reaction) as outbox:
        _blame(outbox)
        is_mirror, may_send = isinstance(reaction, Mirror), not (outbox.state["paused"] or outbox.pace.wait)
        holds = holding.holds(service, outbox.tx, reaction)
        backfill = may_send and not outbox.pace.failures if is_mirror else not _awaits_a_fill(outbox)
        drained = planning.plan(outbox, backfill=backfill)
        if may_send and (drained or is_mirror) and (due := sending.due(outbox, holds)):
            return replace(sending.prepare(outbox, due, send), settle=partial(_record, service, reaction))
        if is_mirror and may_send:  # Nothing is due, so the next page is what tries the receiver.
            outbox.pace = replace(outbox.pace, failures=0)
        return Round(more=not drained or (backfill and outbox.state["backfill_after"] is not None))


def _awaits_a_fill(outbox: Outbox) -> bool:
    """A new notify reads a rollup once that is filled. Until then its trigger takes every change for history."""
    names = outbox.state["backfill_after"] is not None and deployment.rollups_under(outbox.service, outbox.reaction)
    return bool(names and set(names).intersection(rollups.unfilled(outbox.service, outbox.tx)))


def _record(service: Service, reaction: Declared, outcomes: Outcomes) -> int:
    """A pause at the receiver's wish is recorded among the actions. With no actor, nothing is."""
    gone = sending.gone_in(outcomes)
    with (
        actors.acting(actors.Actor("the receiver", "task") if gone else None),
        actions.recording(service, "pause", name=reaction.name, reason=str(gone)),
        locked(service, reaction) as outbox,
    ):
        sending.record(outbox, outcomes)
    return outbox.counts["sent"]


def _blame(outbox: Outbox) -> None:
    if ids := outbox.state["sending"]:
        sending.record(outbox, [(outbox.select("id = ANY(%(ids)s::bigint[])", ids=ids), sending.DIED)])


def retry(service: Service, reaction: Declared, letter_id: int, key: str, send: Send) -> str | None:
    """Try a dead letter now, even during a pause. Returns the error if it is still one."""
    of_letter = "ordering_key = %(key)s AND dead_letter_id = %(id)s"
    with loop.locked(service, own := destination(service, reaction, send), wait=True) as alone:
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
            taken = sending.prepare(outbox, dead, send)
        _record(alone, reaction, loop.call(own.sinks[0], taken))
        with locked(alone, reaction) as outbox:
            still = outbox.select(of_letter, key=key, id=letter_id)
    service.wake([wake_up(reaction.name)])
    return still[0].error if still else None
