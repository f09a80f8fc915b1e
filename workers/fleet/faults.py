"""Explaining why a worker cannot take tasks from a Redis that otherwise works."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from redis import RedisError, ResponseError

from tasks.broker.errors import OLDEST_REDIS
from tasks.broker.names import CELERY_PREFIX, queue_key
from tasks.db.errors import Outage
from tasks.runtime.service import Service


def refusal(service: Service, queues: Iterable[str], error: BaseException) -> str | None:
    """Why Redis refused the command. None for an outage, such as a full Redis, which health detects by itself."""
    if not isinstance(answer := error.__cause__ or error, ResponseError):
        return None
    try:
        service.heartbeats.check_writable()
    except Outage:
        return None
    said = str(answer).rpartition("caused error: ")[2]  # Drop the start, which quotes the task's arguments.
    with suppress(RedisError):
        if said.startswith("WRONGTYPE"):
            keys = [key for key in map(queue_key, queues) if service.broker.type(key) not in (b"list", b"none")]
            return f"another program has written {', '.join(keys) or f'under {CELERY_PREFIX}'} in Redis; remove that"
        server: Any = service.broker.info("server")
        if tuple(map(int, str(server["redis_version"]).split(".")[:2])) < OLDEST_REDIS:
            return "Redis is version {}, and {}.{} or later is needed".format(server["redis_version"], *OLDEST_REDIS)
    return f"Redis refuses a command: {said}"
