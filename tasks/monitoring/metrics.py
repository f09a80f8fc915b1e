"""The metrics. All come from PostgreSQL and the broker, so every server gives the same numbers for the whole fleet."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from tasks.readings import Bridge, Fleet, Reading, Stored
from tasks.registry import Registry
from tasks.status import REPORTED_APART, ProjectorStatus
from tasks.tallies import BATCH_BOUNDS, OTHER, SECONDS_BOUNDS

STATES = ("running", "catching_up", "paused", "paused_at_cap", "shut_out")

# Name, after `projection_` -> its labels, and what it is. A name that ends in `_total` is a counter.
METRICS: dict[str, tuple[tuple[str, ...], str]] = {
    "database_connected": ((), "1 if PostgreSQL answers and is not read-only."),
    "redis_connected": ((), "1 if the broker and the cache answer."),
    "state_readable": ((), "1 if the metrics that come from PostgreSQL are in this scrape."),
    "beat_running": ((), "1 if beat has been heard lately."),
    "queue_served": (("queue",), "1 if a worker consumes the queue."),
    "subscription_connected": (("subscription",), "1 if a bridge pulls from the subscription."),
    "bridge_silent_seconds": (("subscription",), "Time since a bridge last reported; +Inf if none ever has."),
    "journal_position": ((), "The journal's head."),
    "journal_events_total": (("event_type", "status"), "Messages offered to the journal, by what became of them."),
    "rejected_total": ((), "Messages that were rejected, conflicts included."),
    "conflicts": ((), "Open dead letters for an event_id that came again with other content."),
    "gaps": ((), "Runs of versions that have not arrived."),
    "old_gaps": ((), "Gaps older than GAP_GRACE_SECONDS."),
    "events_total": (("projector", "event_type", "status"), "Events applied (success) and failed attempts (error)."),
    "event_processing_seconds": (("projector", "event_type"), "An event's share of its batch's time."),
    "batch_size": (("projector",), "Events per transaction."),
    "lag_seconds": (("projector", "event_type"), "How long the oldest unprojected event has waited."),
    "pending_events": (("projector",), "Events waiting to be applied."),
    "held_events": (("projector",), "Events waiting behind a pause or a first catch-up; not counted as pending."),
    "projector_state": (("projector", "state"), "1 for the state that the projector is in."),
    "rebuilds_running": (("projector",), "Rebuilds under way."),
    "parked_keys": (("projector",), "Ordering keys that wait behind a failed event, retrying or dead."),
    "dead_letters": (("projector",), "Failed events that have used up their retries."),
    "drift_rows": (("projector",), "Rows that verify found to differ from the journal."),
    "bq_pending_rows": ((), "Rows waiting for BigQuery."),
    "bq_overdue_rows": ((), "Rows that have waited for BigQuery for longer than two flush intervals."),
    "bq_failed_rows": ((), "Rows that BigQuery refused, or that ran out of retries."),
    "bq_latency_seconds": ((), "How long the oldest pending row has waited for BigQuery."),
}
_HISTOGRAMS = ("event_processing_seconds", "batch_size")

Sample = tuple[str, tuple[str, ...], Any]  # A histogram's value is its buckets and its sum.


@dataclass
class _Scrape:
    samples: Iterable[Sample]

    def collect(self) -> Iterable[Metric]:
        families = {name: _family(name) for name in METRICS}
        for name, labels, value in self.samples:
            families[name].add_metric(labels, *(value if name in _HISTOGRAMS else [float(value)]))
        return families.values()


def _family(name: str) -> Any:
    labels, meaning = METRICS[name]
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return (HistogramMetricFamily if name in _HISTOGRAMS else kind)(f"projection_{name}", meaning, labels=labels)


def exposition(registry: Registry, reading: Reading) -> bytes:
    """Prometheus' text format. What cannot be read is left out, not reported as 0."""
    return generate_latest(_Scrape(_samples(registry, reading)))


def _samples(registry: Registry, reading: Reading) -> Iterator[Sample]:
    yield "database_connected", (), reading.database is None
    yield "redis_connected", (), reading.redis_connected
    yield "state_readable", (), isinstance(reading.stored, Stored)
    if isinstance(fleet := reading.fleet, Fleet):
        yield "beat_running", (), fleet.beat
        yield from (("queue_served", (queue,), served) for queue, served in fleet.served.items())
    if isinstance(stored := reading.stored, Stored):
        yield from _of_journal(stored)
        yield from _of_bridges(stored.bridges)
        yield from _of_bigquery(stored.bigquery)
        for one in stored.status.projectors:
            types = registry.projectors[one.name].event_types or [*sorted(registry.event_types), OTHER]
            yield from _of_projector(one, types)
            yield from _of_work(one.name, types, stored.tallies.get(one.name, Counter()))


def _of_journal(stored: Stored) -> Iterator[Sample]:
    tallies = stored.tallies[None]
    yield "journal_position", (), stored.status.head
    yield from (("journal_events_total", tuple(name.split("|")[1:]), tallies[name]) for name in sorted(tallies))
    yield "rejected_total", (), tallies[f"journal|{OTHER}|rejected"]
    yield "conflicts", (), stored.status.conflicts
    yield "gaps", (), stored.gaps
    yield "old_gaps", (), stored.old_gaps


def _of_bridges(bridges: list[Bridge]) -> Iterator[Sample]:
    for one in bridges:
        yield "subscription_connected", (one.subscription,), one.connected
        yield "bridge_silent_seconds", (one.subscription,), "inf" if one.silent_seconds is None else one.silent_seconds


def _of_bigquery(status: Mapping[str, Any]) -> Iterator[Sample]:
    if status["enabled"]:
        yield "bq_pending_rows", (), status["queueStats"]["pending"]
        yield "bq_overdue_rows", (), status["overdueCount"]
        yield "bq_failed_rows", (), status["queueStats"]["failed"]
        yield "bq_latency_seconds", (), status["oldestPendingSeconds"] or 0


def _of_projector(one: ProjectorStatus, types: Iterable[str]) -> Iterator[Sample]:
    name, apart = one.name, one.state in REPORTED_APART
    yield from (("lag_seconds", (name, kind), 0 if apart else one.lag_by_type.get(kind, 0)) for kind in types)
    yield "pending_events", (name,), 0 if apart else one.pending_events
    yield "held_events", (name,), one.pending_events if apart else 0
    yield from (("projector_state", (name, state), state == one.state) for state in STATES)
    yield "rebuilds_running", (name,), len(one.rebuilds)
    yield "parked_keys", (name,), one.parked
    yield "dead_letters", (name,), one.dead_letters
    yield "drift_rows", (name,), one.drift


def _of_work(name: str, types: Iterable[str], tallies: Counter[str]) -> Iterator[Sample]:
    """Every series starts at 0, or `rate` would miss its first errors."""
    counted = [tally.split("|")[1] for tally in tallies if tally.startswith("events|")]
    for kind in sorted({*types, *counted}):
        for status in ("success", "error"):
            yield "events_total", (name, kind, status), tallies[f"events|{kind}|{status}"]
        buckets = _buckets(tallies, f"seconds|{kind}", SECONDS_BOUNDS)
        yield "event_processing_seconds", (name, kind), (buckets, tallies[f"seconds_sum|{kind}"])
    yield "batch_size", (name,), (_buckets(tallies, "batch", BATCH_BOUNDS), tallies["batch_sum"])


def _buckets(tallies: Counter[str], prefix: str, bounds: tuple[float, ...]) -> list[tuple[str, int]]:
    counts = accumulate(tallies[f"{prefix}|{bound}"] for bound in bounds)
    return list(zip(map(floatToGoString, bounds), counts, strict=True))
