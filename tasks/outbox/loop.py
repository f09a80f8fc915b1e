"""The delivery loop. In a pass, one process holds a destination's lock and runs its sinks' rounds."""

import logging
from collections.abc import Sequence
from concurrent import futures
from contextlib import AbstractContextManager
from dataclasses import dataclass
from math import inf
from time import monotonic

from tasks.db.errors import Problem
from tasks.outbox import records
from tasks.outbox.calls import Calls
from tasks.outbox.policy import Outcomes, Pace
from tasks.outbox.sink import Destination, Round, Sink
from tasks.runtime.service import Service

log = logging.getLogger(__name__)


@dataclass
class Delivered:
    count: int = 0
    more: bool = False


def locked(service: Service, destination: Destination, *, wait: bool) -> AbstractContextManager[Service | None]:
    """Takes the destination's lock. Any work that is then marked as in flight was abandoned by an earlier holder."""
    pause = service.settings.frozen_after_seconds + destination.silence
    return service.exclusively(destination.name, wait=wait, pause=pause)


def _due(service: Service, destination: Destination) -> list[Sink]:
    waits = records.waits(service.database, destination.sinks)
    return [sink for sink in destination.sinks if waits.get(sink.name, inf if sink.due else 0) <= 0]


def one_pass(
    service: Service, destination: Destination, sinks: Sequence[Sink] = (), *, wait: bool = False
) -> Delivered | None:
    """Runs these sinks, or by default those that are due. Returns None if another process has the lock."""
    if not (sinks := sinks or _due(service, destination)):
        return Delivered()
    with locked(service, destination, wait=wait) as session, futures.ThreadPoolExecutor(len(destination.sinks)) as pool:
        if not session:
            return None
        destination.before(session)
        started = monotonic()
        latest = {sink.name: pool.submit(_rounds, session, sink, started + destination.seconds) for sink in sinks}
        earlier = []
        # While a slow sink keeps the lock, no other process can serve the finished sinks, so restart those that are
        # due.
        while futures.wait(latest.values(), destination.recheck).not_done:
            for sink in _due(session, destination) if monotonic() - started < destination.longest else ():
                if (last := latest.get(sink.name)) is None or last.done():
                    earlier += [last] if last else []
                    latest[sink.name] = pool.submit(_rounds, session, sink, monotonic() + destination.seconds)
        count = sum(one.result().count for one in [*earlier, *latest.values()])
        return Delivered(count, destination.after(session) or any(one.result().more for one in latest.values()))


def _rounds(service: Service, sink: Sink, ends: float) -> Delivered:
    delivered, policy = Delivered(), sink.policy
    while True:
        pace = Pace() if policy.items_wait else records.read(service.database, sink.name)
        if pace.wait:
            return Delivered(delivered.count)
        outcomes = call(sink, round_ := sink.take(service, pace))
        delivered = Delivered(delivered.count + round_.settle(outcomes), round_.more)
        if not policy.items_wait and _backs_off(service, sink, pace, outcomes):
            return Delivered(delivered.count)
        if not round_.more or monotonic() > ends:
            return delivered


def call(sink: Sink, round_: Round) -> Outcomes:
    return round_.review(Calls(sink.name, sink.policy, round_.send).run(round_.lines, sink.policy.seconds))


def _backs_off(service: Service, sink: Sink, before: Pace, outcomes: Outcomes) -> bool:
    records.save(service.database, sink.name, before, pace := before.after(sink.policy, outcomes))
    if pace.problem and pace.problem != before.problem:
        log.warning("%s will be tried again: %r", sink.name, pace.problem)
    for _, error in outcomes:
        if error and not isinstance(error, Problem):  # A fault in the code, whose traceback belongs in the log.
            raise error
    return bool(pace.failures)
