"""The map of the tables: what each is made from, how it stands, and what holds it up further back."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from models.events.envelope import Event, type_name
from models.projection.derived import Derived
from models.projection.live import Live
from models.projection.projector import Projector
from tasks.derived import status as derived
from tasks.monitoring import health
from tasks.monitoring.health_inputs import Reading, Stored
from tasks.monitoring.queues import no_worker
from tasks.queries import relations
from tasks.queries.status import ProjectorStatus, Status
from tasks.reactions import status as reactions
from tasks.runtime.extension import Finding, Report
from tasks.runtime.registry import Maker
from tasks.runtime.service import Service
from tasks.runtime.timing import Timing
from workers.http.live_projectors import LiveStatus

_NEED_A_WORKER = ("running", "behind", "catching_up", "filling", "backfilling")


@dataclass
class MapView:
    name: str
    held_by: list[str]  # A view can read the tables of other nodes than its own.


@dataclass
class MapNode:
    name: str
    kind: str  # projector, inline, live, derived, rollup, mirror or notify
    source: str | None = None
    lookups: list[str] = field(default_factory=list)
    event_types: list[str] | None = field(default_factory=list)  # None means all.
    tables: list[str] = field(default_factory=list)
    views: list[MapView] = field(default_factory=list)
    state: str = "unknown"  # It is `running` only if all that it is made from is running too.
    waiting: int | None = None  # Its own events, changes or messages.
    lag_seconds: float | None = None  # The greatest of its own and of all that it is made from.
    dead_letters: int = 0
    causes: list[str] = field(default_factory=list)  # What health says of it.
    held_by: list[str] = field(default_factory=list)  # The nodes further back that are in trouble themselves.

    def stands(self, state: str, findings: Iterable[Finding], **troubles: object) -> None:
        """If it is running, its state is the first of the troubles that holds."""
        self.state = next((name for name, holds in troubles.items() if holds and state == "running"), state)
        self.causes = [one.text for one in findings]


def nodes(service: Service, reading: Reading, live: Mapping[str, LiveStatus]) -> list[MapNode]:
    """Each comes after those that it is made from."""
    found = list(map(_of_maker, service.registry.makers))
    found += (MapNode(one.name, one.kind, one.source.name) for one in service.registry.reactions.values())
    if isinstance(reading.stored, Stored):
        found = _with_states(service.timing, reading.stored, found)
        if isinstance(reading.fleet, Report):
            _mark_unserved(reading.fleet, found)
        _pass_on(found, relations.read_by_views(service))
    return found + [_of_live(one, live[name]) for name, one in service.registry.live.items()]


def _of_maker(maker: Maker) -> MapNode:
    node = MapNode(maker.name, "projector", tables=[one.name for one in maker.tables])
    node.views = [MapView(name, []) for name in maker.views]
    if isinstance(maker, Projector):
        node.kind = "inline" if maker.inline else "projector"
        node.event_types = maker.event_types and list(map(type_name, maker.folds))
    else:
        node.kind = "derived" if isinstance(maker, Derived) else "rollup"
        node.source, *node.lookups = (one.name for one in maker.inputs)
    return node


def _of_live(projector: Live[Any], status: LiveStatus) -> MapNode:
    types = None if Event in projector.folds else list(map(type_name, projector.folds))
    return MapNode(projector.name, "live", event_types=types, state=status.state)


def _with_states(timing: Timing, stored: Stored, declared: list[MapNode]) -> list[MapNode]:
    """It adds what is deployed and not declared here."""
    named = {one.name: one for one in declared if one.kind != "rollup"}  # A rollup may have a reaction's name.
    fields = {name: value for report in stored.reports for name, value in report.fields.items()}
    for projector in stored.status.projectors:
        _projector_stands(timing, named[projector.name], projector)
    for rollup in (one for one in declared if one.kind == "rollup"):
        _rollup_stands(rollup, stored.status)
    for name, one in fields["derived"].items():
        node = named.setdefault(name, MapNode(name, "derived", one.source))
        _follower_stands(timing, node, one, derived.findings(timing, one), outdated=one.shut_out, drifted=one.drift)
    for name, one in fields["reactions"].items():
        node = named.setdefault(name, MapNode(name, one.kind, one.source))
        _follower_stands(timing, node, one, reactions.findings(timing, one))
    return declared + [one for one in named.values() if one not in declared]


def _projector_stands(timing: Timing, node: MapNode, one: ProjectorStatus) -> None:
    node.waiting, node.lag_seconds, node.dead_letters = one.pending_events, one.lag_seconds, one.dead_letters
    node.stands(
        one.state,
        health.of_projector(timing, one),
        failing=one.troubles,
        behind=one.lag_seconds >= timing.lag_degraded,
        partly_stuck=one.parked,
        outdated=one.rebuild_owed or one.unfilled,
        drifted=one.drift,
    )


def _rollup_stands(node: MapNode, status: Status) -> None:
    """It changes in its source's transactions, so nothing waits for it."""
    findings = list(status.findings_of_rollup(node.name))
    node.lag_seconds = 0
    node.stands("running", findings, outdated=findings)


def _follower_stands(
    timing: Timing,
    node: MapNode,
    one: derived.DerivedStatus | reactions.ReactionStatus,
    findings: Iterable[Finding],
    **troubles: object,
) -> None:
    node.waiting, node.lag_seconds, node.dead_letters = one.waiting, one.oldest_seconds, one.dead_letters
    is_late = one.oldest_seconds >= timing.lag_degraded
    node.stands(one.state, findings, behind=is_late, partly_stuck=one.dead_letters, **troubles)


def _mark_unserved(fleet: Report, found: list[MapNode]) -> None:
    for node in found:
        if node.kind != "rollup" and ("queue_served", (node.name,), False) in fleet.samples:
            node.causes.append(no_worker(node.name).text)
            if node.state in _NEED_A_WORKER and (node.kind != "inline" or node.waiting):
                node.state = "no_worker"


def _pass_on(found: list[MapNode], read_by_views: Mapping[str, list[str]]) -> None:
    """A node with nothing waiting is still only as fresh as its inputs."""
    makers = {table: node for node in found for table in node.tables}
    troubled = {node.name for node in found if node.tables and node.state != "running"}

    def inputs(tables: Iterable[str | None]) -> list[MapNode]:
        return [makers[table] for table in tables if table in makers]

    def holding(nodes: list[MapNode]) -> Iterator[str]:
        return (name for one in nodes for name in (*one.held_by, one.name) if name in troubled)

    for node in found:
        before = inputs([node.source, *node.lookups])
        node.held_by = sorted(set(holding(before)))
        node.lag_seconds = max(one.lag_seconds or 0 for one in (node, *before))
        if node.held_by and node.state == "running":
            node.state = "held_up"
    for node in found:
        for view in node.views:
            view.held_by = sorted(set(holding(inputs(read_by_views.get(view.name, ())))))
