"""The runner: at each append, it steps all of its worker's projectors that are level with the journal.

A Celery task costs more than a small batch does. So while a projector is a **member** of a runner, its lease in Redis
tells appends to send it no task. A projector joins only once its tasks have applied all that was in the journal when
the runner last looked. So an event that kills the runner is next met by a task, which can isolate the crash.

A member leaves when it drops out of a shared step, is paused or fenced, has a backlog, or is changing its lanes.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

from redis import RedisError

from models.projection.projector import Projector
from tasks.db.errors import Problem
from tasks.projection import checkpoints, shared_step
from tasks.projection.checkpoints import Lane
from tasks.projection.shared_step import BACKLOG, DroppedOut
from tasks.runtime.service import Service
from tasks.runtime.wakeups import ADVANCED, project_lane, runner_lease


class Runner:
    """Leases only save work. Without Redis, every runner takes all its projectors, and the lanes' locks decide."""

    def __init__(self, service: Service, name: str) -> None:
        # The worker kills a runner that hangs, which costs less than a watchdog thread.
        service = replace(service, expendable=False)
        self._service = service.with_short_lock_timeout(
            min(service.timing.runner_step, service.timing.database.brief_lock_wait)
        )
        self._name = name.encode()
        self._to_reach: dict[Projector, int] = {}
        self.members: set[Projector] = set()

    def step(self) -> bool:
        """Bring the members towards the head. True if there is more to do at once."""
        service, members = self._service, [one for one in self._service.worker.projectors if one in self.members]
        try:
            with service.database.transaction() as tx:
                tx.limit_statements(10 * service.timing.runner_step)
                lanes = checkpoints.try_lock_behind(service, tx, members)
                leaving = {one.projector for one in lanes if not one.is_free or one.head - one.position > BACKLOG}
                if lanes := _joined(one for one in lanes if one.projector not in leaving):
                    shared_step.advance(service, tx, lanes, lanes[0].head, in_runner=True)
                    service.wake_after(tx, ADVANCED)
        except DroppedOut as dropped:
            self.release([dropped.projector])
            return True
        except Problem:  # The projectors' tasks will meet the same problem, and report it.
            leaving, lanes = set(members), []
        self.release(leaving)
        return any(lane.position < lane.head for lane in lanes)

    def renew(self, *, with_redis: bool = True) -> list[Projector]:
        """Give up the projectors that another runner has, admit those that are level, and extend the leases.

        Returns the projectors that are some runner's members.
        """
        service, served = self._service, self._service.worker.projectors
        holders: Any = [None] * len(served)
        with suppress(RedisError):
            holders = service.broker.mget([runner_lease(one.name) for one in served]) if with_redis else holders
        free = {one: holder for one, holder in zip(served, holders, strict=True) if holder in (None, self._name)}
        self.members &= free.keys()
        outside = [one for one in free if one not in self.members]
        self._delete_leases(one for one in outside if free[one])  # Left by the process that this one replaces.
        with suppress(Problem):
            self._admit([one for one in outside if shared_step.may_share(service, one)])
        leases = service.broker.pipeline(transaction=False)
        for one in self.members if with_redis else ():
            leases.set(runner_lease(one.name), self._name, px=round(service.timing.runner_lease * 1000))
        with suppress(RedisError):
            leases.execute()
        return [one for one in served if one in self.members or one not in free]

    def release(self, projectors: Iterable[Projector]) -> None:
        """End the projectors' leases, and send the tasks that appends did not send."""
        self.members -= (leaving := set(projectors))
        self._delete_leases(leaving)
        with suppress(Problem):  # If this fails, the sweep wakes them.
            for projector in leaving:
                checkpoints.wake_behind(self._service, projector)

    def _admit(self, candidates: Sequence[Projector]) -> None:
        last_heads, self._to_reach = self._to_reach, {}
        found = checkpoints.read(self._service, self._service.database, candidates) if candidates else []
        for projector, own in groupby(found, lambda lane: lane.projector):
            lanes = list(own)
            head, position = lanes[0].head, min(lane.position for lane in lanes)
            if lanes[0].is_free and position >= max(last_heads.get(projector, head), head - BACKLOG):
                self.members.add(projector)
            elif lanes[0].is_free:
                self._to_reach[projector] = head
                # In a backlog, each task queues the next.
                if projector not in last_heads or head - position <= BACKLOG:
                    self._service.wake(project_lane(projector.name, one.number) for one in lanes if one.position < head)

    def _delete_leases(self, projectors: Iterable[Projector]) -> None:
        if keys := [runner_lease(one.name) for one in projectors]:
            with suppress(RedisError):
                self._service.broker.delete(*keys)


def _joined(lanes: Iterable[Lane]) -> list[Lane]:
    """Combine each projector's lanes that are at the same position, so that they are stepped as one."""
    firsts: dict[tuple[Projector, int], Lane] = {}
    for lane in lanes:
        if (first := firsts.setdefault((lane.projector, lane.position), lane)) is not lane:
            first.numbers.add(lane.number)
    return list(firsts.values())
