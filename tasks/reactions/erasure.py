"""Erasing keys from the reactions' tables, and reporting the reactions that hold up an erasure or a redaction."""

from collections.abc import Collection, Iterator
from datetime import datetime

from tasks.db import arrays
from tasks.db.database import Transaction
from tasks.outbox import records
from tasks.reactions.outbox import sink_name, wake_up
from tasks.runtime.extension import Holder
from tasks.runtime.service import Service

# A mirror's unsent changes stay, since they tell it to delete the rows.
_ERASE = """
    SELECT FROM projection_engine.reactions ORDER BY name FOR UPDATE;
    DELETE FROM projection_engine.row_states WHERE ordering_key = ANY(%(keys)s::text[])
        AND reaction = ANY(ARRAY(SELECT name FROM projection_engine.reactions WHERE kind = 'notify'));
    DELETE FROM projection_engine.planned WHERE ordering_key = ANY(%(keys)s::text[])
        AND reaction IN (SELECT name FROM projection_engine.reactions WHERE kind = 'notify');
    UPDATE projection_engine.planned SET due_at = coalesce(due_at, now()), dead_letter_id = NULL, error = NULL
    WHERE ordering_key = ANY(%(keys)s::text[]);
    DELETE FROM projection_engine.attempted WHERE ordering_key = ANY(%(keys)s::text[]);
    DELETE FROM projection_engine.settled WHERE ordering_key = ANY(%(keys)s::text[])
"""
# Matches each column of the cursor, turned into an ordering key as `prefix_of` does it.
_RESTART_BACKFILLS = """
    UPDATE projection_engine.reactions SET backfill_after = '' WHERE %s::text[] && ARRAY(
        SELECT regexp_replace(key, '_id$', '') || ':' || value FROM json_each_text(nullif(backfill_after, '')::json)
    )
"""
_UNSENT = """
    SELECT name, paused, state, array_agg(DISTINCT ordering_key) FROM (
        SELECT reaction, ordering_key, CASE WHEN due_at IS NULL THEN 'dead' WHEN attempts > 0 THEN 'failing' END
        FROM projection_engine.planned WHERE ordering_key = ANY(%(keys)s::text[])
            AND reaction IN (SELECT name FROM projection_engine.reactions WHERE kind <> 'notify')
        UNION ALL
        SELECT reaction, ordering_key, NULL FROM projection_engine.row_states WHERE ordering_key = ANY(%(keys)s::text[])
    ) unsent (name, ordering_key, state) JOIN projection_engine.reactions USING (name)
    GROUP BY 1, 2, 3 ORDER BY 1, 3
"""


def erase(service: Service, tx: Transaction, ordering_keys: Collection[str]) -> None:
    """Also restarts any backfill whose cursor contains an erased id."""
    tx.run(_ERASE, {"keys": (keys := arrays.array(ordering_keys))})
    service.wake_after(tx, *map(wake_up, service.registry.reactions))
    tx.run(_RESTART_BACKFILLS, [keys])


def holding(service: Service, ordering_keys: Collection[str]) -> Iterator[Holder]:
    return _unsent(service, ordering_keys, "the mirror {} has yet to delete the rows")


def behind_on(service: Service, ordering_keys: Collection[str], by: datetime) -> Iterator[Holder]:
    """A notify replaces its unsent messages only once it has planned from the changed rows."""
    return _unsent(service, ordering_keys, "the reaction {} has yet to take in these keys' rows")


def _unsent(service: Service, ordering_keys: Collection[str], cause: str) -> Iterator[Holder]:
    for name, paused, state, keys in service.database.rows(_UNSENT, {"keys": arrays.array(ordering_keys)}):
        holder = Holder(keys, cause.format(name))
        if state == "dead":
            holder.cause += f", but its receiver refused that; run `projections dlq retry --projector {name}`"
        elif paused:
            holder.cause += f", but it is paused; run `projections resume {name}`"
        elif state == "failing":
            holder.cause += ", but it is failing"
            holder.error = records.read(service.database, sink_name(name)).problem
        elif name not in service.registry.reactions:
            holder.cause += ", but it is not declared here; deploy it, or `projections reactions retire` it"
        else:
            holder.queue = name
        yield holder
