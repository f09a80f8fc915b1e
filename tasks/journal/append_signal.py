"""Waiting for the journal to grow. The broker says when it has; since it may be away, the caller looks anyway."""

from time import sleep
from typing import Any

from redis import Redis, RedisError

from tasks.work import APPENDED

LOOK_ANYWAY_SECONDS = 1.0
_WITHOUT_REDIS_SECONDS = 0.25


class Tail:
    def __init__(self, broker: Redis) -> None:
        self._subscribe: Any = broker.pubsub
        self._channel: Any = None

    def wait(self, seconds: float = LOOK_ANYWAY_SECONDS) -> None:
        """The broker's confirmation of a new subscription ends a wait too, so no append slips in before it."""
        try:
            if self._channel is None:
                self._channel = self._subscribe()
                self._channel.subscribe(APPENDED.task)
            told = self._channel.get_message(timeout=max(seconds, 0))
            while told:
                told = self._channel.get_message(timeout=0)
        except RedisError:
            self.close()
            sleep(_WITHOUT_REDIS_SECONDS)

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()
        self._channel = None
