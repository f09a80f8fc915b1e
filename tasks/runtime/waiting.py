"""The size and age of a queue of background work, for health and the metrics."""

from dataclasses import dataclass

from tasks.db.database import Parameters, Statements
from tasks.runtime.extension import Finding
from tasks.runtime.timing import Timing

MOST_COUNTED = 100_000  # Health must stay quick however much is waiting.

_WAITING = f"""
    SELECT count(*), coalesce(extract(epoch FROM clock_timestamp() - min(since))::float, 0)
    FROM ({{}} LIMIT {MOST_COUNTED}) waiting (since)
"""


@dataclass(frozen=True)
class Waiting:
    count: int
    seconds: float

    @classmethod
    def read(cls, tx: Statements, query: str, parameters: Parameters = None) -> "Waiting":
        """`query` selects the time since which each record has waited, the oldest first."""
        return cls(*tx.row(_WAITING.format(query), parameters))

    def findings(self, timing: Timing, work: str, queue: str) -> list[Finding]:
        if self.seconds < timing.work_stalled:
            return []
        count = f"at least {self.count:,}" if self.count == MOST_COUNTED else f"{self.count:,}"
        advice = f"the notes name any task that fails; otherwise check the workers of the queue {queue}"
        waiting = f"{count} waiting for up to {self.seconds:,.0f} s"
        return [Finding("degraded", f"{work} is stalled, with {waiting}; {advice}")]
