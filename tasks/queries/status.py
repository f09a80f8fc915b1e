"""The state and backlog of every projector. The CLI, health and metrics all read this."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from models.events.calendar import Calendar
from models.projection.projector import Projector
from models.quantities import counted
from tasks.broker import full_disk, heartbeats, troubles
from tasks.db.database import Statements
from tasks.db.errors import Outage
from tasks.ingest import notices, rejected, resent
from tasks.journal import audit, damage, entries, gaps
from tasks.journal.selection import Selection
from tasks.outbox import waking
from tasks.projection import calendar, dead_letters, drift, parking, projector_state, rollups
from tasks.projection.counters import OTHER
from tasks.projection.projector_state import State
from tasks.queries.backlog import backlog
from tasks.refold import rebuild_jobs
from tasks.runtime.extension import Finding, Verdict
from tasks.runtime.service import Service

_PROJECTORS_TASKS = {
    "project": "cannot apply its events",
    "retry_parked": "cannot retry its parked keys",
    "rebuild_chunks": "cannot go on with its rebuild",
    troubles.WAITING: "cannot check new events, so they must wait",
}
UNKNOWN_PUSHER = "a push from an unknown caller was refused"  # Anyone can cause this, so it raises no alert.
_NOTICED_HOURS = 24
_NOTICES_SHOWN = 10
EXPECTED_BACKLOG = ("catching_up", "paused")  # In these states, a backlog counts toward neither lag nor pending.


@dataclass
class ProjectorStatus:
    name: str
    kind: str  # async or inline
    state: str  # running, catching_up, paused, paused_at_cap or shut_out
    version: int
    lanes: int
    position: int
    pending_events: int
    pending_exact: bool
    lag_seconds: float
    lag_by_type: dict[str, float]
    parked: int
    parked_causes: list[str]
    dead_letters: int
    drift: int
    served: bool | None  # Whether a worker consumes its queue; None while Redis is unavailable.
    shut_out: str | None  # Why some or all of its workers may not write.
    rebuilds: list[rebuild_jobs.Rebuild]
    rebuild_owed: str | None  # Why rows may still come from an older version, until a full rebuild is done.
    unfilled: str | None  # Which of its columns are new, and what will fill them.
    troubles: list[str]  # Why its lanes, retries or rebuilds have just failed, or why its events are not accepted.


@dataclass
class Status:
    head: int
    pending_events: int
    lag_seconds: float
    conflicts: int
    projectors: list[ProjectorStatus] = field(default_factory=list)
    redis_problem: str | None = None
    troubles: list[str] = field(default_factory=list)  # Why other background tasks have just failed.
    notices: list[dict[str, Any]] = field(default_factory=list)  # The notices of the last day, the latest first.
    unfilled_rollups: list[str] = field(default_factory=list)
    unkept_rollups: dict[str, str] = field(default_factory=dict)  # Why the database does not keep each as declared.
    disk_full: str | None = None
    damage: list[str] = field(default_factory=list)  # A description of each damaged archive segment.
    drift: int = 0  # How many of the engine's own records `verify` found wrong.

    def findings(self, declared_types: Collection[str]) -> Iterator[Finding]:
        """The findings that do not belong to a single projector."""
        if self.disk_full:
            yield Finding("unhealthy", "PostgreSQL's disk is full", self.disk_full)
        for name in (*self.unkept_rollups, *sorted(set(self.unfilled_rollups) - self.unkept_rollups.keys())):
            yield from self.findings_of_rollup(name)
        yield from (Finding("degraded", line) for line in self.damage)
        yield from (trouble_finding("healthy", trouble) for trouble in self.troubles)
        if self.drift:
            state = f"the engine's records differ from the journal's events in {counted(self.drift, 'place')}"
            yield Finding("healthy", f"{state}; `projections verify` lists them, and with --repair clears this")
        if self.conflicts:
            yield Finding(
                "healthy", f"{counted(self.conflicts, 'event')} reused an event_id; see `projections dlq list`"
            )
        for one in self.notices[:_NOTICES_SHOWN]:
            named = f"the type {one['event_type']}" if one["event_type"] in declared_types else "an undeclared type"
            words = f"{counted(one['count'], 'event')} of {named} got the notice {one['kind']}"
            yield Finding("healthy", words, notices.described(one["event_type"], one["count"], one["text"]))
        if more := len(self.notices[_NOTICES_SHOWN:]):
            yield Finding("healthy", f"there are {more} more notices; see `projections notices list`")

    def findings_of_rollup(self, name: str) -> Iterator[Finding]:
        if cause := self.unkept_rollups.get(name):
            yield Finding("degraded", f"the rollup {name} may be wrong: {cause}; run `projections migrate`")
        elif name in self.unfilled_rollups:
            state = f"the rollup {name} is not filled yet, or was found to differ from its table"
            yield Finding("degraded", f"{state}; unless `projections migrate` is still running, run it")


def status(service: Service, through: int | None = None, *, ask_redis: bool = True) -> Status:
    """If `through` is given, only the events up to that position count as pending."""
    with service.database.transaction(snapshot=True) as tx:
        head, drifted = entries.head(tx), drift.totals(tx)
        built_with, conflicts = calendar.recorded(tx) or service.settings.calendar, dead_letters.count_conflicts(tx)
        noticed, unfilled = notices.latest(tx, _NOTICED_HOURS), rollups.unfilled(service, tx)
        running, end = rebuild_jobs.progress(tx), head if through is None else min(head, through)
        recorded, unkept = projector_state.of_all(tx), rollups.unkept(service, tx)
        states = {one: recorded.get(name, State(name)) for name, one in service.registry.projectors.items()}
        found = [
            _of_projector(service, tx, one, state, running, end, drifted[one.name]) for one, state in states.items()
        ]
        _add_unchecked(service, tx, found)
    redis_problem = _add_workers(service, found, states, built_with) if ask_redis else None
    current = [one for one in found if one.state not in EXPECTED_BACKLOG]
    has_redis = ask_redis and not redis_problem
    others = _add_troubles(service, found) if has_redis else []
    return Status(
        head=head,
        pending_events=max((one.pending_events for one in current), default=0),
        lag_seconds=max((one.lag_seconds for one in current), default=0.0),
        conflicts=conflicts,
        projectors=found,
        redis_problem=redis_problem,
        troubles=others + waking.failures(service),
        notices=noticed,
        unfilled_rollups=unfilled,
        unkept_rollups=unkept,
        disk_full=full_disk.problem(service.broker, service.database) if has_redis else None,
        damage=damage.lines(service.database),
        drift=drifted[audit.NAME],
    )


def list_totals(service: Service) -> dict[str, int]:
    """The length of each list that the console's overview counts."""
    resent.among_the_newest(service)
    return {
        "rejected": rejected.count(service, Selection()),
        "gaps": gaps.count(service.database, 0),
        "notices": len(notices.latest(service.database)),
    }


def _of_projector(
    service: Service,
    tx: Statements,
    projector: Projector,
    state: State,
    running: list[rebuild_jobs.Rebuild],
    end: int,
    drifted: int,
) -> ProjectorStatus:
    behind, lags = backlog(tx, projector, end), dict[str, float]()
    for event_type, lag in behind.lags.items():
        name = event_type if event_type in service.registry.event_types else OTHER
        lags[name] = max(round(lag, 3), lags.get(name, 0.0))
    polls = (one.poll_interval or 0 for one in service.registry.projectors.values())
    shut_out = (
        state.shut_out if state.shut_out_seconds < 3 * max(service.settings.flush_interval_seconds, *polls) else None
    )
    lanes, caught_up, parked, dead = projector_state.counts(tx, projector)
    unpaused = "running" if caught_up or behind.empty else "catching_up"
    return ProjectorStatus(
        name=projector.name,
        kind="inline" if projector.inline else "async",
        state={"operator": "paused", "cap": "paused_at_cap"}.get(state.paused or "", unpaused),
        position=behind.position,
        pending_events=behind.pending,
        pending_exact=behind.exact,
        lag_seconds=max(lags.values(), default=0.0),
        lag_by_type=lags,
        served=None,
        shut_out=shut_out and f"a worker may not write: {shut_out}",
        rebuilds=[rebuild for rebuild in running if rebuild["projector"] == projector.name],
        rebuild_owed=state.rebuild_owed,
        unfilled=state.why_unfilled(projector),
        troubles=[],
        parked_causes=parking.causes(tx, projector) if parked else [],
        version=state.version,
        lanes=lanes,
        parked=parked,
        dead_letters=dead,
        drift=drifted,
    )


def _add_unchecked(service: Service, tx: Statements, found: list[ProjectorStatus]) -> None:
    """Add to each strict projector's `troubles` why it is keeping new events out."""
    strict = [one for one in found if service.registry.projectors[one.name].strict]
    counts = rejected.unchecked(tx) if strict else {}
    for one in strict:
        fate = "must wait" if service.registry.projectors[one.name].strict is True else "are rejected"
        if one.state.startswith("paused"):
            one.troubles.append(f"is strict and paused, so its new events {fate} until it resumes")
        elif one.pending_events:
            one.troubles.append(f"is strict and behind, so its new events {fate} until a worker has caught it up")
        if count := counts.get(one.name):
            cure = f"see `projections rejected list --projector {one.name}`, and retry them"
            one.troubles.append(f"rejected {counted(count, 'event')} that it could not check in the last day; {cure}")


def _add_workers(
    service: Service, found: list[ProjectorStatus], states: Mapping[Projector, State], built_with: Calendar
) -> str | None:
    """Fill in `served` and `shut_out` from the heartbeats. Returns the error if Redis is unavailable."""
    editions = {one.name: heartbeats.edition(one.name, one.version, built_with) for one in found}
    shapes = {one.name: heartbeats.with_columns(one.name, state.kept_columns(one)) for one, state in states.items()}
    try:
        served = service.heartbeats.served([*editions, *editions.values(), *chain(*shapes.values())])
    except Outage as outage:
        return str(outage)
    for one in found:
        one.served = one.name in served
        any_columns, right_columns = (key in served for key in shapes[one.name])
        if one.served and editions[one.name] not in served:
            one.shut_out = (
                f"none of its workers has version {one.version} and {built_with}, as the tables do; "
                f"deploy that, or if their version is older, accept it with `projections rebuild {one.name} --adopt`"
            )
        elif one.served and any_columns and not right_columns:
            one.shut_out = (
                "none of its workers has the columns that the database has recorded; "
                "deploy the newer code, or run `projections migrate` with theirs"
            )
        else:
            continue
        one.state = "shut_out" if one.state in ("running", "catching_up") else one.state
    return None


def trouble_finding(verdict: Verdict, trouble: str) -> Finding:
    words, _, cause = trouble.partition(": ")
    return Finding.because(verdict, words, cause)


def _add_troubles(service: Service, found: list[ProjectorStatus]) -> list[str]:
    """Fill in each projector's `troubles`, and return the troubles that hold up no projector.

    Each text has only the service's own words before its first colon, because `trouble_finding` shows that part to
    anyone.
    """
    by_name, others = {one.name: one for one in found}, list[str]()
    for trouble in troubles.current(service.broker):
        if trouble.task == troubles.WAITING and not trouble.projector:
            others.append(f"a bridge holds events back: {trouble.cause}")
        elif trouble.task == troubles.INBOX:
            others.append(f"the inbox is held up: {trouble.cause}")
        elif trouble.task == troubles.SERVER_FULL:
            others.append(f"a server has just reached its limit of {trouble.cause}; run more servers")
        elif trouble.task == troubles.UNAUTHENTICATED:
            others.append(f"{UNKNOWN_PUSHER}: {trouble.cause}")
        elif (one := by_name.get(trouble.projector or "")) is None or trouble.task not in _PROJECTORS_TASKS:
            whose = f" for {trouble.projector}" if trouble.projector else ""
            own, sent = (whose, "") if trouble.projector in service.registry.queues else ("", whose)
            others.append(f"the task {trouble.task} failed{own}: {trouble.cause}" + (sent and f" (it was sent{sent})"))
        elif (one.pending_events or trouble.task != "project") and (
            text := f"{_PROJECTORS_TASKS[trouble.task]}: {trouble.cause}"
        ) not in one.troubles:
            one.troubles.append(text)
    return others
