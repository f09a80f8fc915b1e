"""The engine's hooks for the BigQuery sync."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from models.projection.changes import Change
from models.quantities import counted
from tasks.bigquery import erasure, flushing, redactions, switch
from tasks.bigquery.changes import faults, queue_rows, schema_steps
from tasks.bigquery.journal_export import ANALYTICS, EVENTS, queue_entries, queue_rewritten
from tasks.bigquery.settings import BIGQUERY_QUEUE, SyncSettings
from tasks.bigquery.status import status
from tasks.db.database import Transaction
from tasks.journal import lookup
from tasks.outbox.sink import Destination
from tasks.outbox.waking import Delivering
from tasks.runtime.extension import Finding, Holder, Report, Verdict
from tasks.runtime.manifest import Feeder
from tasks.runtime.service import Service

MOST_FAILED, MOST_OVERDUE = 10, 500
_METRICS = {
    "bq_pending_rows": ((), "Rows waiting for BigQuery."),
    "bq_overdue_rows": ((), "Rows that have waited for BigQuery for longer than two flush intervals."),
    "bq_failed_rows": ((), "Rows that BigQuery refused, or that ran out of retries."),
    "bq_latency_seconds": ((), "How long the oldest pending row has waited for BigQuery."),
    "bq_pending_erasures": ((), "Erased users whose rows are not yet deleted from BigQuery."),
}


@dataclass
class BigQueryHealth:
    status: Verdict
    reasons: list[str]
    pending: int
    overdue: int
    failed: int
    latency_seconds: float
    last_sync_at: str | None


class BigQuerySync(Delivering):
    schema_steps = staticmethod(schema_steps)
    on_worker_start = staticmethod(switch.worker_starts)
    before_erasure = staticmethod(erasure.note_events)
    on_erasure = staticmethod(erasure.erase_users)
    on_redaction = staticmethod(redactions.of_events)
    redacting = staticmethod(redactions.pending)

    def __init__(self, settings: SyncSettings) -> None:
        self._enabled = bool(settings.bq_sync_enabled)
        super().__init__(BIGQUERY_QUEUE, self._enabled, "projections.bq_*", metrics=_METRICS, exports=[EVENTS])
        self.periodic = {"bq_flush": settings.bq_sync_interval_seconds}
        self.feeders = [Feeder(ANALYTICS, feed=queue_entries)] if self._enabled else []
        self.default_fields = {"bigquery": None}

    def destinations(self, service: Service) -> Sequence[Destination]:
        return [flushing.destination(service)] if self._enabled else []

    def on_change(self, service: Service, tx: Transaction, changes: Sequence[Change]) -> None:
        queue_rows(tx, changes, service.registry.exports if self._enabled else ())

    def on_rewrite(self, service: Service, tx: Transaction, before: Mapping[int, tuple[str, str]]) -> None:
        if erasure.was_ever_on(service, tx):
            queue_rewritten(tx, before, now := list(lookup.identities(tx, before)), self._enabled)
            deleted = before.keys() - {one.position for one in now}
            erasure.erase_events(service, tx, {position: before[position][0] for position in deleted})

    def holding(self, service: Service, ordering_keys: Collection[str]) -> Iterator[Holder]:
        yield from erasure.holding(service, ordering_keys)
        yield from redactions.pending(service, ordering_keys)

    def report(self, service: Service) -> Report:
        found = status(service)
        redacting = [
            Finding.because("healthy" if one.by_itself else "degraded", one.cause, one.error)
            for one in (redactions.pending(service) if found["redactions"] else ())
        ]
        if not found["enabled"]:
            return Report(redacting)
        pending, overdue, failed = found["queueStats"]["pending"], found["overdueCount"], found["queueStats"]["failed"]
        figures = pending, overdue, failed, found["oldestPendingSeconds"] or 0.0
        reasons, erasures = list(faults(service)), found["erasures"]
        if failed > MOST_FAILED:
            reasons.append(f"{failed:,} rows failed to reach BigQuery; see `projections bq status`")
        if overdue > MOST_OVERDUE:
            reasons.append(f"{overdue:,} rows have waited for BigQuery for over two flush intervals")
        verdict: Verdict = "unhealthy" if failed > MOST_FAILED else "degraded" if reasons else "healthy"
        note = f"{counted(erasures['pending'], 'erasure')} waiting for BigQuery; `projections bq status` says why"
        notes = [Finding("healthy", note)] if erasures["pending"] else []
        return Report(
            # At worst degraded, since the read models are not affected.
            [Finding("degraded", reason) for reason in reasons] + notes + redacting,
            {"bigquery": BigQueryHealth(verdict, reasons, *figures, found["lastSyncAt"])},
            [(name, (), figure) for name, figure in zip(_METRICS, [*figures, erasures["pending"]], strict=True)],
        )
