"""Backoff: how long a table waits after a failed request, and how large its next batches are."""

from dataclasses import dataclass
from enum import StrEnum

from tasks.bigquery.settings import SyncFields
from tasks.db.errors import Problem

LONGEST_WAIT = 60  # As a multiple of the first wait: 300 s if that is 5 s.
QUOTA_FIRST_WAIT, QUOTA_LONGEST_WAIT = 12, 180


class Kind(StrEnum):
    OUTAGE = "outage"  # The only kind that uses up a row's retries.
    QUOTA = "quota"
    TOO_LARGE = "too_large"
    BLOCKED = "blocked"


class Trouble(Problem):
    """A whole request failed."""

    def __init__(self, kind: Kind, words: str) -> None:
        super().__init__(words)
        self.kind = kind


@dataclass(frozen=True)
class Pace:
    trouble: str | None = None
    failures: int = 0
    batch_limit: int | None = None

    def batch_size(self, settings: SyncFields) -> int:
        """A table in backoff sends one row first, as a probe."""
        return 1 if self.trouble else self._limit(settings)

    def _limit(self, settings: SyncFields) -> int:
        return min(self.batch_limit or settings.bq_sync_batch_size, settings.bq_sync_batch_size)

    def failed(self, kind: Kind, rows: int, settings: SyncFields) -> "Pace":
        """An outage halves the batches too, since too large a request can show as a dropped connection."""
        limit = self.batch_limit
        if kind is Kind.TOO_LARGE:
            limit = max(1, rows // 2)
        elif kind is Kind.QUOTA or (kind is Kind.OUTAGE and rows > 1):
            limit = max(1, self._limit(settings) // 2)
        return Pace(kind, self.failures + 1, limit)

    def succeeded(self, settings: SyncFields, *, may_grow: bool) -> "Pace":
        limit = self._limit(settings) * (2 if may_grow and not self.trouble else 1)
        return Pace(batch_limit=limit if limit < settings.bq_sync_batch_size else None)

    def wait(self, settings: SyncFields) -> float:
        if not self.trouble:
            return 0
        first, longest = (QUOTA_FIRST_WAIT, QUOTA_LONGEST_WAIT) if self.trouble == Kind.QUOTA else (1, LONGEST_WAIT)
        return settings.bq_sync_retry_seconds * min(first << min(self.failures - 1, 10), longest)
