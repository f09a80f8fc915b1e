"""Pull from one subscription, ack messages, and extend their leases.

Pulls are unary: with ordering on, the streaming client hands over a key's messages one by one, which defeats batching.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from google.api_core.exceptions import DeadlineExceeded
from google.pubsub_v1 import AcknowledgeRequest, ModifyAckDeadlineRequest, PullResponse

from models.events.message import Message
from tasks.db.arrays import chunks
from tasks.pubsub.client import PubSub, Refused, explained, retrying

MAX_PULL_MESSAGES = 1000
_MAX_ACK_IDS = 1000  # A request holds 512 KB, and an id is some 200 bytes.


@dataclass(frozen=True, eq=False)
class Delivery:
    """The messages from one pull."""

    messages: list[Message]
    ack_ids: list[str]
    size: int
    pulled_at: float  # By the monotonic clock.
    age: float  # Seconds since its last message was published.


class Subscription:
    def __init__(self, pubsub: PubSub, path: str) -> None:
        self.path = path
        self._client, self._timing = pubsub.subscriber, pubsub.timing
        self._max_messages = min(pubsub.settings.pubsub_max_messages, MAX_PULL_MESSAGES)

    def pull(self, *, wait: bool = True) -> Delivery:
        """The next messages, or none if the subscription is idle. Raises `Outage` if Pub/Sub does not answer."""
        with self._explained("pull from"):
            try:
                response = self._pull(wait)
            except DeadlineExceeded:
                if not wait:
                    raise
                # An idle subscription and a dead connection both time out. A pull that does not wait tells them apart.
                response = self._pull(wait=False)
        received = PullResponse.pb(response).received_messages
        messages = [_message_of(each.message) for each in received]
        size = sum(len(message.data) for message in messages)
        age = time.time() - received[-1].message.publish_time.ToMilliseconds() / 1000 if received else 0.0
        return Delivery(messages, [each.ack_id for each in received], size, time.monotonic(), age)

    def acknowledge(self, ack_ids: list[str]) -> None:
        def ack(chunk: Sequence[str]) -> None:
            request = AcknowledgeRequest.pb()(subscription=self.path, ack_ids=chunk)
            options = retrying(self._timing, self._timing.pubsub_call)
            self._client.acknowledge(request=AcknowledgeRequest.wrap(request), **options)

        self._in_requests("ack on", ack, ack_ids)

    def extend(self, ack_ids: list[str], seconds: int) -> None:
        """Set the messages' leases to end `seconds` from now, whether that is sooner or later than before."""

        def lease(chunk: Sequence[str]) -> None:
            request = ModifyAckDeadlineRequest.pb()(subscription=self.path, ack_ids=chunk, ack_deadline_seconds=seconds)
            wrapped = ModifyAckDeadlineRequest.wrap(request)
            self._client.modify_ack_deadline(request=wrapped, retry=None, timeout=self._timing.pubsub_call)

        self._in_requests("extend leases on", lease, ack_ids)

    def _in_requests(self, action: str, call: Callable[[Sequence[str]], None], ack_ids: list[str]) -> None:
        """With exactly-once delivery, one expired id makes its request fail. The later requests are still sent."""
        refusal = None
        for chunk in chunks(ack_ids, _MAX_ACK_IDS):
            try:
                with self._explained(action):
                    call(chunk)
            except Refused as error:
                refusal = error
        if refusal:
            raise refusal

    def _pull(self, wait: bool) -> Any:
        request = {"subscription": self.path, "max_messages": self._max_messages, "return_immediately": not wait}
        timeout = self._timing.pubsub_pull if wait else self._timing.pubsub_call
        return self._client.pull(request=request, retry=None, timeout=timeout)

    def _explained(self, action: str) -> AbstractContextManager[None]:
        return explained(action, self.path, "roles/pubsub.subscriber")


def _message_of(raw: Any) -> Message:
    attributes, published = raw.attributes, raw.publish_time
    return Message(
        raw.data,
        {name: attributes[name] for name in attributes} or None,
        datetime.fromtimestamp(published.seconds + published.nanos / 1e9, UTC),
    )
