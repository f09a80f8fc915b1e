"""Reading your own writes: whether the read models reflect the journal up to a position, for one key or all."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic, sleep

from models.events.keys import slot_of
from models.plurals import counted
from models.projection.projector import Projector
from tasks.db.database import Statements
from tasks.db.errors import Outage, Problem
from tasks.journal import aliases, entries, named_events, survey
from tasks.projection import checkpoints
from tasks.queries.status import ProjectorStatus, status
from tasks.runtime.service import Service

_KEY_STATE = """
    SELECT coalesce(parked.position, checkpoints.position), parked.position IS NOT NULL, retry_at IS NOT NULL, paused
    FROM projection_engine.projectors
    JOIN projection_engine.checkpoints ON checkpoints.projector = name AND lane = %(slot)s %% lanes
    LEFT JOIN projection_engine.parked ON parked.projector = name AND parked.ordering_key = %(key)s
    WHERE name = %(name)s
"""
_PARKED_BEFORE = """
    SELECT parked.projector, count(*), bool_or(retry_at IS NOT NULL)
    FROM projection_engine.parked JOIN projection_engine.dead_letters letter ON letter.id = dead_letter_id
    WHERE least(parked.position + 1, letter.position) <= %s GROUP BY parked.projector
"""


@dataclass(frozen=True)
class Holdup:
    """Why a projector does not reflect the position yet. If `stuck`, it will not without an operator."""

    projector: str
    reason: str
    stuck: bool = False
    unserved: bool = False


@dataclass(frozen=True)
class Write:
    """A position, for one ordering key or for all; or the events with an id, which are that key's if one is given."""

    position: int
    ordering_key: str | None = None
    event_id: str | None = None


def look(service: Service, write: Write, *, explain: bool = False) -> tuple[int | None, list[Holdup]]:
    """The write's position, if it is in the journal, and what holds it up. `explain` also checks for workers."""
    position, key = write.position, write.ordering_key
    if write.event_id is not None:
        if not (found := named_events.find(service.database, [write.event_id], key)):
            return None, [Holdup("", f"the event {write.event_id!r} has not arrived, or it was rejected")]
        position, key = found[-1].position, found[-1].ordering_key
    elif position > (head := entries.head(service.database)):
        return None, [Holdup("", f"there is no position {position} yet; the journal's head is at {head}")]
    if key is None:
        keeping_rows = {projector.name for projector in service.registry.with_rows()}
        return position, [one for one in holdups(service, position) if one.projector in keeping_rows]
    left = holdups_of_key(service, key, position)
    if left and explain:
        unserved = {one.projector: one for one in reversed(holdups(service, position)) if one.unserved}
        left = [one if one.stuck else unserved.get(one.projector, one) for one in left]
    return position, left


def why_stale(service: Service, ordering_key: str) -> list[str]:
    left = look(service, Write(entries.head(service.database), ordering_key), explain=True)[1]
    return [one.reason for one in left]


def holdups_of_key(service: Service, ordering_key: str, position: int) -> list[Holdup]:
    """Empty once every read model reflects that key's events up to the position. Does not wait."""
    with service.database.transaction(snapshot=True) as tx:
        key = aliases.resolved(tx, ordering_key)
        found = [_of_key(tx, one, key, position) for one in service.registry.with_rows() if one.owns(key)]
    return [holdup for holdup in found if holdup]


def _of_key(tx: Statements, projector: Projector, key: str, through: int) -> Holdup | None:
    name = projector.name
    state = tx.row(_KEY_STATE, {"name": name, "slot": slot_of(key), "key": key})
    if state is None or not survey.has_events(tx, projector.event_types, key, state[0], through):
        return None
    _, parked, retrying, paused = state
    if parked:
        return Holdup(
            name, f"{key} is parked in {name}; see `projections dlq list`", stuck=not retrying or bool(paused)
        )
    return Holdup(name, f"{name} is paused" if paused else f"{name} has not got there yet", stuck=bool(paused))


def holdups(service: Service, position: int) -> list[Holdup]:
    """Empty once every projector has applied all events up to the position. Does not wait."""
    projectors = {one.name: one for one in status(service, position).projectors}
    found = [_behind(service, one) for one in projectors.values() if one.pending_events or not one.pending_exact]
    for name, count, retrying in service.database.rows(_PARKED_BEFORE, [position]):
        if one := projectors.get(name):
            reason = f"{name} has {count:,} parked, whose later events are held; see `projections dlq list`"
            found.append(Holdup(name, reason, not retrying or one.state == "paused", unserved=not one.served))
    return found


def _behind(service: Service, one: ProjectorStatus) -> Holdup:
    name, pending = one.name, f"{counted(one.pending_events, 'event')} pending"
    if one.state == "paused":
        return Holdup(name, f"{name} is paused, with {pending}; run `projections resume {name}`", stuck=True)
    if one.state == "paused_at_cap":
        advice = f"fix the cause and run `projections dlq retry --all --projector {name}`"
        return Holdup(name, f"{name} is paused at its cap on parked keys, with {pending}; {advice}", stuck=True)
    if one.state == "shut_out":
        return Holdup(name, f"{name} has {pending}, but {one.shut_out}", unserved=True)
    if one.served is None:
        return Holdup(name, f"{name} has {pending}, and Redis is not available", unserved=True)
    if not one.served:
        advice = service.heartbeats.advice(name)
        return Holdup(name, f"no worker serves the queue {name}, which has {pending}; {advice}", unserved=True)
    return Holdup(name, ", and ".join([f"{name} has {pending}", *one.troubles]))


def wait_for_projectors(
    service: Service, timeout: float | None = None, notify: Callable[[str], object] = lambda _: None
) -> int:
    """Wait for all that is in the journal now, and return its position. Raises `Problem` with what holds it up."""
    position, said = entries.head(service.database), set[str]()
    started = served_at = woken_at = monotonic()
    while left := _holdups_or_outage(service, position):
        now = monotonic()
        if not all(one.unserved or one.stuck for one in left):
            served_at = now
        late = now - started >= timeout if timeout is not None else now - served_at >= service.timing.command_give_up
        if late or all(one.stuck for one in left):
            raise Problem("\n".join(one.reason for one in left))
        if now - woken_at >= service.timing.wait_report:
            woken_at = now
            _attend(service, left, said, notify)
        sleep(min(0.02 + (now - started) / 20, 0.25))
    return position


def _holdups_or_outage(service: Service, position: int) -> list[Holdup]:
    try:
        return holdups(service, position)
    except Outage as outage:
        return [Holdup("", str(outage), unserved=True)]


def _attend(service: Service, left: list[Holdup], said: set[str], notify: Callable[[str], object]) -> None:
    """Report each projector without a worker once, and wake the others in case beat is not running."""
    for one in left:
        if one.unserved and one.projector not in said:
            said.add(one.projector)
            notify(one.reason)
        elif not one.unserved and not one.stuck:
            with suppress(Outage):
                checkpoints.wake_behind(service, service.registry.projector(one.projector))
