"""Send events to the topic, with their type as an attribute and their ordering key."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from google.pubsub_v1 import PublishRequest

from models.events.attributes import JSON_STARTS
from models.events.message import Message
from models.events.parsing import Parser
from tasks.pubsub.client import PubSub, explained, retrying

MAX_REQUEST_MESSAGES = 1000
MAX_DATA_BYTES = 9_500_000  # A request holds 10 MB, which leaves room for the largest set of attributes.
_MESSAGE_OVERHEAD_BYTES = 2100  # At most: an ordering key, a type or a row's fault, and their framing.
_PARALLEL_KEYS = 8

_Outgoing = dict[str, Any]  # The fields of a PubsubMessage.


def publish(pubsub: PubSub, parser: Parser, messages: Iterable[Message]) -> None:
    """Return once Pub/Sub has them all, each ordering key's in the order given.

    An invalid message goes too, with no key, so that the bridge rejects and keeps it. One that is too large for
    Pub/Sub is cut to fit, which leaves it too large for the journal.
    """
    by_key: defaultdict[str, list[_Outgoing]] = defaultdict(list)
    for message in messages:
        event_type, key = parser.route(message.data, message.attributes) or ("", "")
        typed = {"event_type": event_type} if event_type and not event_type.startswith(JSON_STARTS) else {}
        attributes = {**(message.attributes or {}), **typed}
        by_key[key].append({"data": message.data[:MAX_DATA_BYTES], "attributes": attributes, "ordering_key": key})

    # All messages of a request must share their ordering key, so only different keys can go side by side.
    def send_in_order(outgoing: list[_Outgoing]) -> None:
        for request in _requests(outgoing):
            send(pubsub, pubsub.topic, request)

    with ThreadPoolExecutor(_PARALLEL_KEYS) as pool:
        list(pool.map(send_in_order, by_key.values()))


def _requests(outgoing: list[_Outgoing]) -> Iterator[list[_Outgoing]]:
    request: list[_Outgoing] = []
    room = MAX_DATA_BYTES
    for message in outgoing:
        size = len(message["data"]) + _MESSAGE_OVERHEAD_BYTES
        if request and (size > room or len(request) == MAX_REQUEST_MESSAGES):
            yield request
            request, room = [], MAX_DATA_BYTES
        request.append(message)
        room -= size
    yield request


def send(pubsub: PubSub, topic: str, messages: list[_Outgoing], options: dict[str, Any] | None = None) -> None:
    """One request, built as plain protobuf, which is many times faster than through the client's wrappers."""
    request = PublishRequest.wrap(PublishRequest.pb()(topic=topic, messages=messages))
    with explained("publish to", topic, "roles/pubsub.publisher"):
        pubsub.publisher.publish(request=request, **(options or retrying(pubsub.timing)))
