"""Looking at dead letters, and discarding one.

A letter is `retrying` while its policy has attempts left, then `dead`, and in the end `resolved` or `discarded`.
"""

import json
from collections.abc import Collection, Sequence
from typing import Any

from models.keys import user_key
from tasks import checkpoints
from tasks.errors import NotFound, Problem
from tasks.names import checked_serial
from tasks.selection import Selection, with_message
from tasks.service import Service
from tasks.work import retry_parked

OPEN = ("retrying", "dead")
STATES = (*OPEN, "resolved", "discarded")

_SUMMARY = """
    id, state, projector, ordering_key, position, event_id, event_type, error, attempts,
    first_failed_at, last_failed_at, closed_at
"""
_LIST = f"""
    SELECT {_SUMMARY} FROM projection_engine.dead_letters
    WHERE state = ANY(%(states)s) AND (%(ids)s IS NULL OR id = ANY(%(ids)s::bigint[]))
      AND (%(projector)s IS NULL OR projector = %(projector)s)
      AND (%(user_id)s IS NULL OR ordering_key = %(prefix)s || %(user_id)s)
      AND (%(error)s IS NULL OR strpos(lower(error), lower(%(error)s)) > 0)
    ORDER BY id LIMIT %(limit)s
"""
_ONE = f"SELECT {_SUMMARY}, traceback, data, attributes FROM projection_engine.dead_letters WHERE id = %s"
_COUNTS = """
    SELECT projector, state, count(*) FROM projection_engine.dead_letters WHERE state IN ('retrying', 'dead')
    GROUP BY projector, state
"""
_DISCARD = """
    WITH letter AS (
        UPDATE projection_engine.dead_letters SET state = 'discarded', closed_at = now()
        WHERE id = %s AND state IN ('retrying', 'dead') RETURNING id, projector, ordering_key, position
    ), due AS (
        UPDATE projection_engine.parked SET retry_at = now() WHERE dead_letter_id IN (SELECT id FROM letter)
    )
    INSERT INTO projection_engine.discards (projector, ordering_key, position)
    SELECT projector, ordering_key, position FROM letter WHERE projector IS NOT NULL ON CONFLICT DO NOTHING
"""
_UNPUBLISHED = f"""
    SELECT {_SUMMARY}, data, attributes FROM projection_engine.dead_letters
    WHERE NOT published AND state <> 'retrying' ORDER BY id LIMIT %s
"""
_PUBLISHED = "UPDATE projection_engine.dead_letters SET published = true WHERE id = ANY(%s::bigint[])"


def select(
    service: Service, selection: Selection, states: Sequence[str] = ("dead",), limit: int | None = None
) -> list[dict[str, Any]]:
    if selection.projector is not None:
        service.registry.projector(selection.projector)
    asked = selection.parameters() | {"states": list(states), "limit": limit, "prefix": user_key("")}
    return service.database.records(_LIST, asked)


def select_open(service: Service, selection: Selection, everything: bool) -> list[dict[str, Any]]:
    """The letters to act on. Those named by id must exist, and are taken in any state."""
    selection.check_deliberate(everything)
    for letter_id in selection.ids:
        show(service, letter_id)
    return select(service, selection, STATES if selection.ids else OPEN)


def show(service: Service, letter_id: int) -> dict[str, Any]:
    if not (found := service.database.records(_ONE, [checked_serial("a dead letter's id", letter_id)])):
        raise NotFound(f"there is no dead letter {letter_id}; see `projections dlq list`")
    return with_message(found[0])


def counts(service: Service) -> dict[tuple[str | None, str], int]:
    """Open letters by projector and state. Conflicts are under None."""
    return {(projector, state): count for projector, state, count in service.database.rows(_COUNTS)}


def discard(service: Service, letter_id: int) -> dict[str, Any]:
    """The projector does without this event from now on, through every rebuild. Its key's retry becomes due."""
    letter = show(service, letter_id)
    with service.database.transaction() as tx:
        if name := letter["projector"]:
            checkpoints.lock_all(service, tx, name)
        if name in service.registry.projectors:
            service.wake_after(tx, retry_parked(name, delay=1))
        tx.run(_DISCARD, [letter["id"]])
    if (letter := show(service, letter_id))["state"] != "discarded":
        raise Problem(f"dead letter {letter_id} is resolved: its event was applied, so there is nothing to discard")
    return letter


def unpublished(service: Service, limit: int) -> list[dict[str, Any]]:
    """With `data` as the original bytes and `attributes` as a dict."""
    letters = service.database.records(_UNPUBLISHED, [limit])
    return [one | {"data": bytes(one["data"]), "attributes": json.loads(one["attributes"] or "{}")} for one in letters]


def mark_published(service: Service, ids: Collection[int]) -> None:
    service.database.run(_PUBLISHED, [list(ids)])
