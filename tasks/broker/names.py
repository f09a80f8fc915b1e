"""How the service keeps apart from others on one Redis. docs/how-to/redis.md lists every key and channel."""

from contextlib import suppress

from redis import Redis, RedisError

# Celery names a key after each queue, so it has a prefix of its own, under which no projector's name meets our keys.
CELERY_PREFIX = "projections:celery:"


def queue_key(queue: str) -> str:
    return CELERY_PREFIX + queue


def channel(broker: Redis, name: str) -> str:
    """A channel spans all the databases of a server, and another deployment may use one of them."""
    return f"{name}:{broker.connection_pool.connection_kwargs.get('db', 0)}"


def forget_processes(broker: Redis) -> None:
    """After all were killed: their heartbeats, leases and crash markers, which their successors would wait out."""
    with suppress(RedisError):
        for key in broker.scan_iter("projections:*", count=1000):
            if not key.startswith((CELERY_PREFIX.encode(), b"projections:results")):
                broker.delete(key)
