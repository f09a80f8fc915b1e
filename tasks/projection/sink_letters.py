"""The sinks' queries on dead letters: closing the letters of refused messages, and finding letters to publish."""

from collections.abc import Collection
from datetime import datetime
from typing import Any, Literal

from tasks.db import arrays
from tasks.db.database import Statements
from tasks.runtime.waiting import Waiting

_CLOSE = """
    UPDATE projection_engine.dead_letters SET state = %s, closed_at = now()
    WHERE id = ANY(%s::bigint[]) AND state = 'dead'
"""
_DISCARD_ALL = """
    UPDATE projection_engine.dead_letters SET state = 'discarded', closed_at = now()
    WHERE projector = %s AND position IS NULL AND state = 'dead'
"""
_LAST_FAILURE = "SELECT max(last_failed_at) FROM projection_engine.dead_letters WHERE projector = %s AND state = 'dead'"
_UNPUBLISHED = "FROM projection_engine.dead_letters WHERE NOT published AND state <> 'retrying' ORDER BY id"
_TO_PUBLISH = "id, projector, position, event_type, error, data, attributes"
FIRST_UNPUBLISHED = f"SELECT last_failed_at {_UNPUBLISHED} LIMIT 1"
_PUBLISHED = "UPDATE projection_engine.dead_letters SET published = true WHERE id = ANY(%s::bigint[])"


def close(tx: Statements, ids: Collection[int], state: Literal["resolved", "discarded"]) -> None:
    if ids:
        tx.run(_CLOSE, [state, arrays.array(ids)])


def discard_all(tx: Statements, reaction: str) -> None:
    tx.run(_DISCARD_ALL, [reaction])


def last_failure(tx: Statements, name: str) -> datetime | None:
    """When the latest open letter of this reaction or derived table failed."""
    failed_at: datetime | None = tx.value(_LAST_FAILURE, [name])
    return failed_at


def unpublished(tx: Statements, limit: int) -> list[dict[str, Any]]:
    return tx.records(f"SELECT {_TO_PUBLISH} {_UNPUBLISHED} LIMIT %s", [limit])


def waiting_to_be_published(tx: Statements) -> Waiting:
    return Waiting.read(tx, f"SELECT last_failed_at {_UNPUBLISHED}")


def mark_published(tx: Statements, ids: Collection[int]) -> None:
    tx.run(_PUBLISHED, [arrays.array(ids)])
