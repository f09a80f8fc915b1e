"""kombu's Redis transport, patched so that a worker survives a Redis that crashes, refuses writes or goes silent."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from json import JSONDecodeError
from queue import Empty
from typing import Any

from kombu.transport import TRANSPORT_ALIASES, redis, virtual
from redis import ConnectionError as RedisConnectionError
from redis import RedisError, ResponseError

log = logging.getLogger(__name__)


class _NotATask(Exception):
    """An entry of a queue is JSON, but not a message of kombu's."""


class Message(virtual.Message):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        try:
            super().__init__(*arguments, **named)
            is_routed = {"exchange", "routing_key"} <= self.delivery_info.keys()
        except (AttributeError, KeyError, TypeError, ValueError):
            is_routed = False
        if not is_routed:
            raise _NotATask


class QoS(redis.QoS):
    """Tolerates failed writes to Redis's record of unacked tasks, which is needed only for redelivery."""

    def append(self, message: Any, delivery_tag: Any) -> None:
        """Run the task even if it cannot be recorded, because it has already left its queue."""
        try:
            super().append(message, delivery_tag)
        except ResponseError:
            virtual.QoS.append(self, message, delivery_tag)

    def ack(self, delivery_tag: Any) -> None:
        with self._releasing(delivery_tag):
            super().ack(delivery_tag)

    def reject(self, delivery_tag: Any, requeue: bool = False) -> None:
        with self._releasing(delivery_tag):
            super().reject(delivery_tag, requeue)

    @contextmanager
    def _releasing(self, delivery_tag: Any) -> Iterator[None]:
        """Free the task's prefetch slot even if Redis fails. Otherwise the worker would run out of slots."""
        try:
            yield
        finally:
            virtual.QoS.ack(self, delivery_tag)


class Channel(redis.Channel):
    Message, QoS = Message, QoS

    def _brpop_read(self, **options: Any) -> Any:
        """Discard a queue entry that is not a Celery task, which would otherwise crash the worker."""
        try:
            return super()._brpop_read(**options)  # type: ignore[misc]
        except (_NotATask, JSONDecodeError, UnicodeDecodeError):
            log.error("Discarded an entry of %s that is not a Celery task", " or ".join(sorted(self.active_queues)))
            raise Empty from None

    def _connparams(self, *arguments: Any, **named: Any) -> Any:
        """A lost broker can leave a channel half closed. A late ack would raise AttributeError and end the worker."""
        if self.connection is None or self.connection.client is None:
            raise RedisConnectionError("the connection to the broker was lost")
        return super()._connparams(*arguments, **named)  # type: ignore[misc]

    def _has_queue(self, queue: str, **_: Any) -> bool:
        """kombu uses EXISTS without the key prefix, and so would check another app's key."""
        return bool(self._size(queue))


class Transport(redis.Transport):
    Channel = Channel

    def _collect(self, connection: Any) -> None:
        """Called after a connection error. Closing would otherwise wait for a timeout on each silent socket."""
        channels: Any = self.channels
        for channel in channels:
            channel._disconnect_pools()
        with suppress(RedisError):
            self.close_connection(connection)


class SentinelChannel(Channel, redis.SentinelChannel):
    """A channel that finds the primary through Redis Sentinel."""


class SentinelTransport(Transport, redis.SentinelTransport):
    Channel = SentinelChannel


def install() -> None:
    """Register the transport by URL scheme. Setting `broker_transport` would change the URL that Flower reads."""
    TRANSPORT_ALIASES.update(dict.fromkeys(("redis", "rediss"), f"{__name__}:Transport"))
    TRANSPORT_ALIASES["sentinel"] = f"{__name__}:SentinelTransport"
