"""Looking at the lanes of all projectors, which needs no lock. `checkpoints` locks and moves them."""

from typing import NamedTuple

from tasks.db.database import Statements
from tasks.journal.entries import HEAD

_OF_ALL = f"""
    SELECT projector, lane, tallies, checkpoints.xmax::text,
           position < {HEAD} AND paused IS NULL AND updated_at < now() - %s * interval '1 second'
    FROM projection_engine.checkpoints JOIN projection_engine.projectors ON name = projector ORDER BY projector, lane
"""
_FAR_BEHIND = f"""
    SELECT FROM projection_engine.checkpoints JOIN projection_engine.projectors ON name = projector
    WHERE paused IS NULL GROUP BY name HAVING max(position) < {HEAD} - 1000 LIMIT 1
"""


class LaneState(NamedTuple):
    projector: str
    number: int
    counters: dict[str, int]
    locked_by: str  # The id of the transaction that last locked it.
    stalled: bool


def of_all(tx: Statements, stalled_after: float = 0) -> list[LaneState]:
    return [LaneState(*row) for row in tx.rows(_OF_ALL, [stalled_after])]


def any_far_behind(tx: Statements) -> bool:
    """Among the projectors that are not paused."""
    return tx.row(_FAR_BEHIND) is not None
