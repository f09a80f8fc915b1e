"""Reading your own writes: whether the read models reflect the journal up to a position, for one key or all."""

from dataclasses import dataclass, replace
from datetime import datetime

from models.events.keys import user_of
from models.quantities import counted
from tasks.broker import troubles
from tasks.db.errors import Outage
from tasks.derived import failed, progress, sink
from tasks.inbox import entries as inbox
from tasks.inbox.extension import obstacle
from tasks.journal import entries, named_events
from tasks.projection import checkpoints, lane_state, parked_keys
from tasks.queries.backlog import backlog
from tasks.queries.status import ProjectorStatus, status
from tasks.runtime.service import Service


@dataclass(frozen=True)
class Holdup:
    """Why a projector does not reflect a write yet."""

    projector: str
    reason: str
    stuck: bool = False  # It will not catch up until an operator acts.
    unserved: bool = False  # No worker can make progress now, so a wait without a timeout gives up after a while.


@dataclass(frozen=True)
class Write:
    """What to wait for: a position, for one ordering key or for all keys, or else the events with an id."""

    position: int
    ordering_key: str | None = None
    event_id: str | None = None
    rows_only: bool = True  # Whether to leave out the projectors that keep no rows, such as the copy to BigQuery.
    recorded: int = 0  # If set, wait only until the inbox entries up to this id have moved to the journal.
    among: frozenset[str] | None = None  # In a group's wait for all keys: the keys whose failure holds it up.
    makers: frozenset[str] | None = None  # If set, only these projectors and derived tables count.

    def relevant(self, holdups: list[Holdup]) -> list[Holdup]:
        return [one for one in holdups if self.makers is None or one.projector in self.makers]


@dataclass(frozen=True)
class Look:
    """The result of one check. The tables reflect the write if there are no holdups."""

    holdups: list[Holdup]
    position: int = 0
    ordering_key: str | None = None  # The write's key, after merges.
    applied_by: datetime | None = None  # A time by which the projectors had applied the write.


def look(service: Service, write: Write, *, explain: bool = False, applied_by: datetime | None = None) -> Look:
    """Check once, without waiting. `explain` also checks for workers, and `applied_by` comes from an earlier check."""
    position, key = write.position, write.ordering_key
    if write.recorded:
        return Look(_in_the_inbox(service, write.recorded))
    if write.event_id is not None:
        if not (named := named_events.find(service.database, [write.event_id], key)):
            missing = Holdup("", f"the event {write.event_id!r} has not arrived, or it was rejected")
            held = _in_the_inbox(service, inbox.last_id(service.database)) if explain else []
            return Look([missing, *(one for one in held if one.unserved)])
        position, key = named[-1].position, named[-1].ordering_key
    head, key, left = (entries.head(service.database), None, []) if key is None else _of_key(service, key, position)
    if position > head:  # No worker can help, as when a failover has lost commits.
        reason = f"there is no position {position} yet; the journal's head is at {head}"
        return Look([Holdup("", reason, unserved=True)])
    if key is None and write.among is not None:
        return _for_a_group(service, position, write.among, applied_by)
    if key is None:
        keeping_rows = {projector.name for projector in service.registry.with_rows()}
        left = [one for one in holdups(service, position) if one.projector in keeping_rows or not write.rows_only]
    elif left and explain:
        unserved = {one.projector: one for one in reversed(holdups(service, position)) if one.unserved}
        left = [one if one.stuck else unserved.get(one.projector, one) for one in left]
    if (left := write.relevant(left)) or (left := _behind_lookups(service, key, position)):
        found = _of_derived(service, key, None, explain=True)[1] if all(one.stuck for one in left) else []
        return Look([*left, *write.relevant(found)], position, key)
    applied_by, left = _of_derived(service, key, applied_by, explain=explain or key is None)
    return Look(write.relevant(left), position, key, applied_by)


def _for_a_group(service: Service, position: int, keys: frozenset[str], by: datetime | None) -> Look:
    """The reasons name no user and no key outside the group, since the token may read only the group's totals."""
    database, projectors = service.database, service.registry.with_rows()
    lanes = checkpoints.read(service, database, projectors)
    late = {lane.projector: lane.paused for lane in lanes if lane.position < position}
    left = [
        _key_behind("", one.name, False, False, late[one]) for one in late if not backlog(database, one, position).empty
    ]
    failing = failed.ordering_keys(database, service.registry.derived).union(*(lane.parked for lane in lanes))
    for key in sorted(failing & keys):
        who, found = "a member" if user_of(key) else key, [] if left else look(service, Write(position, key)).holdups
        left += [replace(one, reason=one.reason.replace(key, who)) for one in found]
    if left:
        return Look(left, position)
    by, behind = progress.behind(service, None, by)
    return Look([_derived_behind(service, None, one, False) for one in behind if one.is_owed], position, None, by)


def _in_the_inbox(service: Service, last: int) -> list[Holdup]:
    if not inbox.any_through(service.database, last):
        return []
    cause = obstacle(service)
    reason = f"the inbox is held up: {cause}" if cause else "the inbox has events to move"
    return [Holdup(troubles.INBOX, reason, unserved=bool(cause))]


def _behind_lookups(service: Service, key: str | None, position: int) -> list[Holdup]:
    shared = progress.shared_inputs(service, key) if key else []
    names = {one.name for one in shared if not backlog(service.database, one, position).empty}
    return [_behind(service, one) for one in status(service, position).projectors if one.name in names] if names else []


def _of_derived(
    service: Service, key: str | None, by: datetime | None, *, explain: bool
) -> tuple[datetime | None, list[Holdup]]:
    by, behind = progress.behind(service, key, by)
    return by, [_derived_behind(service, key, one, explain) for one in behind]


def _derived_behind(service: Service, key: str | None, one: progress.Behind, explain: bool) -> Holdup:
    name = one.name
    if not one.is_owed:
        rows = f"a row of {key}" if key else "some rows"
        return Holdup(name, f"{name} has failed on {rows}; see `projections dlq list --projector {name}`", stuck=True)
    if one.is_paused is None:
        return Holdup(name, f"{name} is not deployed; run `projections migrate`", stuck=True)
    if one.is_paused:
        return Holdup(name, f"{name} is paused; run `projections resume {name}`", stuck=True)
    try:
        if explain and not service.heartbeats.served([name]):
            return Holdup(name, f"no worker serves the queue {name}; {service.heartbeats.advice(name)}", unserved=True)
    except Outage:
        return Holdup(name, f"{name} has rows to recompute, and Redis is not available", unserved=True)
    if problem := explain and (sink.problem(service.database, name) or _trouble_of(service, name)):
        return Holdup(name, f"{name} is failing: {problem}", unserved=True)
    return Holdup(name, f"{name} has rows to recompute")


def _trouble_of(service: Service, queue: str) -> str | None:
    return next((one.cause for one in troubles.current(service.broker) if one.projector == queue), None)


def why_stale(service: Service, ordering_key: str) -> list[str]:
    left = look(service, Write(entries.head(service.database), ordering_key), explain=True).holdups
    return [one.reason for one in left]


def holdups_of_key(service: Service, ordering_key: str, position: int) -> list[Holdup]:
    """Why the read models do not reflect this key's events up to the position. Empty if they do."""
    return _of_key(service, ordering_key, position)[2]


def _of_key(service: Service, named: str, through: int) -> tuple[int, str, list[Holdup]]:
    head, key, behind = lane_state.behind_on_key(service, named, through)
    return head, key, [_key_behind(key, *state) for state in behind]


def _key_behind(key: str, name: str, parked: bool, retrying: bool, paused: str | None) -> Holdup:
    if parked:
        return Holdup(name, f"{key} is parked in {name}; see `projections dlq list`", not retrying or bool(paused))
    return Holdup(name, f"{name} is paused" if paused else f"{name} has not got there yet", stuck=bool(paused))


def holdups(service: Service, position: int) -> list[Holdup]:
    """Why the projectors have not applied all events up to the position. Empty if they have."""
    projectors = {one.name: one for one in status(service, position).projectors}
    found = [_behind(service, one) for one in projectors.values() if one.pending_events or not one.pending_exact]
    for name, count, retrying in parked_keys.holding_back(service.database, position):
        if one := projectors.get(name):
            reason = f"{name} has {count:,} parked, whose later events are held; see `projections dlq list`"
            found.append(Holdup(name, reason, not retrying or one.state == "paused", unserved=not one.served))
    return found


def _behind(service: Service, one: ProjectorStatus) -> Holdup:
    name, pending = one.name, f"{counted(one.pending_events, 'event')} pending"
    if one.state == "paused":
        return Holdup(name, f"{name} is paused, with {pending}; run `projections resume {name}`", stuck=True)
    if one.state == "paused_at_cap":
        advice = f"fix the cause and run `projections dlq retry --all --projector {name}`"
        return Holdup(name, f"{name} is paused at its cap on parked keys, with {pending}; {advice}", stuck=True)
    if one.state == "shut_out":
        return Holdup(name, f"{name} has {pending}, but {one.shut_out}", unserved=True)
    if one.served is None:
        return Holdup(name, f"{name} has {pending}, and Redis is not available", unserved=True)
    if not one.served:
        advice = service.heartbeats.advice(name)
        return Holdup(name, f"no worker serves the queue {name}, which has {pending}; {advice}", unserved=True)
    return Holdup(name, ", and ".join([f"{name} has {pending}", *one.troubles]))
