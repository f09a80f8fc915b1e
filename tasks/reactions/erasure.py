"""What is left of an erased key in the reactions: the deletions that mirrors have yet to take."""

from collections.abc import Collection, Iterator

from models.events.keys import prefix_of
from tasks.db import arrays
from tasks.db.database import Transaction
from tasks.outbox import records
from tasks.projection import projector_state
from tasks.reactions.outbox import sink_name
from tasks.runtime.extension import Holder
from tasks.runtime.service import Service

_RESTART_BACKFILLS = """
    UPDATE projection_engine.reactions SET backfill_after = ''
    WHERE source = %s AND nullif(backfill_after, '')::json ->> %s = %s
"""
_UNSENT = """
    SELECT name, paused, state, array_agg(DISTINCT ordering_key) FROM (
        SELECT reaction, ordering_key, CASE WHEN due_at IS NULL THEN 'dead' WHEN attempts > 0 THEN 'failing' END
        FROM projection_engine.planned WHERE ordering_key = ANY(%(keys)s::text[])
        UNION ALL
        SELECT reaction, ordering_key, NULL FROM projection_engine.row_states WHERE ordering_key = ANY(%(keys)s::text[])
    ) unsent (name, ordering_key, state) JOIN projection_engine.reactions USING (name)
    GROUP BY 1, 2, 3 ORDER BY 1, 3
"""


def restart_backfills(tx: Transaction, ordering_key: str) -> None:
    """Those that have stopped at one of the key's rows, and so hold its id."""
    for projector in projector_state.of_all(tx).values():
        for table, owner in projector.owners.items():
            if ordering_key.startswith(prefix := prefix_of(owner)):
                tx.run(_RESTART_BACKFILLS, [table, owner, ordering_key.removeprefix(prefix)])


def holding(service: Service, ordering_keys: Collection[str]) -> Iterator[Holder]:
    unsent = service.database.rows(_UNSENT, {"keys": arrays.array(ordering_keys)})
    for name, paused, state, keys in unsent:
        start = f"the mirror {name} has yet to delete the rows"
        if state == "dead":
            yield Holder(
                keys, f"{start}, but its receiver refused that; run `projections dlq retry --projector {name}`"
            )
        elif paused:
            yield Holder(keys, f"{start}, but it is paused; run `projections resume {name}`")
        elif state == "failing":
            yield Holder(
                keys, f"{start}, but it is failing", error=records.read(service.database, sink_name(name)).problem
            )
        elif name not in service.registry.reactions:
            yield Holder(keys, f"{start}, but it is not declared here; deploy it, or `projections reactions retire` it")
        else:
            yield Holder(keys, start, queue=name)
