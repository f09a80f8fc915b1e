"""Pull from one subscription, and settle what was pulled.

Pulls are unary: with ordering on, the streaming client hands over a key's messages one by one, which defeats batching.
"""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from google.api_core.exceptions import DeadlineExceeded
from google.pubsub_v1 import AcknowledgeRequest, PullResponse

from models.message import Message
from tasks.pubsub.client import PubSub, explained, patiently

MAX_PULL_MESSAGES = 1000
_MAX_ACK_IDS = 1000  # A request holds 512 KB, and an id is some 200 bytes.
_PULL_SECONDS = 8.0
_PROBE_SECONDS = 5.0


@dataclass(frozen=True, eq=False)
class Delivery:
    """What one pull brought."""

    messages: list[Message]
    ack_ids: list[str]
    size: int
    pulled_at: float  # By the monotonic clock.
    age: float  # Seconds since its last message was published.


class Subscription:
    def __init__(self, pubsub: PubSub, path: str) -> None:
        self.path = path
        self._client = pubsub.subscriber
        self._max_messages = min(pubsub.settings.pubsub_max_messages, MAX_PULL_MESSAGES)

    def pull(self, *, wait: bool = True) -> Delivery:
        """The next messages, or none. Returning at all proves that Pub/Sub answers."""
        with self._explained("pull from"):
            try:
                response = self._pull(wait)
            except DeadlineExceeded:
                if not wait:
                    raise
                # An idle subscription ends a pull like this, but so does a dead connection. Only the first answers.
                response = self._pull(wait=False)
        received = PullResponse.pb(response).received_messages
        messages = [_unwrap(each.message) for each in received]
        size = sum(len(message.data) for message in messages)
        age = time.time() - received[-1].message.publish_time.ToMilliseconds() / 1000 if received else 0.0
        return Delivery(messages, [each.ack_id for each in received], size, time.monotonic(), age)

    def acknowledge(self, ack_ids: list[str]) -> None:
        with self._explained("ack on"):
            for some in _per_request(ack_ids):
                request = AcknowledgeRequest.pb()(subscription=self.path, ack_ids=some)
                self._client.acknowledge(request=AcknowledgeRequest.wrap(request), **patiently(_PROBE_SECONDS))

    def extend(self, ack_ids: list[str], seconds: int) -> None:
        """Keep messages from being delivered again for `seconds` from now."""
        with self._explained("extend leases on"):
            for some in _per_request(ack_ids):
                request = {"subscription": self.path, "ack_ids": some, "ack_deadline_seconds": seconds}
                self._client.modify_ack_deadline(request=request, retry=None, timeout=_PROBE_SECONDS)

    def _pull(self, wait: bool) -> Any:
        request = {"subscription": self.path, "max_messages": self._max_messages, "return_immediately": not wait}
        return self._client.pull(request=request, retry=None, timeout=_PULL_SECONDS if wait else _PROBE_SECONDS)

    def _explained(self, action: str) -> AbstractContextManager[None]:
        return explained(action, self.path, "roles/pubsub.subscriber")


def _unwrap(raw: Any) -> Message:
    attributes, published = raw.attributes, raw.publish_time
    return Message(
        raw.data,
        {name: attributes[name] for name in attributes} or None,
        datetime.fromtimestamp(published.seconds + published.nanos / 1e9, UTC),
    )


def _per_request(ack_ids: list[str]) -> Iterator[list[str]]:
    return (ack_ids[start : start + _MAX_ACK_IDS] for start in range(0, len(ack_ids), _MAX_ACK_IDS))
