"""The health verdict and its reasons."""

from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from models.quantities import counted
from tasks.db.errors import Busy, Outage, Problem, TooSlow
from tasks.monitoring.health_inputs import Reading, Stored
from tasks.monitoring.open_answer import only_own_words
from tasks.monitoring.queues import no_worker
from tasks.projection import parking
from tasks.queries.status import EXPECTED_BACKLOG, ProjectorStatus, trouble_finding
from tasks.runtime.extension import Finding, Report, Verdict, extensions_of
from tasks.runtime.service import Service
from tasks.runtime.timing import Timing

_WORST_FIRST: tuple[Verdict, ...] = ("unhealthy", "degraded", "healthy")
_PUBLIC_WORDING = {
    Busy: "cannot be read, because another session holds a lock",
    TooSlow: "cancelled a statement",
    Outage: "is not available",
    Problem: "does not fit this process's code, settings or privileges",
}


@dataclass
class ProjectorHealth(ProjectorStatus):
    status: Verdict
    events_applied: int
    keeps_rows: bool


@dataclass
class Health:
    """A field is null if its source is unavailable."""

    status: Annotated[Verdict, Field(description="`healthy`, `degraded` or `unhealthy`.")]
    reasons: Annotated[list[str], Field(description="Why the service is not healthy, the worst reason first.")]
    notes: Annotated[list[str], Field(description="Findings that do not affect `status`.")]
    database_connected: Annotated[bool, Field(description="Whether PostgreSQL answers and is not read-only.")]
    redis_connected: Annotated[bool, Field(description="Whether the broker and the cache both answer.")]
    lag_seconds: Annotated[float | None, Field(description="The largest lag of any projector.")]
    pending_events: Annotated[int | None, Field(description="The most events that wait for any one projector.")]
    position: Annotated[int | None, Field(description="The position of the journal's latest event.")]
    projectors: Annotated[dict[str, ProjectorHealth], Field(description="Each projector's state, by name.")]
    extensions: dict[str, Any]  # /health shows these beside the fields above.


def judge(service: Service, reading: Reading, *, public: bool = False) -> Health:
    """With `public`, the reasons and notes quote no error, id or other text from outside the service."""
    stored = reading.stored if isinstance(reading.stored, Stored) else None
    findings = [*_server_findings(reading), *(_stored_findings(service, stored) if stored else ())]
    fields = [one.fields for one in (stored.reports if stored else ())]
    findings.sort(key=lambda finding: _WORST_FIRST.index(finding.verdict))
    texts = [(one.verdict, _public_text(one) if public else one.text) for one in findings]
    return Health(
        status=_worst(findings),
        reasons=[text for verdict, text in texts if verdict != "healthy"],
        notes=[text for verdict, text in texts if verdict == "healthy"],
        database_connected=reading.database is None,
        redis_connected=reading.redis_connected,
        lag_seconds=stored.status.lag_seconds if stored else None,
        pending_events=stored.status.pending_events if stored else None,
        position=stored.status.head if stored else None,
        projectors={one.name: _projector_health(service, one, stored) for one in stored.status.projectors}
        if stored
        else {},
        extensions=dict(ChainMap(*fields, *(dict(one.default_fields) for one in extensions_of(service)))),
    )


def answer(service: Service, reading: Reading, *, for_operator: bool) -> dict[str, Any]:
    """The body of /health."""
    fields = vars(judge(service, reading, public=not for_operator))
    fields |= fields.pop("extensions")
    return fields if for_operator else only_own_words(fields)


def _public_text(finding: Finding) -> str:
    return f"{finding.words}; an operate token shows more" if finding.quoting else finding.words


def _worst(findings: list[Finding]) -> Verdict:
    return min((one.verdict for one in findings), key=_WORST_FIRST.index, default="healthy")


def _projector_health(service: Service, one: ProjectorStatus, stored: Stored) -> ProjectorHealth:
    applied = stored.counters[one.name]["batch_sum"]
    keeps_rows = bool(service.registry.projectors[one.name].tables)
    findings = [*of_projector(service.timing, one), *([no_worker(one.name)] if one.served is False else ())]
    return ProjectorHealth(**vars(one), status=_worst(findings), events_applied=applied, keeps_rows=keeps_rows)


def _problem_finding(verdict: Verdict, server: str, problem: Problem) -> Finding:
    if problem.is_public:
        return Finding(verdict, str(problem))
    state = next(words for kind, words in _PUBLIC_WORDING.items() if isinstance(problem, kind))
    return Finding(verdict, f"{server} {state}", str(problem))


def _server_findings(reading: Reading) -> Iterator[Finding]:
    if isinstance(problem := reading.database or reading.stored, Problem):  # An unknown lag is as bad as too much.
        yield _problem_finding("unhealthy", "PostgreSQL", problem)
    if reading.cache:
        yield _problem_finding("degraded", "the cache's Redis", reading.cache)
    if isinstance(reading.fleet, Report):
        yield from reading.fleet.findings
    else:
        yield _problem_finding("degraded", "Redis", reading.fleet)
    if isinstance(reading.locks, Report):
        yield from reading.locks.findings
    elif reading.database is None:
        yield Finding.because("healthy", "locks were not checked", str(reading.locks))


def _stored_findings(service: Service, stored: Stored) -> Iterator[Finding]:
    for one in stored.status.projectors:
        yield from of_projector(service.timing, one)
    for report in stored.reports:
        yield from report.findings
    yield from stored.status.findings(service.registry.event_types)


def of_projector(timing: Timing, one: ProjectorStatus) -> Iterator[Finding]:
    name, waiting = one.name, f"{'' if one.pending_exact else 'about '}{counted(one.pending_events, 'event')} waiting"
    if one.shut_out and one.state in ("shut_out", "paused_at_cap"):  # Retries fail until this is fixed.
        yield Finding("unhealthy", f"{name} is stopped: {one.shut_out}")
    elif one.shut_out:  # Some of its workers may still write, as in a rolling deploy.
        yield Finding("healthy", f"{name}: {one.shut_out}")
    if one.state == "paused_at_cap":
        advice = f"fix the cause and run `projections dlq retry --all --projector {name}`, and it resumes"
        yield Finding("unhealthy", f"{name} is paused at its cap on parked keys; {advice}")
    if one.state in EXPECTED_BACKLOG:
        yield Finding("healthy", f"{name} is {one.state.replace('_', ' ')}, with {waiting}")
    elif one.lag_seconds >= timing.lag_degraded:
        verdict: Verdict = "unhealthy" if one.lag_seconds >= timing.lag_unhealthy else "degraded"
        yield Finding(verdict, f"{name} lags by {int(one.lag_seconds):,} s, with {waiting}")
    for trouble in one.troubles:
        yield trouble_finding("degraded", f"{name} {trouble}")
    if one.unfilled:
        yield Finding("degraded", f"{name} {one.unfilled}")
    if one.rebuild_owed and not any(rebuild["whole"] for rebuild in one.rebuilds):
        advice = f"run `projections rebuild {name}`"
        yield Finding("degraded", f"{name} has outdated rows, because {one.rebuild_owed}; {advice}")
    if one.parked:
        words, quoting = (
            f"{name} has {counted(one.parked, 'parked key')} ({' | '.join(causes)}); see `projections dlq list`"
            for causes in (parking.in_own_words(one.parked_causes), one.parked_causes)
        )
        yield Finding("degraded", words, quoting)
    if one.rebuilds:
        yield Finding("healthy", f"{name} is being rebuilt")
    if one.drift:
        rows = counted(one.drift, "row")
        yield Finding("healthy", f"{name} differs from the journal in {rows}; run `projections verify`")
