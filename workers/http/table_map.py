"""The map of tables: what each is made from, its state, and what holds it up upstream."""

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
    held_by: list[str]  # A view can also read other nodes' tables.


@dataclass
class MapNode:
    name: str
    kind: str  # projector, inline, live, derived, rollup, mirror or notify
    source: str | None = None
    lookups: list[str] = field(default_factory=list)
    event_types: list[str] | None = field(default_factory=list)  # None means all.
    tables: list[str] = field(default_factory=list)
    views: list[MapView] = field(default_factory=list)
    state: str = "unknown"  # `running` only if everything upstream is running too.
    waiting: int | None = None  # The events, changes or messages that wait for this node.
    lag_seconds: float | None = None  # The maximum of its own lag and the lag upstream.
    dead_letters: int = 0
    causes: list[str] = field(default_factory=list)  # Health's findings about this node.
    held_by: list[str] = field(default_factory=list)  # The upstream nodes that have a problem of their own.

    def set_state(self, state: str, findings: Iterable[Finding], **conditions: object) -> None:
        """Set the state. `running` is replaced by the name of the first condition that is true."""
        self.state = next((name for name, holds in conditions.items() if holds and state == "running"), state)
        self.causes = [one.text for one in findings]


def nodes(service: Service, reading: Reading, live: Mapping[str, LiveStatus]) -> list[MapNode]:
    """The nodes of the map, each after the nodes that it is made from."""
    found = list(map(_of_maker, service.registry.makers))
    found += (MapNode(one.name, one.kind, one.source.name) for one in service.registry.reactions.values())
    if isinstance(reading.stored, Stored):
        found = _with_states(service.timing, reading.stored, found)
        if isinstance(reading.fleet, Report):
            _mark_unserved(reading.fleet, found)
        _propagate(found, relations.read_by_views(service))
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
    """Set the nodes' states, and add nodes for what is deployed but not declared in this process."""
    named = {one.name: one for one in declared if one.kind != "rollup"}  # A rollup may have a reaction's name.
    fields = {name: value for report in stored.reports for name, value in report.fields.items()}
    for projector in stored.status.projectors:
        _set_projector_state(timing, named[projector.name], projector)
    for rollup in (one for one in declared if one.kind == "rollup"):
        _set_rollup_state(rollup, stored.status)
    for name, one in fields["derived"].items():
        node = named.setdefault(name, MapNode(name, "derived", one.source))
        _set_sink_state(timing, node, one, derived.findings(timing, one), outdated=one.shut_out, drifted=one.drift)
    for name, one in fields["reactions"].items():
        node = named.setdefault(name, MapNode(name, one.kind, one.source))
        _set_sink_state(timing, node, one, reactions.findings(timing, one))
    return declared + [one for one in named.values() if one not in declared]


def _set_projector_state(timing: Timing, node: MapNode, one: ProjectorStatus) -> None:
    node.waiting, node.lag_seconds, node.dead_letters = one.pending_events, one.lag_seconds, one.dead_letters
    node.set_state(
        one.state,
        health.of_projector(timing, one),
        failing=one.troubles,
        behind=one.lag_seconds >= timing.lag_degraded,
        partly_stuck=one.parked,
        outdated=one.rebuild_owed or one.unfilled,
        drifted=one.drift,
    )


def _set_rollup_state(node: MapNode, status: Status) -> None:
    """A rollup changes in its source's transaction, so it has no lag of its own."""
    findings = list(status.findings_of_rollup(node.name))
    node.lag_seconds = 0
    node.set_state("running", findings, outdated=findings)


def _set_sink_state(
    timing: Timing,
    node: MapNode,
    one: derived.DerivedStatus | reactions.ReactionStatus,
    findings: Iterable[Finding],
    **conditions: object,
) -> None:
    node.waiting, node.lag_seconds, node.dead_letters = one.waiting, one.oldest_seconds, one.dead_letters
    is_late = one.oldest_seconds >= timing.lag_degraded
    node.set_state(one.state, findings, behind=is_late, partly_stuck=one.dead_letters, **conditions)


def _mark_unserved(fleet: Report, found: list[MapNode]) -> None:
    for node in found:
        if node.kind != "rollup" and ("queue_served", (node.name,), False) in fleet.samples:
            node.causes.append(no_worker(node.name).text)
            if node.state in _NEED_A_WORKER and (node.kind != "inline" or node.waiting):
                node.state = "no_worker"


def _propagate(found: list[MapNode], read_by_views: Mapping[str, list[str]]) -> None:
    """Propagate lag and problems downstream, since a node with no backlog is only as fresh as its inputs."""
    makers = {table: node for node in found for table in node.tables}
    unhealthy = {node.name for node in found if node.tables and node.state != "running"}

    def inputs(tables: Iterable[str | None]) -> list[MapNode]:
        return [makers[table] for table in tables if table in makers]

    def holding(nodes: list[MapNode]) -> Iterator[str]:
        return (name for one in nodes for name in (*one.held_by, one.name) if name in unhealthy)

    for node in found:
        before = inputs([node.source, *node.lookups])
        node.held_by = sorted(set(holding(before)))
        node.lag_seconds = max(one.lag_seconds or 0 for one in (node, *before))
        if node.held_by and node.state == "running":
            node.state = "held_up"
    for node in found:
        for view in node.views:
            view.held_by = sorted(set(holding(inputs(read_by_views.get(view.name, ())))))
