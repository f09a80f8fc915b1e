"""The task `deliver`, and how it is woken: by the transaction that records the work, by itself, and by `maintain`."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from threading import Thread
from time import monotonic, sleep, time

from redis import RedisError

from tasks.db.errors import NotFound
from tasks.outbox import loop, records
from tasks.outbox.sink import Destination, Sink
from tasks.projection.background import reported
from tasks.runtime.extension import Extension, extensions_of
from tasks.runtime.service import Service
from tasks.runtime.wakeups import Work

_POLL_SECONDS = 0.5  # Between passes while work is due but held back.
_LEASE_SECONDS = 1


class Delivering(Extension):
    """An extension that has sinks."""

    def destinations(self, service: Service) -> Sequence[Destination]:
        raise NotImplementedError

    def on_maintenance(self, service: Service) -> None:
        wake_due(service, self.destinations(service))


def _destinations(service: Service) -> Iterator[Destination]:
    for extension in extensions_of(service):
        yield from extension.destinations(service) if isinstance(extension, Delivering) else ()


def wake_up(name: str, queue: str, delay: float = 0, *, tick: str = "", gathers: bool = False) -> Work:
    lease = _lease(name) if gathers else None
    return Work("projections.deliver", queue, {"destination": name}, f"deliver {name} {tick}", delay, unless=lease)


def _lease(name: str) -> str:
    return f"projections:delivering:{name}"


def wake_due(service: Service, destinations: Sequence[Destination], held: float = 0) -> None:
    """Schedules a task for each destination's next work, unless `maintain` will run before then.

    Work that is already due is delayed by `held` seconds.
    """
    waits, now = records.waits(service.database, [sink for one in destinations for sink in one.sinks]), time()
    for one in destinations:
        wait = min(waits.get(sink.name, math.inf) for sink in one.sinks)
        if wait == -math.inf or (wait <= 0 and not held):
            service.wake([wake_up(one.name, one.queue, gathers=bool(one.gather))])
        elif wait < 2 * service.settings.flush_interval_seconds:
            tick = math.ceil((now + (wait if wait > 0 else held)) * 4) / 4  # Wake-ups for one time are merged.
            service.wake([wake_up(one.name, one.queue, tick - now, tick=str(tick), gathers=bool(one.gather))])


def deliver(service: Service, name: str) -> None:
    """Runs a pass. With a `hold`, it runs in a thread that outlives the task, so a slow receiver blocks no process."""
    if (destination := next((one for one in _destinations(service) if one.name == name), None)) is None:
        raise NotFound(f"this worker's settings and PROJECTOR_MODULES do not declare the destination {name!r}")
    if destination.hold is None or not service.expendable:
        return _deliver(service, destination)
    thread = Thread(target=_deliver, args=[service, destination], daemon=True)
    thread.start()
    return thread.join(destination.hold)


def _deliver(service: Service, destination: Destination) -> None:
    with reported(service, destination.name, "deliver", destination.queue):
        if not (delivered := loop.one_pass(service, destination)):
            return
        if destination.gather and service.expendable:
            delivered = _stay(service, destination, delivered)
        if delivered.more:
            service.wake([wake_up(destination.name, destination.queue)])
        else:  # Tasks that found the lock held have given up, so check for their work now that it is released.
            wake_due(service, [destination], _POLL_SECONDS)


def flush(
    service: Service,
    destination: Destination,
    sinks: Sequence[Sink] = (),
    *,
    wait: bool = False,
    seconds: float = math.inf,
    on_pass: Callable[[int], object] = lambda count: None,
) -> int:
    """Delivers to these sinks, or to all, from this process. A sink that is backing off is tried once."""
    records.end_waits(service.database, sinks := sinks or destination.sinks)
    count, ends = 0, monotonic() + seconds
    while delivered := loop.one_pass(service, destination, sinks, wait=wait):
        count += delivered.count
        on_pass(delivered.count)
        if not delivered.more or monotonic() > ends:
            wake_due(service, [destination])  # Replaces the tasks that gave up while we held the lock.
            break
    return count


def _stay(service: Service, destination: Destination, last: loop.Delivered) -> loop.Delivered:
    """Keeps making passes while work arrives, since a task costs more than a small pass. A lease stops wake-ups."""
    lease, milliseconds = _lease(destination.name), round(1000 * (destination.gather + _LEASE_SECONDS))
    with suppress(RedisError):
        if service.broker.set(lease, 1, px=milliseconds, nx=True):
            while last.count and service.broker.set(lease, 1, px=milliseconds):  # Renew it, even if it has expired.
                sleep(destination.gather)
                # If another process has the lock, our lease may suppress its wake-up, so the caller checks again.
                last = loop.one_pass(service, destination) or loop.Delivered()
            service.broker.delete(lease)
    return last


def failures(service: Service) -> list[str]:
    """Why sinks with pending work are failing, for the destinations that have no status of their own."""
    sinks = [sink for one in _destinations(service) if not one.has_status for sink in one.sinks]
    paces = {name: records.read(service.database, name) for name in records.waits(service.database, sinks)}
    return [f"{name} failed: {pace.problem}" for name, pace in paces.items() if pace.failures]
