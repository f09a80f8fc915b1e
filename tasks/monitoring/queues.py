"""What waits in the broker. Celery keeps each queue as a list of JSON messages under the queue's name, newest first."""

from collections.abc import Sequence
from typing import Any

from redis import Redis, RedisError

from tasks.runtime.redis_errors import redis_outage

_MOST_SEARCHED = 500


def queue_lengths(broker: Redis, queues: Sequence[str]) -> dict[str, int]:
    pipeline = broker.pipeline(transaction=False)
    for queue in queues:
        pipeline.llen(queue)
    try:
        return dict(zip(queues, pipeline.execute(), strict=True))
    except RedisError as error:
        raise redis_outage(error) from None


def is_queued(broker: Redis, queue: str, header_value: str) -> bool:
    """Whether one of the queue's newest messages has a header with this value."""
    messages: Any = broker.lrange(queue, 0, _MOST_SEARCHED - 1)
    return any(f': "{header_value}"'.encode() in message for message in messages)
