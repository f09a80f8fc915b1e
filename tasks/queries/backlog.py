"""What a projector has yet to apply. Only a bounded window of the journal is read, however large the backlog is."""

from dataclasses import dataclass, field

from models.projection.projector import Projector
from tasks.db.database import Statements
from tasks.journal import archive, survey
from tasks.projection import checkpoints

WINDOW = 20_000  # Positions. Beyond it, counts are estimated from the mix of events within it.


@dataclass
class Backlog:
    """Events of parked keys are not counted. `lags` has, for each event type, how long its oldest event has waited."""

    position: int = 0
    pending: int = 0
    exact: bool = True
    lags: dict[str, float] = field(default_factory=dict)

    @property
    def empty(self) -> bool:
        return self.exact and not self.pending


def backlog(tx: Statements, projector: Projector, through: int) -> Backlog:
    positions = checkpoints.of_lanes(tx, projector) or [0]
    found = Backlog(after := min(positions))
    if after >= through:
        return found
    if after < archive.through(tx):  # Counting archived events would take as long as reading them.
        return Backlog(after, through - after, exact=False, lags={"": survey.age_of_next(tx, after)})
    end, handled = min(through, after + WINDOW), 0
    parked = checkpoints.parked_keys(tx, projector)
    for event_type, events, waiting, lag in survey.waiting_by_type(tx, projector.event_types, positions, end, parked):
        handled += events
        found.pending += waiting
        found.lags |= {} if lag is None else {event_type: max(lag, 0.0)}
    if end < through:
        beyond = sum(max(through - max(position, end), 0) for position in positions) / len(positions)
        found.pending, found.exact = found.pending + round(beyond * (handled / WINDOW if found.lags else 1)), False
        # If no event waits within the window, assume that the next event does. A working lane is never that far behind.
        found.lags = found.lags or {"": survey.age_of_next(tx, end)}
    return found
