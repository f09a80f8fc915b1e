"""Following the journal: under steady traffic, one task stays and steps all of its projector's lanes at each append.

Sending and starting a Celery task costs more than a small batch does. The follower keeps two keys in Redis. While its
short *lease* lasts, appends send the projector no tasks. Its longer *turn* keeps other tasks from following. A follower
that meets trouble leaves its turn to expire, so that each lane has tasks of its own until then.
"""

from collections.abc import Callable
from contextlib import closing, suppress
from time import monotonic
from typing import Any

from redis import RedisError

from models.projection.projector import Projector
from tasks.broker.names import queue_key
from tasks.db.errors import Problem
from tasks.journal.append_signal import Tail
from tasks.projection import checkpoints, lane_count
from tasks.projection.checkpoints import Lane
from tasks.runtime.service import Service
from tasks.runtime.wakeups import follower_lease

Step = Callable[[Service, Projector, int], Lane | None]


def follow(service: Service, lane: Lane, step_seconds: float, step: Step) -> bool:
    """Call it after a step of that lane. True if this task has followed, and has woken the lanes left behind."""
    projector, broker, timing = lane.projector, service.broker, service.timing
    pays = not projector.inline and _keeps_up(lane, lane.lanes) and step_seconds * lane.lanes < timing.follower_round
    if not (service.follower_queues and pays and _take_turn(service, projector)):
        return False
    try:
        with suppress(Problem, RedisError):  # The lane's own task will meet the problem too, and report it.
            broker.set(follower_lease(projector.name), 1, px=round(timing.follower_lease * 1000))
            if _stay(service.impatient(timing.follower_round), projector, lane.lanes, step):
                broker.delete(_turn_key(projector))
    finally:
        hand_back(service, projector)
    return True


def hand_back(service: Service, projector: Projector) -> None:
    """End the lease, and do what the tasks that were not sent would have done."""
    with suppress(RedisError):
        service.broker.delete(follower_lease(projector.name))
    checkpoints.wake_behind(service, projector, insist=False)
    lane_count.replace_if_due(service, projector)


def _turn_key(projector: Projector) -> str:
    return f"projections:turn:{projector.name}"


def _take_turn(service: Service, projector: Projector) -> bool:
    with suppress(RedisError):
        milliseconds = round(service.timing.follower_turn * 1000)
        return bool(service.broker.set(_turn_key(projector), 1, nx=True, px=milliseconds))
    return False


def _keeps_up(lane: Lane, lanes: int) -> bool:
    """False for a backlog, and while the number of lanes changes."""
    return lane.position >= lane.head and lane.lanes == lanes and lane.barrier is None


def _stay(service: Service, projector: Projector, lanes: int, step: Step) -> bool:
    """Step each lane now and after each append. False if it leaves because that took too long."""
    broker, timing = service.broker, service.timing
    lease, lease_ms = follower_lease(projector.name), round(timing.follower_lease * 1000)
    queues = list(map(queue_key, service.follower_queues))
    with closing(Tail(broker)) as tail:
        tail.wait(timing.follower_idle)  # This subscribes.
        started = queues_empty_at = monotonic()
        while True:
            round_ends = monotonic() + timing.follower_round
            for number in range(lanes):
                lane = step(service, projector, number)
                if (too_slow := monotonic() > round_ends) or (lane and not _keeps_up(lane, lanes)):
                    return not too_slow
            asked: Any = broker.pipeline(transaction=False).pexpire(lease, lease_ms)
            held, queued = asked.exists(*queues).execute()  # An empty queue has no key.
            now = monotonic()
            queues_empty_at = queues_empty_at if queued else now
            must_leave = now - started > timing.follower_stay or now - queues_empty_at > timing.follower_yield
            if not held or must_leave or not tail.wait(timing.follower_idle):
                return True
