"""The health verdict, with its reasons in words."""

from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tasks.admin.status import EXPECTED_BACKLOG, ProjectorStatus
from tasks.monitoring.health_inputs import Fleet, Reading, Stored
from tasks.runtime.extension import Finding, Report, Verdict
from tasks.runtime.plurals import counted
from tasks.runtime.service import Service
from tasks.runtime.timing import Timing

_WORST_FIRST: tuple[Verdict, ...] = ("unhealthy", "degraded", "healthy")


@dataclass
class ProjectorHealth(ProjectorStatus):
    status: Verdict
    events_applied: int
    keeps_rows: bool


@dataclass
class Health:
    """A field is null if its source is unavailable."""

    status: Verdict
    reasons: list[str]
    notes: list[str]
    database_connected: bool
    redis_connected: bool
    lag_seconds: float | None
    pending_events: int | None
    position: int | None
    projectors: dict[str, ProjectorHealth]
    extensions: dict[str, Any]  # /health shows these beside the fields above.


def judge(service: Service, reading: Reading) -> Health:
    stored = reading.stored if isinstance(reading.stored, Stored) else None
    findings = [*_of_connections(reading), *_of_locks(reading), *(_of_stored(service.timing, stored) if stored else ())]
    fields = [one.fields for one in (stored.reports if stored else ())]
    findings.sort(key=lambda finding: _WORST_FIRST.index(finding[0]))
    return Health(
        status=_worst(findings),
        reasons=[text for verdict, text in findings if verdict != "healthy"],
        notes=[text for verdict, text in findings if verdict == "healthy"],
        database_connected=reading.database is None,
        redis_connected=reading.redis_connected,
        lag_seconds=stored.status.lag_seconds if stored else None,
        pending_events=stored.status.pending_events if stored else None,
        position=stored.status.head if stored else None,
        projectors={one.name: _detail(service, one, stored) for one in stored.status.projectors} if stored else {},
        extensions=dict(ChainMap(*fields, *(dict(one.default_fields) for one in service.registry.extensions))),
    )


def _worst(findings: list[Finding]) -> Verdict:
    return min((verdict for verdict, _ in findings), key=_WORST_FIRST.index, default="healthy")


def _detail(service: Service, one: ProjectorStatus, stored: Stored) -> ProjectorHealth:
    applied = stored.counters[one.name]["batch_sum"]
    keeps_rows = bool(service.registry.projectors[one.name].tables)
    findings = [*_of_projector(service.timing, one), *(_of_queues([one.name]) if one.served is False else ())]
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
        yield "degraded", "beat is not running, so lost wake-ups are not sent again; run `celery -A workers beat`"


def _of_locks(reading: Reading) -> Iterator[Finding]:
    if isinstance(reading.locks, Report):
        yield from reading.locks.findings
    elif reading.database is None:
        yield "healthy", f"locks were not checked: {reading.locks}"


def _of_queues(unserved: list[str]) -> Iterator[Finding]:
    for queue in unserved:
        yield "degraded", f"no worker serves the queue {queue}; run `celery -A workers worker -Q {queue}`"


def _of_stored(timing: Timing, stored: Stored) -> Iterator[Finding]:
    if stored.status.disk_full:
        yield "unhealthy", stored.status.disk_full
    for one in stored.status.projectors:
        yield from _of_projector(timing, one)
    for report in stored.reports:
        yield from report.findings
    for line in (*stored.status.rollup_lines(), *stored.status.damage):
        yield "degraded", line
    for trouble in stored.status.troubles:
        yield "healthy", trouble
    for line in [*stored.status.drift_lines(), *stored.status.notice_lines()]:
        yield "healthy", line
    if conflicts := stored.status.conflicts:
        yield "healthy", f"{counted(conflicts, 'event')} reused an event_id; see `projections dlq list`"
    if stored.old_gaps:
        yield "healthy", f"{counted(stored.old_gaps, 'old gap')} in the sources' versions; see `projections gaps`"


def _of_projector(timing: Timing, one: ProjectorStatus) -> Iterator[Finding]:
    name, waiting = one.name, f"{'' if one.pending_exact else 'about '}{counted(one.pending_events, 'event')} waiting"
    if one.shut_out:  # Before the cap's advice, which fails until this is fixed.
        stopped = one.state in ("shut_out", "paused_at_cap")
        yield ("unhealthy", f"{name} is stopped: {one.shut_out}") if stopped else _note(one)
    if one.state == "paused_at_cap":
        advice = f"fix the cause and run `projections dlq retry --all --projector {name}`, and it resumes"
        yield "unhealthy", f"{name} is paused at its cap on parked keys; {advice}"
    if one.state in EXPECTED_BACKLOG:
        yield "healthy", f"{name} is {one.state.replace('_', ' ')}, with {waiting}"
    elif one.lag_seconds >= timing.lag_degraded:
        verdict: Verdict = "unhealthy" if one.lag_seconds >= timing.lag_unhealthy else "degraded"
        yield verdict, f"{name} lags by {int(one.lag_seconds):,} s, with {waiting}"
    for trouble in one.troubles:
        yield "degraded", f"{name} {trouble}"
    if one.unfilled:
        yield "degraded", f"{name} {one.unfilled}"
    if one.rebuild_owed and not any(rebuild["whole"] for rebuild in one.rebuilds):
        yield "degraded", f"{name} has outdated rows, because {one.rebuild_owed}; run `projections rebuild {name}`"
    if one.parked:
        causes = " | ".join(one.parked_causes)
        yield "degraded", f"{name} has {counted(one.parked, 'parked key')} ({causes}); see `projections dlq list`"
    if one.rebuilds:
        yield "healthy", f"{name} is being rebuilt"
    if one.drift:
        yield "healthy", f"{name} differs from the journal in {counted(one.drift, 'row')}; run `projections verify`"


def _note(one: ProjectorStatus) -> Finding:
    """Some of its workers may still write, as in a rolling deploy."""
    return "healthy", f"{one.name}: {one.shut_out}"
