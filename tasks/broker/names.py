"""How the service keeps apart from others on one Redis. docs/redis.md lists every key and channel."""

from redis import Redis

# Celery names a key after each queue, so it has a prefix of its own, under which no projector's name meets our keys.
CELERY_PREFIX = "projections:celery:"


def queue_key(queue: str) -> str:
    return CELERY_PREFIX + queue


def channel(broker: Redis, name: str) -> str:
    """A channel spans all the databases of a server, and another deployment may use one of them."""
    return f"{name}:{broker.connection_pool.connection_kwargs.get('db', 0)}"
