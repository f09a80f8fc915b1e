"""The verdict on a reading, with its reasons in words."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tasks.counting import counted
from tasks.readings import Bridge, Fleet, Reading, Stored, subscriptions
from tasks.service import Service
from tasks.status import REPORTED_APART, ProjectorStatus

DEGRADED_LAG_SECONDS = 10
UNHEALTHY_LAG_SECONDS = 60
MOST_BIGQUERY_FAILED = 10
MOST_BIGQUERY_OVERDUE = 500

Verdict = Literal["healthy", "degraded", "unhealthy"]
Finding = tuple[Verdict, str]  # One that leaves the service healthy is a note.
_WORST_FIRST: tuple[Verdict, ...] = ("unhealthy", "degraded", "healthy")


@dataclass
class ProjectorHealth(ProjectorStatus):
    status: Verdict
    events_applied: int
    keeps_rows: bool


@dataclass
class BigQueryHealth:
    status: Verdict
    reasons: list[str]
    pending: int
    overdue: int
    failed: int
    latency_seconds: float
    last_sync_at: str | None


@dataclass
class Health:
    """What cannot be known, because its source is away, is null."""

    status: Verdict
    reasons: list[str]
    notes: list[str]
    subscription_connected: bool | None
    database_connected: bool
    redis_connected: bool
    lag_seconds: float | None
    pending_events: int | None
    position: int | None
    projectors: dict[str, ProjectorHealth]
    bigquery: BigQueryHealth | None


def judge(service: Service, reading: Reading) -> Health:
    stored = reading.stored if isinstance(reading.stored, Stored) else None
    bigquery = _bigquery(stored.bigquery) if stored and stored.bigquery["enabled"] else None
    findings = [*_of_connections(reading), *(_of_stored(stored, bigquery) if stored else ())]
    findings.sort(key=lambda finding: _WORST_FIRST.index(finding[0]))
    pulling = stored is not None and all(bridge.connected for bridge in stored.bridges)
    return Health(
        status=_worst(findings),
        reasons=[text for verdict, text in findings if verdict != "healthy"],
        notes=[text for verdict, text in findings if verdict == "healthy"],
        subscription_connected=pulling if subscriptions(service.settings) else None,
        database_connected=reading.database is None,
        redis_connected=reading.redis_connected,
        lag_seconds=stored.status.lag_seconds if stored else None,
        pending_events=stored.status.pending_events if stored else None,
        position=stored.status.head if stored else None,
        projectors={one.name: _detail(service, one, stored) for one in stored.status.projectors} if stored else {},
        bigquery=bigquery,
    )


def _worst(findings: list[Finding]) -> Verdict:
    return min((verdict for verdict, _ in findings), key=_WORST_FIRST.index, default="healthy")


def _detail(service: Service, one: ProjectorStatus, stored: Stored) -> ProjectorHealth:
    applied = stored.tallies.get(one.name, Counter())["batch_sum"]
    keeps_rows = bool(service.registry.projectors[one.name].tables)
    findings = [*_of_projector(one), *(_of_queues([one.name]) if one.served is False else ())]
    return ProjectorHealth(**vars(one), status=_worst(findings), events_applied=applied, keeps_rows=keeps_rows)


def _of_connections(reading: Reading) -> Iterator[Finding]:
    if reading.database or not isinstance(reading.stored, Stored):  # Not knowing the lag is no better than too much.
        yield "unhealthy", str(reading.database or reading.stored)
    if reading.cache:
        yield "degraded", str(reading.cache)
    if not isinstance(fleet := reading.fleet, Fleet):
        yield "degraded", str(fleet)
        return
    if not any(fleet.served.values()):
        yield "degraded", "no worker is running; start one with `celery -A workers worker`"
    else:
        yield from _of_queues([queue for queue, served in fleet.served.items() if not served])
    if not fleet.beat:
        yield "degraded", "beat is not running, so lost tasks are not made up for; run `celery -A workers beat`"


def _of_queues(unserved: list[str]) -> Iterator[Finding]:
    for queue in unserved:
        yield "degraded", f"no worker serves the queue {queue}; run `celery -A workers worker -Q {queue}`"


def _of_stored(stored: Stored, bigquery: BigQueryHealth | None) -> Iterator[Finding]:
    for bridge in stored.bridges:
        yield from _of_bridge(bridge)
    for one in stored.status.projectors:
        yield from _of_projector(one)
    yield from (("degraded", reason) for reason in (bigquery.reasons if bigquery else ()))
    if conflicts := stored.status.conflicts:
        yield "healthy", f"{counted(conflicts, 'event')} reused an event_id; see `projections dlq list`"
    if stored.old_gaps:
        yield "healthy", f"{counted(stored.old_gaps, 'old gap')} in the sources' versions; see `projections gaps`"


def _of_bridge(bridge: Bridge) -> Iterator[Finding]:
    if bridge.silent_seconds is None:
        yield "degraded", f"no bridge has pulled from {bridge.subscription} yet; run `projections bridge`"
    elif bridge.silent:
        yield "degraded", f"the bridge for {bridge.subscription} has been silent for {bridge.silent_seconds:.0f} s"
    elif bridge.problem:
        yield "degraded", f"the bridge for {bridge.subscription} is not pulling: {bridge.problem}"


def _of_projector(one: ProjectorStatus) -> Iterator[Finding]:
    name, waiting = one.name, f"{'' if one.pending_exact else 'about '}{counted(one.pending_events, 'event')} waiting"
    if one.shut_out:  # Before the cap's advice, which fails until this is mended.
        stopped = one.state in ("shut_out", "paused_at_cap")
        yield ("unhealthy", f"{name} is shut out: {one.shut_out}") if stopped else _note(one)
    if one.state == "paused_at_cap":
        advice = f"mend the cause, retry the dead letters, then `projections resume {name}`"
        yield "unhealthy", f"{name} is paused at its cap on parked keys; {advice}"
    if one.state in REPORTED_APART:
        yield "healthy", f"{name} is {one.state.replace('_', ' ')}, with {waiting}"
    elif one.lag_seconds >= DEGRADED_LAG_SECONDS:
        verdict: Verdict = "unhealthy" if one.lag_seconds >= UNHEALTHY_LAG_SECONDS else "degraded"
        yield verdict, f"{name} lags by {int(one.lag_seconds):,} s, with {waiting}"
    if one.parked:
        yield "degraded", f"{name} has {counted(one.parked, 'parked key')}; see `projections dlq list`"
    if one.rebuilds:
        yield "healthy", f"{name} is being rebuilt"
    if one.drift:
        yield "healthy", f"{name} differs from the journal in {counted(one.drift, 'row')}; see `projections verify`"


def _note(one: ProjectorStatus) -> Finding:
    """Some of its workers may still write, as in a rolling deploy."""
    return "healthy", f"{one.name}: {one.shut_out}"


def _bigquery(status: Mapping[str, Any]) -> BigQueryHealth:
    queue, overdue, findings = status["queueStats"], status["overdueCount"], list[Finding]()
    if queue["failed"] > MOST_BIGQUERY_FAILED:
        findings.append(
            ("unhealthy", f"{queue['failed']:,} rows failed to reach BigQuery; see `projections bq status`")
        )
    if overdue > MOST_BIGQUERY_OVERDUE:
        findings.append(("degraded", f"{overdue:,} rows have waited for BigQuery for over two flush intervals"))
    reasons, latency = [text for _, text in findings], status["oldestPendingSeconds"] or 0.0
    return BigQueryHealth(
        _worst(findings), reasons, queue["pending"], overdue, queue["failed"], latency, status["lastSyncAt"]
    )
