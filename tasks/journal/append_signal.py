"""Waiting for the journal to grow. The broker signals each append; as it may be down, the wait also times out."""

from time import sleep
from typing import Any

from redis import Redis, RedisError

from tasks.broker.names import channel
from tasks.runtime.wakeups import APPENDED

LOOK_ANYWAY_SECONDS = 1.0
_WITHOUT_REDIS_SECONDS = 0.25


class Tail:
    def __init__(self, broker: Redis, name: str = APPENDED.task) -> None:
        self._subscribe: Any = broker.pubsub
        self._name = channel(broker, name)
        self._channel: Any = None
        self.timed_out = False  # Whether the last wait heard nothing, on a subscription that works.

    def wait(self, seconds: float = LOOK_ANYWAY_SECONDS) -> list[bytes]:
        """The signals that came. A new subscription's confirmation ends a wait too, so no append slips in before it."""
        signals, self.timed_out = list[bytes](), False
        try:
            if self._channel is None:
                self._channel = self._subscribe()
                self._channel.subscribe(self._name)
            told = self._channel.get_message(timeout=max(seconds, 0))
            self.timed_out = not told
            while told:
                signals += [told["data"]] * (told["type"] == "message")
                told = self._channel.get_message(timeout=0)
        except RedisError:
            self.close()
            sleep(_WITHOUT_REDIS_SECONDS)
        return signals

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()
        self._channel = None
