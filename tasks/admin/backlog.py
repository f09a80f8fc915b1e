"""What a projector has yet to apply. It looks at a bounded window of the journal, however large the backlog."""

from dataclasses import dataclass, field

from models.projector import Projector
from tasks.database import Statements

WINDOW = 20_000  # Positions. Beyond it, counts are estimated from the mix of events within it.

_CHECKPOINTS = "SELECT position FROM projection_engine.checkpoints WHERE projector = %s ORDER BY lane"
_IN_WINDOW = """
    SELECT event_type, count(*), count(*) FILTER (WHERE waits),
           extract(epoch FROM clock_timestamp() - min(received_at) FILTER (WHERE waits))::float
    FROM (
        SELECT event_type, received_at, position > (%(positions)s::bigint[])[slot %% %(lanes)s + 1] AS waits
        FROM projection_engine.journal
        WHERE position > %(after)s AND position <= %(through)s
          AND (%(types)s::text[] IS NULL OR event_type = ANY(%(types)s::text[]))
          AND ordering_key NOT IN (SELECT ordering_key FROM projection_engine.parked WHERE projector = %(projector)s)
    ) events GROUP BY event_type
"""
_AGE_OF_NEXT = """
    SELECT extract(epoch FROM clock_timestamp() - received_at)::float FROM projection_engine.journal
    WHERE position > %s ORDER BY position LIMIT 1
"""


@dataclass
class Backlog:
    """Parked keys' events are left out. `lags` has, by event type, the seconds that the oldest has waited."""

    position: int = 0
    pending: int = 0
    exact: bool = True
    lags: dict[str, float] = field(default_factory=dict)

    @property
    def empty(self) -> bool:
        return self.exact and not self.pending


def backlog(tx: Statements, projector: Projector, through: int) -> Backlog:
    positions = tx.values(_CHECKPOINTS, [projector.name]) or [0]
    found = Backlog(after := min(positions))
    if after >= through:
        return found
    end, handled = min(through, after + WINDOW), 0
    asked = {"projector": projector.name, "types": projector.event_types, "after": after, "through": end}
    for event_type, events, waiting, lag in tx.rows(
        _IN_WINDOW, asked | {"positions": positions, "lanes": len(positions)}
    ):
        handled += events
        found.pending += waiting
        found.lags |= {} if lag is None else {event_type: max(lag, 0.0)}
    if end < through:
        beyond = sum(max(through - max(position, end), 0) for position in positions) / len(positions)
        found.pending, found.exact = found.pending + round(beyond * (handled / WINDOW if found.lags else 1)), False
        # Nothing waits within the window, but anything beyond it may. A lane that works is never that far back.
        found.lags = found.lags or {"": max(tx.value(_AGE_OF_NEXT, [end]) or 0.0, 0.0)}
    return found
