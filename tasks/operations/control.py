"""Pausing and resuming a projector, a derived table or a reaction, and changing a projector's number of lanes."""

from contextlib import suppress
from time import sleep
from typing import NotRequired

from typing_extensions import TypedDict

from models.events.keys import SLOTS
from tasks.audit import actions
from tasks.db.errors import Busy, Problem
from tasks.journal import append_lock
from tasks.projection import checkpoints, lane_count, projector_state
from tasks.runtime.extension import extension_running
from tasks.runtime.service import Service
from tasks.runtime.wakeups import retry_parked


class Paused(TypedDict):
    projector: str
    paused: bool
    parked_at_cap: NotRequired[int]  # Its parked keys, if so many that the next failure pauses it again.


@actions.recorded("pause")
def pause(service: Service, name: str) -> Paused:
    """Returns once the batches in flight have ended."""
    return _set_paused(service, name, "operator")


@actions.recorded("resume")
def resume(service: Service, name: str) -> Paused:
    resumed = _set_paused(service, name, None)
    if projector := service.registry.projectors.get(name):
        _, _, parked, _ = projector_state.counts(service.database, projector)
        if parked >= service.settings.max_parked_keys:
            resumed["parked_at_cap"] = parked
    return resumed


def _set_paused(service: Service, name: str, paused: str | None) -> Paused:
    if owner := extension_running(service, name):
        owner.set_paused(service, name, paused is not None)
    else:
        with service.database.transaction() as tx:
            checkpoints.lock_all(service, tx, service.registry.projector(name).name)
            projector_state.set_paused(tx, name, paused)
            service.wake_after(tx, retry_parked(name))
        if paused is None:
            _wake_after_appends(service.with_short_lock_timeout(), name)
    return {"projector": name, "paused": paused is not None}


def _wake_after_appends(service: Service, name: str) -> None:
    """Wait for the append in flight, which may have seen the projector paused, and then wake the lanes."""
    with suppress(Busy), service.database.transaction() as tx:
        append_lock.lock(service, tx)
    checkpoints.wake_behind(service, service.registry.projector(name))


@actions.recorded("lanes")
def set_lanes(service: Service, name: str, lanes: int) -> None:
    projector = service.registry.projector(name)
    if not 1 <= lanes <= SLOTS:
        raise Problem(f"a projector can have 1 to {SLOTS:,} lanes")
    if projector.inline and lanes != 1:
        raise Problem(f"{name} is inline, so it has one lane: the append itself")
    with service.database.transaction() as tx:
        lane_count.request(service, tx, projector, lanes)


def wait_for_lanes(service: Service, name: str) -> bool:
    """Wait for the number of lanes to change. Returns False at once if the projector is paused or has no worker."""
    while (state := projector_state.of(service.database, name)).wanted_lanes:
        if state.paused or not service.heartbeats.served([name]):
            return False
        sleep(0.05)
    return True
