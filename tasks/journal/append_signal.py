"""Waiting for the journal to grow. Each append sends a signal through Redis. Redis may be down, so waits time out."""

from time import sleep
from typing import Any

from redis import Redis, RedisError

from tasks.broker.names import channel
from tasks.runtime.wakeups import APPENDED

LOOK_ANYWAY_SECONDS = 1.0
_WITHOUT_REDIS_SECONDS = 0.25


class Tail:
    """A subscription to one of the broker's signals, by default the append's. It reconnects by itself."""

    def __init__(self, broker: Redis, name: str = APPENDED.task) -> None:
        self._subscribe: Any = broker.pubsub
        self._name = channel(broker, name)
        self._channel: Any = None
        self.timed_out = False  # Whether the last wait ended with no signal, although Redis was available.

    def wait(self, seconds: float = LOOK_ANYWAY_SECONDS) -> list[bytes]:
        """Wait for signals, and return their payloads.

        The confirmation of a new subscription also ends the wait, so the caller sees an append that came just before
        it.
        """
        signals, self.timed_out = list[bytes](), False
        try:
            if self._channel is None:
                self._channel = self._subscribe()
                self._channel.subscribe(self._name)
            message = self._channel.get_message(timeout=max(seconds, 0))
            self.timed_out = not message
            while message:
                if message["type"] == "message":
                    signals.append(message["data"])
                message = self._channel.get_message(timeout=0)
        except RedisError:
            self.close()
            sleep(_WITHOUT_REDIS_SECONDS)
        return signals

    def close(self) -> None:
        """Two threads may call this at once, because closing makes a thread that is in `wait` fail and close too."""
        subscription, self._channel = self._channel, None
        if subscription is not None:
            subscription.close()
