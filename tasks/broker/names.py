"""The service's names in Redis. Each starts with `projections:`, and only that prefix is public.

Keys, where a word in capitals stands for any text:

    celery:QUEUE                The tasks that wait in a queue, or the replies to one `celery inspect`.
    celery:unacked              The tasks that workers hold. A task held for 15 minutes is queued again.
    celery:unacked_index        When each of those tasks was taken.
    celery:unacked_mutex        The lock for queueing them again.
    celery:_kombu.NAME          Celery's routing tables.
    celery:celery-task-meta-ID  A command's progress or result. A channel of the same name announces it.
    results                     The commands' task ids, so that an erasure can find their results.
    queued:NAME                 A wake-up of that name is queued, so another need not be sent.
    heartbeat:queue:NAME        A worker consumes the queue. Longer names add its projector's version or columns.
    heartbeat:fault:QUEUE       Why a worker of the queue cannot take tasks.
    heartbeat:databases         Which PostgreSQL databases the workers use. Their runners announce them.
    heartbeat:beat              Beat is running.
    heartbeat:anyone            A worker or beat is running, which shows that Redis keeps heartbeats.
    heartbeat:probe             Never stored. An attempt to overwrite it shows whether Redis accepts writes.
    delivering:cache            A worker is already invalidating the cache, so changes send no task.
    runner:PROJECTOR            The lease of the projector's runner. While it is held, appends send no task.
    inbox                       The lease of the runner that polls the inbox.
    folding:NAME                A crash marker.
    troubles                    Why each background task last failed.
    disk_full                   The error of a write that found PostgreSQL's disk full.
    disk_full:recent            It is too soon to probe the disk for free space.
    segments-searched           How far the search for damaged archive segments has got.

Channels, where DB is the number of the Redis database:

    celery:/DB.celery.pidbox    `celery inspect` and `celery control`.
    celery:/DB.celeryev/TYPE    The workers' events, for Flower.
    appended:DB                 Events were appended, or a runner has work.
    advanced:DB                 Checkpoints have moved.
    rows:DB                     The keys of the rows that have changed.
"""

from contextlib import suppress

from redis import Redis, RedisError

# Celery names a key after each queue. With its own prefix, no projector's name can collide with the service's keys.
CELERY_PREFIX = "projections:celery:"


def queue_key(queue: str) -> str:
    return CELERY_PREFIX + queue


def channel(broker: Redis, name: str) -> str:
    """Add the database's number to the name, because all databases of a Redis server share their channels."""
    return f"{name}:{broker.connection_pool.connection_kwargs.get('db', 0)}"


def forget_processes(broker: Redis) -> None:
    """Delete the heartbeats, leases and crash markers of killed processes, so that new ones need not wait for them."""
    with suppress(RedisError):
        for key in broker.scan_iter("projections:*", count=1000):
            if not key.startswith((CELERY_PREFIX.encode(), b"projections:results")):
                broker.delete(key)
