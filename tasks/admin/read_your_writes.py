"""Waiting until the read models reflect the journal up to a position: for everyone, or for one ordering key."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic, sleep

from models.keys import slot_of
from models.projector import Projector
from tasks import entries, sweep
from tasks.counting import counted
from tasks.database import Statements
from tasks.errors import Outage, Problem
from tasks.service import Service
from tasks.status import ProjectorStatus, status

_NOTIFY_SECONDS = 2
_GIVE_UP_SECONDS = 20  # Without a timeout: how long workers or the database get to come back.

# Whether the key has an event that the projector handles, after where its rows stand and up to the position.
_KEY_STATE = """
    SELECT parked.position IS NOT NULL, retry_at IS NOT NULL, paused FROM projection_engine.projectors
    JOIN projection_engine.checkpoints ON checkpoints.projector = name AND lane = %(slot)s %% lanes
    LEFT JOIN projection_engine.parked ON parked.projector = name AND parked.ordering_key = %(key)s
    WHERE name = %(name)s AND EXISTS (
        SELECT FROM projection_engine.journal
        WHERE ordering_key = %(key)s AND event_type = ANY(%(types)s::text[])
          AND position > coalesce(parked.position, checkpoints.position) AND position <= %(through)s
    )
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


def holdups_of_key(service: Service, ordering_key: str, position: int) -> list[Holdup]:
    """Empty once every read model reflects that key's events up to the position. Does not wait."""
    with service.database.transaction(snapshot=True) as tx:
        found = [_of_key(tx, projector, ordering_key, position) for projector in service.registry.with_rows()]
    return [holdup for holdup in found if holdup]


def _of_key(tx: Statements, projector: Projector, key: str, through: int) -> Holdup | None:
    name = projector.name
    asked = {"name": name, "slot": slot_of(key), "key": key, "types": projector.event_types, "through": through}
    if (state := tx.row(_KEY_STATE, asked)) is None:
        return None
    parked, retrying, paused = state
    if parked:
        return Holdup(
            name, f"{key} is parked in {name}; see `projections dlq list`", stuck=not retrying or bool(paused)
        )
    return Holdup(name, f"{name} is paused" if paused else f"{name} has not got there yet", stuck=bool(paused))


def holdups(service: Service, position: int) -> list[Holdup]:
    """Empty once every projector has applied all events up to the position. Does not wait."""
    projectors = {one.name: one for one in status(service, position).projectors}
    found = [_behind(one) for one in projectors.values() if one.pending_events or not one.pending_exact]
    for name, count, retrying in service.database.rows(_PARKED_BEFORE, [position]):
        if one := projectors.get(name):
            reason = f"{name} has {count:,} parked, whose later events are held; see `projections dlq list`"
            found.append(Holdup(name, reason, not retrying or one.state == "paused", unserved=not one.served))
    return found


def _behind(one: ProjectorStatus) -> Holdup:
    name, pending = one.name, f"{counted(one.pending_events, 'event')} pending"
    if one.state in ("paused", "paused_at_cap"):
        why = "" if one.state == "paused" else " at its cap on parked keys"
        return Holdup(name, f"{name} is paused{why}, with {pending}; run `projections resume {name}`", stuck=True)
    if one.state == "shut_out":
        return Holdup(name, f"{name} has {pending}, but {one.shut_out}", unserved=True)
    if one.served is None:
        return Holdup(name, f"{name} has {pending}, and Redis is not available", unserved=True)
    if not one.served:
        advice = f"run `projections up` or `celery -A workers worker -Q {name}`"
        return Holdup(name, f"no worker serves the queue {name}, which has {pending}; {advice}", unserved=True)
    return Holdup(name, f"{name} has {pending}")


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
        late = now - started >= timeout if timeout is not None else now - served_at >= _GIVE_UP_SECONDS
        if late or all(one.stuck for one in left):
            raise Problem("\n".join(one.reason for one in left))
        if now - woken_at >= _NOTIFY_SECONDS:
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
    """Say once what nobody is working on, and wake the rest in case beat is away."""
    for one in left:
        if one.unserved and one.projector not in said:
            said.add(one.projector)
            notify(one.reason)
        elif not one.unserved and not one.stuck:
            with suppress(Outage):
                sweep.wake_lanes(service, service.registry.projector(one.projector))
