"""The metrics. All come from PostgreSQL and the broker, so every server gives the same numbers for the whole fleet."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from tasks.journal import audit
from tasks.monitoring.health_inputs import Reading, Stored
from tasks.projection.counters import BATCH_BOUNDS, OTHER, SECONDS_BOUNDS
from tasks.queries.status import EXPECTED_BACKLOG, UNKNOWN_PUSHER, ProjectorStatus
from tasks.runtime.extension import Report, Sample
from tasks.runtime.registry import Registry

STATES = ("running", "catching_up", "paused", "paused_at_cap", "shut_out")

# Each metric's labels and description, by its name without the prefix `projection_`.
METRICS: dict[str, tuple[tuple[str, ...], str]] = {
    "database_connected": ((), "1 if PostgreSQL answers and is not read-only."),
    "redis_connected": ((), "1 if the broker and the cache answer."),
    "state_readable": ((), "1 if the metrics that come from PostgreSQL are in this scrape."),
    "blocking_locks": ((), "Locks that have held up the service's work for TIMING__LOCK_HELD seconds."),
    "beat_running": ((), "1 if beat has sent a recent heartbeat."),
    "queue_served": (("queue",), "1 if a worker consumes the queue."),
    "queue_length": (("queue",), "Tasks waiting in the broker."),
    "disk_full": ((), "1 if a write found PostgreSQL's disk full, and no probe has found free space since."),
    "journal_position": ((), "The position of the journal's latest event."),
    "journal_events_total": (
        ("event_type", "status"),
        "Messages received. The status is accepted, skipped (accepted, but of an undeclared type), duplicate, "
        "rejected, erased or dropped (by a reader).",
    ),
    "rejected_total": ((), "Messages that were rejected, conflicts included."),
    "noticed_events": (("event_type", "kind"), "Accepted events that got a notice of a probable mistake."),
    "conflicts": ((), "Open dead letters for an event_id that was reused with different content."),
    "gaps": ((), "Ranges of aggregate versions that have not arrived."),
    "old_gaps": ((), "Gaps older than GAP_GRACE_SECONDS."),
    "failing_tasks": ((), "Recent failures of tasks other than a projector's, and limits that a server just reached."),
    "unfinished_erasures": ((), "Unfinished erasures, except those that only wait for a normal delay."),
    "table_bytes": (("table",), "The size of one of the engine's tables, as of its last vacuum or analyze."),
    "events_total": (("projector", "event_type", "status"), "Events applied (success) and failed attempts (error)."),
    "event_processing_seconds": (("projector", "event_type"), "Time per event, as its share of its batch's time."),
    "batch_size": (("projector",), "Events per transaction."),
    "lag_seconds": (("projector", "event_type"), "How long the oldest unprojected event has waited."),
    "pending_events": (("projector",), "Events waiting to be applied. A large backlog is estimated."),
    "held_events": (("projector",), "Events waiting behind a pause or a first catch-up; not counted as pending."),
    "projector_state": (("projector", "state"), f"1 for the projector's state: {', '.join(STATES)}."),
    "rebuilds_running": (("projector",), "Rebuilds under way."),
    "rebuild_owed": (("projector",), "1 if some rows may be outdated and no rebuild that would renew them is running."),
    "troubles": (("projector",), "Distinct causes of recent failures in the projector's lanes, retries or rebuilds."),
    "parked_keys": (("projector",), "Ordering keys that wait behind a failed event."),
    "dead_letters": (("projector",), "Failed events that have used up their retries."),
    "drift_rows": (("projector",), f"Rows that verify found wrong. The engine's own records count as {audit.NAME}."),
}
_HISTOGRAMS = ("event_processing_seconds", "batch_size")


def declared(registry: Registry) -> dict[str, tuple[tuple[str, ...], str]]:
    return METRICS | {name: one for extension in registry.extensions for name, one in extension.metrics.items()}


def family(name: str, labels: tuple[str, ...], meaning: str) -> Any:
    """An empty Prometheus metric, whose type follows from its name."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return (HistogramMetricFamily if name in _HISTOGRAMS else kind)(f"projection_{name}", meaning, labels=labels)


def exposition(registry: Registry, reading: Reading) -> bytes:
    """The metrics in Prometheus' text format. A metric that cannot be read is left out, not reported as 0."""
    families = {name: family(name, *one) for name, one in declared(registry).items()}
    for name, labels, value in _samples(registry, reading):
        families[name].add_metric(labels, *(value if name in _HISTOGRAMS else [float(value)]))
    return generate_latest(SimpleNamespace(collect=families.values))


def _samples(registry: Registry, reading: Reading) -> Iterator[Sample]:
    yield "database_connected", (), reading.database is None
    yield "redis_connected", (), reading.redis_connected
    yield "state_readable", (), isinstance(reading.stored, Stored)
    if isinstance(reading.locks, Report):
        yield "blocking_locks", (), sum(one.verdict != "healthy" for one in reading.locks.findings)
    if isinstance(reading.fleet, Report):
        yield from reading.fleet.samples
    if isinstance(stored := reading.stored, Stored):
        yield from _journal_samples(stored)
        yield from (sample for report in stored.reports for sample in report.samples)
        for one in stored.status.projectors:
            types = registry.projectors[one.name].event_types or [*sorted(registry.event_types), OTHER]
            yield from _state_samples(one, types)
            yield from _counter_samples(one.name, types, stored.counters[one.name])


def _journal_samples(stored: Stored) -> Iterator[Sample]:
    counters = stored.counters[None]
    yield "disk_full", (), bool(stored.status.disk_full)
    yield "journal_position", (), stored.status.head
    yield from (("journal_events_total", tuple(name.split("|")[1:]), counters[name]) for name in sorted(counters))
    yield "rejected_total", (), counters[f"journal|{OTHER}|rejected"]
    yield "conflicts", (), stored.status.conflicts
    yield "failing_tasks", (), sum(not one.startswith(UNKNOWN_PUSHER) for one in stored.status.troubles)
    yield "drift_rows", (audit.NAME,), stored.status.drift


def _state_samples(one: ProjectorStatus, types: Iterable[str]) -> Iterator[Sample]:
    name, held = one.name, one.state in EXPECTED_BACKLOG
    kinds = dict.fromkeys([*types, *one.lag_by_type])  # Corrections lag too, and are not among `types`.
    yield from (("lag_seconds", (name, kind), 0 if held else one.lag_by_type.get(kind, 0)) for kind in kinds)
    yield "pending_events", (name,), 0 if held else one.pending_events
    yield "held_events", (name,), one.pending_events if held else 0
    yield from (("projector_state", (name, state), state == one.state) for state in STATES)
    yield "rebuilds_running", (name,), len(one.rebuilds)
    yield "rebuild_owed", (name,), bool(one.rebuild_owed) and not any(rebuild["whole"] for rebuild in one.rebuilds)
    yield "troubles", (name,), len(one.troubles)
    yield "parked_keys", (name,), one.parked
    yield "dead_letters", (name,), one.dead_letters
    yield "drift_rows", (name,), one.drift


def _counter_samples(name: str, types: Iterable[str], counters: Counter[str]) -> Iterator[Sample]:
    """Every series starts at 0, or `rate` would miss its first errors."""
    counted = [counter.split("|")[1] for counter in counters if counter.startswith("events|")]
    for kind in sorted({*types, *counted}):
        for status in ("success", "error"):
            yield "events_total", (name, kind, status), counters[f"events|{kind}|{status}"]
        buckets = _buckets(counters, f"seconds|{kind}", SECONDS_BOUNDS)
        yield "event_processing_seconds", (name, kind), (buckets, counters[f"seconds_sum|{kind}"])
    yield "batch_size", (name,), (_buckets(counters, "batch", BATCH_BOUNDS), counters["batch_sum"])


def _buckets(counters: Counter[str], prefix: str, bounds: tuple[float, ...]) -> list[tuple[str, int]]:
    counts = accumulate(counters[f"{prefix}|{bound}"] for bound in bounds)
    return list(zip(map(floatToGoString, bounds), counts, strict=True))
