"""kombu's Redis transport, mended so that a worker outlives a Redis that dies while it holds tasks.

When the broker is lost, a channel can be left half closed and without its connection. Whatever uses it next, such as
Celery's clean-up or a late ack, meets an AttributeError, which ends the worker. A connection error makes it reconnect.
"""

from typing import Any

from kombu.transport import TRANSPORT_ALIASES, redis
from redis import ConnectionError as RedisConnectionError


class Channel(redis.Channel):
    def _connparams(self, *arguments: Any, **named: Any) -> Any:
        if self.connection is None or self.connection.client is None:
            raise RedisConnectionError("the connection to the broker was lost")
        return super()._connparams(*arguments, **named)  # type: ignore[misc]


class Transport(redis.Transport):
    Channel = Channel


def install() -> None:
    """By the URL's scheme rather than `broker_transport`, which would change the URL that Flower reads."""
    TRANSPORT_ALIASES.update(dict.fromkeys(("redis", "rediss"), f"{__name__}:Transport"))
