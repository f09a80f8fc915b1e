"""Where every projector stands. The CLI, health and metrics all read this."""

from dataclasses import dataclass, field
from typing import Any

from models.calendar import Calendar
from models.projector import Projector
from tasks import entries, presence, rebuilds
from tasks.backlog import backlog
from tasks.database import Statements
from tasks.errors import Outage
from tasks.service import Service
from tasks.tallies import OTHER

_PROJECTORS = """
    SELECT name, version, paused, drift, wanted_lanes,
           CASE WHEN shut_out_at > now() - %s * interval '1 second' THEN shut_out END AS shut_out,
           (SELECT count(*) FROM projection_engine.checkpoints WHERE projector = name) AS lanes,
           (SELECT bool_and(caught_up) FROM projection_engine.checkpoints WHERE projector = name) AS caught_up,
           (SELECT count(*) FROM projection_engine.parked WHERE projector = name) AS parked,
           (SELECT count(*) FROM projection_engine.parked WHERE projector = name AND retry_at IS NULL) AS dead_letters
    FROM projection_engine.projectors
"""
_JOURNAL = """
    SELECT study_timezone, day_starts_at,
           (SELECT count(*) FROM projection_engine.dead_letters WHERE state = 'dead' AND projector IS NULL)
    FROM projection_engine.calendar
"""
_UNKNOWN = {"version": 0, "lanes": 0, "parked": 0, "dead_letters": 0, "drift": 0, "caught_up": False}
REPORTED_APART = ("catching_up", "paused")  # Their backlog is expected, so it counts toward neither lag nor pending.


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
    dead_letters: int
    drift: int
    served: bool | None  # Whether a worker consumes its queue; None while Redis is away.
    shut_out: str | None  # Why some or all of its workers may not write.
    rebuilds: list[dict[str, Any]]


@dataclass
class Status:
    head: int
    pending_events: int
    lag_seconds: float
    conflicts: int
    projectors: list[ProjectorStatus] = field(default_factory=list)
    redis_problem: str | None = None


def status(service: Service, through: int | None = None, *, ask_redis: bool = True) -> Status:
    """`through` counts only the events up to that position as pending."""
    rounds = max(one.poll_interval or service.settings.flush_interval_seconds for one in _declared(service))
    with service.database.transaction(snapshot=True) as tx:
        head = entries.head(tx)
        recorded = {record["name"]: record for record in tx.records(_PROJECTORS, [3 * rounds])}
        timezone, day_starts_at, conflicts = tx.row(_JOURNAL)
        running, end = rebuilds.progress(tx), head if through is None else min(head, through)
        found = [_of(service, tx, one, recorded.get(one.name, _UNKNOWN), running, end) for one in _declared(service)]
    redis_problem = _add_workers(service, found, Calendar(timezone, day_starts_at)) if ask_redis else None
    counted = [one for one in found if one.state not in REPORTED_APART]
    pending = max((one.pending_events for one in counted), default=0)
    return Status(
        head, pending, max((one.lag_seconds for one in counted), default=0.0), conflicts, found, redis_problem
    )


def _declared(service: Service) -> list[Projector]:
    return list(service.registry.projectors.values())


def _of(
    service: Service, tx: Statements, projector: Projector, row: dict[str, Any], running: list[dict[str, Any]], end: int
) -> ProjectorStatus:
    behind, lags = backlog(tx, projector, end), dict[str, float]()
    for event_type, lag in behind.lags.items():
        name = event_type if event_type in service.registry.event_types else OTHER
        lags[name] = max(round(lag, 3), lags.get(name, 0.0))
    unpaused = "running" if row["caught_up"] or behind.empty else "catching_up"
    return ProjectorStatus(
        name=projector.name,
        kind="inline" if projector.inline else "async",
        state={"operator": "paused", "cap": "paused_at_cap"}.get(row.get("paused", ""), unpaused),
        position=behind.position,
        pending_events=behind.pending,
        pending_exact=behind.exact,
        lag_seconds=max(lags.values(), default=0.0),
        lag_by_type=lags,
        served=None,
        shut_out=row.get("shut_out") and f"a worker is shut out: {row['shut_out']}",
        rebuilds=[rebuild for rebuild in running if rebuild["projector"] == projector.name],
        **{name: row[name] for name in ("version", "lanes", "parked", "dead_letters", "drift")},
    )


def _add_workers(service: Service, found: list[ProjectorStatus], calendar: Calendar) -> str | None:
    """Returns why Redis cannot tell, if it cannot."""
    editions = {one.name: presence.edition(one.name, one.version, calendar) for one in found}
    try:
        served = service.presence.served([*editions, *editions.values()])
    except Outage as outage:
        return str(outage)
    for one in found:
        one.served = one.name in served
        if one.served and editions[one.name] not in served:
            one.state = "shut_out" if one.state in ("running", "catching_up") else one.state
            one.shut_out = (
                f"none of its workers has version {one.version} and {calendar}, as the tables do; "
                f"deploy that, or if their version is older, accept it with `projections rebuild {one.name} --adopt`"
            )
    return None
