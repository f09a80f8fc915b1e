"""Changing the number of a projector's lanes while events flow. The lanes stop at a barrier and are replaced there."""

from collections import Counter

from psycopg2.extras import Json

from models.projection.projector import Projector
from tasks.db.database import Transaction
from tasks.projection import checkpoints
from tasks.runtime.service import Service
from tasks.runtime.wakeups import project_lane

_ASK = "UPDATE projection_engine.projectors SET wanted_lanes = %s, barrier = %s WHERE name = %s"
_WANTED = """
    SELECT wanted_lanes FROM projection_engine.projectors
    WHERE name = %s AND barrier <= ALL (SELECT position FROM projection_engine.checkpoints WHERE projector = name)
"""
_REPLACE = """
    DELETE FROM projection_engine.checkpoints WHERE projector = %(name)s;
    INSERT INTO projection_engine.checkpoints (projector, lane, lanes, position, caught_up, tallies)
    SELECT %(name)s, lane, %(lanes)s, %(position)s, %(caught_up)s,
           CASE lane WHEN 0 THEN %(counters)s::jsonb ELSE '{}' END
    FROM generate_series(0, %(lanes)s - 1) lane
"""


def request(service: Service, tx: Transaction, projector: Projector, lanes: int) -> None:
    """Set a barrier at the leading lane. The last lane to reach it replaces them all."""
    barrier = max(position for _, position, _, _ in checkpoints.lock_all(service, tx, projector.name))
    tx.run(_ASK, [lanes, barrier, projector.name])
    _replace(service, tx, projector)


def replace_if_due(service: Service, projector: Projector) -> None:
    if service.database.value(_WANTED, [projector.name]):
        with service.database.transaction() as tx:
            _replace(service, tx, projector)


def _replace(service: Service, tx: Transaction, projector: Projector) -> None:
    old = checkpoints.lock_all(service, tx, projector.name)
    if lanes := tx.value(_WANTED, [projector.name]):
        counters: Counter[str] = Counter()
        for *_, own in old:
            counters.update(own)
        new = {"name": projector.name, "lanes": lanes, "position": old[0][1], "caught_up": all(row[2] for row in old)}
        tx.run(_REPLACE, new | {"counters": Json(counters)})
        tx.run(_ASK, [None, None, projector.name])
        service.wake_after(tx, *(project_lane(projector.name, lane) for lane in range(lanes)))
