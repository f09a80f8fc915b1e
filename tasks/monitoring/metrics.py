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

# Name, after `projection_` -> its labels, and what it is. A name that ends in `_total` is a counter.
METRICS: dict[str, tuple[tuple[str, ...], str]] = {
    "database_connected": ((), "1 if PostgreSQL answers and is not read-only."),
    "redis_connected": ((), "1 if the broker and the cache answer."),
    "state_readable": ((), "1 if the metrics that come from PostgreSQL are in this scrape."),
    "blocking_locks": ((), "Locks that have held up the service's work for some seconds."),
    "beat_running": ((), "1 if beat has been heard lately."),
    "queue_served": (("queue",), "1 if a worker consumes the queue."),
    "queue_length": (("queue",), "Tasks waiting in the broker."),
    "disk_full": ((), "1 if a write has met a full disk in PostgreSQL, and no room has been found since."),
    "journal_position": ((), "The journal's head."),
    "journal_events_total": (("event_type", "status"), "Messages offered to the journal, by what became of them."),
    "rejected_total": ((), "Messages that were rejected, conflicts included."),
    "noticed_events": (("event_type", "kind"), "Accepted events that were probably not meant as they were read."),
    "conflicts": ((), "Open dead letters for an event_id that came again with other content."),
    "gaps": ((), "Runs of versions that have not arrived."),
    "old_gaps": ((), "Gaps older than GAP_GRACE_SECONDS."),
    "failing_tasks": ((), "Background tasks, other than lanes, retries and rebuilds, that have just failed."),
    "unfinished_erasures": ((), "Erasures that have begun and not finished."),
    "table_bytes": (("table",), "The size of one of the engine's tables, as of its last vacuum or analyze."),
    "events_total": (("projector", "event_type", "status"), "Events applied (success) and failed attempts (error)."),
    "event_processing_seconds": (("projector", "event_type"), "An event's share of its batch's time."),
    "batch_size": (("projector",), "Events per transaction."),
    "lag_seconds": (("projector", "event_type"), "How long the oldest unprojected event has waited."),
    "pending_events": (("projector",), "Events waiting to be applied."),
    "held_events": (("projector",), "Events waiting behind a pause or a first catch-up; not counted as pending."),
    "projector_state": (("projector", "state"), "1 for the state that the projector is in."),
    "rebuilds_running": (("projector",), "Rebuilds under way."),
    "rebuild_owed": (("projector",), "1 if some rows may be outdated and no rebuild that would renew them is running."),
    "troubles": (("projector",), "Distinct causes for which its lanes, retries or rebuilds have just failed."),
    "parked_keys": (("projector",), "Ordering keys that wait behind a failed event, retrying or dead."),
    "dead_letters": (("projector",), "Failed events that have used up their retries."),
    "drift_rows": (("projector",), "Rows that verify found to differ from the journal."),
}
_HISTOGRAMS = ("event_processing_seconds", "batch_size")


def declared(registry: Registry) -> dict[str, tuple[tuple[str, ...], str]]:
    return METRICS | {name: one for extension in registry.extensions for name, one in extension.metrics.items()}


def _family(name: str, labels: tuple[str, ...], meaning: str) -> Any:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return (HistogramMetricFamily if name in _HISTOGRAMS else kind)(f"projection_{name}", meaning, labels=labels)


def exposition(registry: Registry, reading: Reading) -> bytes:
    """Prometheus' text format. What cannot be read is left out, not reported as 0."""
    families = {name: _family(name, *one) for name, one in declared(registry).items()}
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
        yield from _of_journal(stored)
        yield from (sample for report in stored.reports for sample in report.samples)
        for one in stored.status.projectors:
            types = registry.projectors[one.name].event_types or [*sorted(registry.event_types), OTHER]
            yield from _of_projector(one, types)
            yield from _of_work(one.name, types, stored.counters[one.name])


def _of_journal(stored: Stored) -> Iterator[Sample]:
    counters = stored.counters[None]
    yield "disk_full", (), bool(stored.status.disk_full)
    yield "journal_position", (), stored.status.head
    yield from (("journal_events_total", tuple(name.split("|")[1:]), counters[name]) for name in sorted(counters))
    yield "rejected_total", (), counters[f"journal|{OTHER}|rejected"]
    yield "conflicts", (), stored.status.conflicts
    yield "failing_tasks", (), sum(not one.startswith(UNKNOWN_PUSHER) for one in stored.status.troubles)
    yield "drift_rows", (audit.NAME,), stored.status.drift


def _of_projector(one: ProjectorStatus, types: Iterable[str]) -> Iterator[Sample]:
    name, held = one.name, one.state in EXPECTED_BACKLOG
    kinds = dict.fromkeys([*types, *one.lag_by_type])  # Corrections can wait too.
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


def _of_work(name: str, types: Iterable[str], counters: Counter[str]) -> Iterator[Sample]:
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
