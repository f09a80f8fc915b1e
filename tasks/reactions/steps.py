"""Recording the intermediate states of rows within one write, which a trigger cannot see.

The notifies are read from the database, so a worker records states even for a notify that its code does not declare.
"""

from collections.abc import Sequence

import msgspec

from models.projection.changes import Steps
from models.projection.row import Table
from tasks.db import arrays
from tasks.db.database import Statements, Transaction
from tasks.db.prepared import Frequent

_DEPLOYED = Frequent("SELECT source, history_through FROM projection_engine.reactions WHERE kind = 'notify'")
# `state` is the row before the write. Older releases read only that, and ignore `steps`.
_RECORD = """
    INSERT INTO projection_engine.row_states (reaction, ordering_key, state, deleted, quiet, steps)
    SELECT name, key, state, deleted, true, steps
    FROM unnest(%s::text[], %s::text[], %s::text[], %s::boolean[], %s::text[]) sent (source, key, state, deleted, steps)
    JOIN projection_engine.reactions USING (source) WHERE kind = 'notify'
"""


def news_after(tx: Statements, tables: Sequence[Table]) -> dict[Table, list[int]]:
    deployed = tx.rows(_DEPLOYED)
    found = {table: [position for source, position in deployed if source == table.name] for table in tables}
    return {table: positions for table, positions in found.items() if positions}


def record(tx: Transaction, of_rows: Sequence[Steps]) -> None:
    tx.run(_RECORD, arrays.columns(map(_as_stored, of_rows)))


def _as_stored(steps: Steps) -> tuple[str, str, str, bool, str]:
    table = steps.table
    before = msgspec.json.encode(steps.before or dict(zip(table.key, steps.key, strict=True))).decode()
    states = msgspec.json.encode(steps.states).decode()
    return table.name, table.ordering_key(steps.key), before, steps.before is None, states
