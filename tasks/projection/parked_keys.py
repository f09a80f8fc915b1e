"""Reading parked keys, without locks. `parking` parks and releases them."""

from collections.abc import Collection
from datetime import datetime
from typing import Any, NamedTuple

from models.projection.projector import Projector
from tasks.db import arrays
from tasks.db.database import Statements

_OF_KEYS = """
    SELECT parked.ordering_key, parked.position, letter.id, letter.position, attempts, state = 'discarded'
    FROM projection_engine.parked JOIN projection_engine.dead_letters letter ON letter.id = dead_letter_id
    WHERE parked.projector = %s AND parked.ordering_key = ANY(%s::text[])
"""
# Retries go on at MAX_PARKED_KEYS, so that a passing fault clears by itself. An operator's pause stops them.
_DUE = """
    SELECT ordering_key FROM projection_engine.parked JOIN projection_engine.projectors ON name = projector
    WHERE projector = %(projector)s AND retry_at <= clock_timestamp() AND paused IS DISTINCT FROM 'operator'
      AND (%(key)s IS NULL OR ordering_key = %(key)s)
    ORDER BY retry_at
"""
_FAILED_BEFORE = """
    SELECT parked.ordering_key
    FROM projection_engine.parked JOIN projection_engine.dead_letters letter ON letter.id = dead_letter_id
    WHERE parked.projector = %s AND parked.ordering_key >= %s AND parked.ordering_key < %s AND last_failed_at < %s
"""
_HOLDING_BACK = """
    SELECT parked.projector, count(*), bool_or(retry_at IS NOT NULL)
    FROM projection_engine.parked JOIN projection_engine.dead_letters letter ON letter.id = dead_letter_id
    WHERE least(parked.position + 1, letter.position) <= %s GROUP BY parked.projector
"""
_ERASE = """
    DELETE FROM projection_engine.parked WHERE projector = %(projector)s AND ordering_key = ANY(%(keys)s::text[]);
    DELETE FROM projection_engine.discards WHERE projector = %(projector)s AND ordering_key = ANY(%(keys)s::text[]);
    DELETE FROM projection_engine.time_marks WHERE projector = %(projector)s AND ordering_key = ANY(%(keys)s::text[])
"""


class Parked(NamedTuple):
    position: int  # The key's rows reflect its events up to here.
    letter_id: int
    failed_at: int
    attempts: int
    discarded: bool


def of_keys(tx: Statements, projector: Projector, keys: Collection[str]) -> dict[str, Parked]:
    return {key: Parked(*rest) for key, *rest in tx.rows(_OF_KEYS, [projector.name, arrays.array(keys)])}


def due(tx: Statements, projector: Projector, key: str | None = None) -> list[str]:
    return tx.values(_DUE, {"projector": projector.name, "key": key})


def failed_before(tx: Statements, projector: Projector, chunk: tuple[str, str], time: datetime) -> list[str]:
    """The parked keys in this range that were last tried before that time."""
    return tx.values(_FAILED_BEFORE, [projector.name, *chunk, time])


def holding_back(tx: Statements, position: int) -> list[tuple[Any, ...]]:
    """Each projector that has keys parked before this position, their number, and whether any will be retried."""
    return tx.rows(_HOLDING_BACK, [position])


def erase(tx: Statements, projector: str, keys: Collection[str]) -> None:
    """Delete the keys' parking, discards and watermarks. The caller holds every lane."""
    tx.run(_ERASE, {"projector": projector, "keys": arrays.array(keys)})
