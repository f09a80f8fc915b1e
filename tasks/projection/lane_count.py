"""Pausing a projector, and changing the number of its lanes while events flow."""

from collections import Counter
from time import sleep

from psycopg2.extras import Json

from models.keys import SLOTS
from models.projector import Projector
from tasks import checkpoints
from tasks.database import Transaction
from tasks.errors import Problem
from tasks.service import Service
from tasks.work import project_lane, retry_parked

_SET_PAUSED = "UPDATE projection_engine.projectors SET paused = %s WHERE name = %s"
_ASK = "UPDATE projection_engine.projectors SET wanted_lanes = %s, barrier = %s WHERE name = %s"
_WANTED = """
    SELECT wanted_lanes FROM projection_engine.projectors
    WHERE name = %s AND barrier <= ALL (SELECT position FROM projection_engine.checkpoints WHERE projector = name)
"""
_REPLACE = """
    DELETE FROM projection_engine.checkpoints WHERE projector = %(name)s;
    INSERT INTO projection_engine.checkpoints (projector, lane, lanes, position, caught_up, tallies)
    SELECT %(name)s, lane, %(lanes)s, %(position)s, %(caught_up)s,
           CASE lane WHEN 0 THEN %(tallies)s::jsonb ELSE '{}' END
    FROM generate_series(0, %(lanes)s - 1) lane
"""
_CHANGING = "SELECT wanted_lanes IS NOT NULL, paused FROM projection_engine.projectors WHERE name = %s"


def pause(service: Service, name: str) -> dict[str, object]:
    """Returns once the batches in flight have ended."""
    return _set_paused(service, service.registry.projector(name), "operator")


def resume(service: Service, name: str) -> dict[str, object]:
    return _set_paused(service, service.registry.projector(name), None)


def _set_paused(service: Service, projector: Projector, paused: str | None) -> dict[str, object]:
    with service.database.transaction() as tx:
        checkpoints.lock_all(service, tx, projector.name)
        tx.run(_SET_PAUSED, [paused, projector.name])
        service.wake_after(tx, retry_parked(projector.name))
    return {"projector": projector.name, "paused": paused is not None}


def set_lanes(service: Service, name: str, lanes: int) -> None:
    projector = service.registry.projector(name)
    if not 1 <= lanes <= SLOTS:
        raise Problem(f"a projector can have 1 to {SLOTS:,} lanes")
    if projector.inline and lanes != 1:
        raise Problem(f"{name} is inline, so it has one lane: the append itself")
    with service.database.transaction() as tx:
        ask_for_lanes(service, tx, projector, lanes)


def ask_for_lanes(service: Service, tx: Transaction, projector: Projector, lanes: int) -> None:
    """Set a barrier at the leading lane. The last lane to reach it replaces them all."""
    barrier = max(position for _, position, _, _ in checkpoints.lock_all(service, tx, projector.name))
    tx.run(_ASK, [lanes, barrier, projector.name])
    _replace(service, tx, projector)


def replace_lanes(service: Service, projector: Projector) -> None:
    if service.database.value(_WANTED, [projector.name]):
        with service.database.transaction() as tx:
            _replace(service, tx, projector)


def _replace(service: Service, tx: Transaction, projector: Projector) -> None:
    old = checkpoints.lock_all(service, tx, projector.name)
    if lanes := tx.value(_WANTED, [projector.name]):
        tallies: Counter[str] = Counter()
        for *_, own in old:
            tallies.update(own)
        new = {"name": projector.name, "lanes": lanes, "position": old[0][1], "caught_up": all(row[2] for row in old)}
        tx.run(_REPLACE, new | {"tallies": Json(tallies)})
        tx.run(_ASK, [None, None, projector.name])
        service.wake_after(tx, *(project_lane(projector.name, lane) for lane in range(lanes)))


def wait_for_lanes(service: Service, name: str) -> bool:
    """Whether the change is made. False if nobody is working toward it, so that it happens later."""
    while (state := service.database.row(_CHANGING, [name]))[0]:
        if state[1] or not service.presence.served([name]):
            return False
        sleep(0.05)
    return True
