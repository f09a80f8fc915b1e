"""Whether each queue has a worker, and how many tasks wait in it. Celery keeps each queue as a Redis list."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from redis import Redis, RedisError

from tasks.broker.errors import redis_outage
from tasks.broker.names import CELERY_PREFIX, queue_key
from tasks.db.errors import Outage
from tasks.runtime.extension import Finding, Report, Sample, extensions_of
from tasks.runtime.service import Service
from tasks.runtime.wakeups import MAINTENANCE_QUEUE

_ENTRIES_SEARCHED = 20
_COMMAND_QUEUES = (MAINTENANCE_QUEUE, "bigquery")
_WAKE_UP = re.compile(rb'"projections_(merge|periodic)":')  # Headers that mark a wake-up, which is safe to lose.


def report(service: Service) -> Report:
    unneeded = {extension.queue for extension in extensions_of(service) if not extension.needs_worker}
    queues, heartbeats = [queue for queue in service.registry.queues if queue not in unneeded], service.heartbeats
    served, lengths = heartbeats.served(queues), queue_lengths(service.broker, service.registry.queues)
    faults, beat = heartbeats.faults(queues), heartbeats.beat_runs()
    findings = list(_broker_findings(service.broker, faults))
    if served or faults:
        findings += (no_worker(queue) for queue in queues if queue not in served and queue not in faults)
    else:
        findings.append(Finding("degraded", "no worker is running; start one with `celery -A workers worker`"))
    if not beat:
        advice = "run `celery -A workers beat`"
        findings.append(Finding("degraded", f"beat is not running, so lost wake-ups are not sent again; {advice}"))
    samples: list[Sample] = [("beat_running", (), beat)]
    samples += (("queue_served", (queue,), queue in served) for queue in queues)
    samples += (("queue_length", (queue,), length) for queue, length in lengths.items())
    return Report(findings, samples=samples)


def no_worker(queue: str) -> Finding:
    return Finding("degraded", f"no worker serves the queue {queue}; run `celery -A workers worker -Q {queue}`")


def queue_lengths(broker: Redis, queues: Sequence[str]) -> dict[str, int]:
    pipeline = broker.pipeline(transaction=False)
    for queue in queues:
        pipeline.llen(queue_key(queue))
    try:
        lengths = pipeline.execute(raise_on_error=False)  # The queue's worker reports a key of the wrong type.
    except RedisError as error:
        raise redis_outage(error) from None
    return {queue: length for queue, length in zip(queues, lengths, strict=True) if isinstance(length, int)}


def status_lines(service: Service) -> list[str]:
    """Empty if Redis is unavailable, which is reported separately."""
    with suppress(Outage):
        faults = service.heartbeats.faults(service.registry.queues)
        return [one.text for one in _broker_findings(service.broker, faults)]
    return []


def _broker_findings(broker: Redis, faults: Mapping[str, str]) -> Iterator[Finding]:
    for cause in sorted(set(faults.values())):
        queues = ", ".join(queue for queue in faults if faults[queue] == cause)
        yield Finding.because("degraded", f"a worker of {queues} could not take tasks", cause)
    for queue in _COMMAND_QUEUES:
        if _has_unprefixed_command(broker, queue):
            advice = f"give the client that sent them the global_keyprefix {CELERY_PREFIX} and send them again"
            yield Finding("healthy", f"commands wait in the Redis key {queue}, which no worker reads; {advice}")


def _has_unprefixed_command(broker: Redis, queue: str) -> bool:
    """A Celery client without the key prefix gets no error, but its command, perhaps an erasure, never runs."""
    with suppress(RedisError):  # The key may belong to the app, and need not be a list.
        messages: Any = broker.lrange(queue, 0, _ENTRIES_SEARCHED - 1)
        return any(b'"task": "projections.' in one and not _WAKE_UP.search(one) for one in messages)
    return False
