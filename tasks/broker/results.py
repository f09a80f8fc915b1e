"""An index of the commands' results in Celery, so that an erasure can remove them without scanning Redis."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from redis import Redis, RedisError

from models.events.keys import user_key
from tasks.broker.names import CELERY_PREFIX
from tasks.db.errors import Problem

RESULT_SECONDS = 86_400
_TASK_IDS = "projections:results"  # A sorted set, scored by the time at which each task started.
_RESULT_PREFIX = f"{CELERY_PREFIX}celery-task-meta-"
_WITHDRAWN = {
    "status": "FAILURE",
    "traceback": None,
    "result": {
        "exc_type": Problem.__name__,
        "exc_module": Problem.__module__,
        "exc_message": ["the task has ended, but its result was removed because it named someone who is now erased"],
    },
}


def note(broker: Redis, task_id: str) -> None:
    with suppress(RedisError):  # If Redis fails, the result cannot be stored either.
        clock: Any = broker.time()
        commands: Any = broker.pipeline(transaction=False)
        commands.zadd(_TASK_IDS, {task_id: clock[0]}).zremrangebyscore(_TASK_IDS, 0, clock[0] - 2 * RESULT_SECONDS)
        commands.expire(_TASK_IDS, 2 * RESULT_SECONDS).execute()


def forget(broker: Redis, ordering_keys: Collection[str]) -> None:
    """Replace each result that names one of the ordering keys with an error that says it was removed."""
    keys = set(ordering_keys)
    quoted = {quote(name) for key in keys for name in (key, key.partition(":")[2]) for quote in (repr, json.dumps)}
    for task_id, _ in broker.zscan_iter(_TASK_IDS):
        stored: Any = broker.get(name := _RESULT_PREFIX.encode() + task_id)
        meta = json.loads(stored or "{}")
        if any(
            text in keys
            or (user_key(text) in keys and field.endswith(("user_id", "user_ids")))
            or any(one in text for one in quoted)
            for field, text in _texts("", meta.get("result"))
        ):
            broker.set(name, json.dumps(meta | _WITHDRAWN), xx=True, keepttl=True)


def _texts(field: str, value: Any) -> Iterator[tuple[str, str]]:
    """Each string in a JSON value, with the name of its field."""
    if isinstance(value, str):
        yield field, value
    elif isinstance(value, dict):
        yield from (found for name, one in value.items() for found in _texts(name, one))
    elif isinstance(value, list):
        yield from (found for one in value for found in _texts(field, one))
