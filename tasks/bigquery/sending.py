"""Sending one table's claimed rows, and recording each row's outcome."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from time import monotonic

from models.projection.exports import Export
from tasks.bigquery.backoff import Kind, Trouble
from tasks.bigquery.client import BigQuery, reason_of
from tasks.bigquery.encoding import Encoded, Queued, Unsendable, batches, encoder_of

_UNKNOWN_COLUMN = (
    "{} does not accept a column yet ({}); a new column takes BigQuery some minutes. "
    "If it has not been added, run `projections bq setup`"
)


@dataclass
class Sending:
    """A row that ends in none of the three groups was not sent, or failed without using up an attempt."""

    bigquery: BigQuery
    export: Export
    seconds: float  # After this long no further request starts.
    completed: list[int] = field(default_factory=list)
    invalid: dict[int, str] = field(default_factory=dict)
    unlucky: dict[int, str] = field(default_factory=dict)
    answered: bool = False
    trouble: Trouble | None = None
    trouble_rows: int = 0

    def send(self, rows: Sequence[Queued], size: int, check_claim: Callable[[], object]) -> None:
        left, ends = deque(batches(self._encoded(rows), size)), monotonic() + self.seconds
        while left and monotonic() < ends:
            batch = left.popleft()
            check_claim()
            try:
                self._insert(batch)
            except Trouble as trouble:
                self.trouble, self.trouble_rows = trouble, len(batch)
                if trouble.kind is not Kind.TOO_LARGE:
                    return self._stop(batch, trouble)
                if half := len(batch) // 2:
                    left.extendleft([batch[half:], batch[:half]])
                else:  # The row was to blame, and not the size of the batches.
                    self.invalid[batch[0].id], self.trouble, self.answered = str(trouble), None, True
        return None

    def _encoded(self, rows: Sequence[Queued]) -> Iterator[Encoded]:
        encode = encoder_of(self.export)
        for row in rows:
            try:
                if encoded := encode(row):
                    yield encoded
                else:
                    self.completed.append(row.id)
            except Unsendable as reason:
                self.invalid[row.id] = str(reason)

    def _insert(self, batch: list[Encoded]) -> None:
        refused = self.bigquery.insert(self.export.table, batch)
        reasons = {row: {error.get("reason") for error in errors} for row, errors in refused.items()}
        too_early = {row for row, errors in refused.items() if any(map(_is_unknown_column, errors))}
        invalid = {row: reason_of(refused[row]) for row in refused.keys() - too_early if "invalid" in reasons[row]}
        self.completed += [row.id for row in batch if row.id not in refused]
        self.invalid |= invalid
        self.answered = True
        if too_early:
            raise Trouble(Kind.BLOCKED, _UNKNOWN_COLUMN.format(self.export.table, reason_of(refused[min(too_early)])))
        for row in refused:
            if row not in invalid and not (invalid and reasons[row] == {"stopped"}):
                raise Trouble(Kind.OUTAGE, f"BigQuery did not write a row: {reason_of(refused[row])}")

    def _stop(self, batch: list[Encoded], trouble: Trouble) -> None:
        if trouble.kind is Kind.OUTAGE:
            settled = {*self.completed, *self.invalid}
            self.unlucky = {row.id: str(trouble) for row in batch if row.id not in settled}


def _is_unknown_column(error: dict[str, str]) -> bool:
    """BigQuery calls such a row invalid, but the table is at fault. Later parts of a message can quote the row."""
    return error.get("message", "").startswith("no such field")
