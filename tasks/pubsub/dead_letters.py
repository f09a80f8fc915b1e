"""Copy dead letters to the dead-letter topic, at least once: each is marked only after Pub/Sub has accepted it."""

import logging
from collections.abc import Sequence
from itertools import islice
from typing import Any

from models.events.message import Message
from models.events.redacted_messages import RedactableMessage
from tasks.journal.selection import message_in
from tasks.outbox.policy import Halve
from tasks.projection import sink_letters
from tasks.pubsub.client import PubSub, Refused
from tasks.pubsub.publishing import send
from tasks.pubsub.settings import PubSubSettings
from tasks.runtime.registry import Registry
from tasks.runtime.service import Service

log = logging.getLogger(__name__)

MAX_ATTRIBUTES, MAX_NAME_BYTES, MAX_VALUE_BYTES = 100, 256, 1024
_PREFIX = "dead_letter_"
_CALL_SECONDS = 5.0  # There is no retry: the outbox backs off, and the worker is free meanwhile.

_Letter = dict[str, Any]


def publish(service: Service, letters: Sequence[_Letter]) -> None:
    """Publish the letters. One that Pub/Sub refuses goes without its data; if that fails too, the letter waits."""
    with PubSub(service.settings_as(PubSubSettings)) as pubsub:
        try:
            _send(pubsub, [_message(service, letter) for letter in letters])
        except Refused as refusal:
            if len(letters) > 1:
                raise Halve(str(refusal)) from None
            _send(pubsub, [{"attributes": _about(letters[0]) | {f"{_PREFIX}refused": _cut(str(refusal))}}])
            log.warning("dead letter %d went to the topic without its event: %r", letters[0]["id"], str(refusal))
    sink_letters.mark_published(service.database, [letter["id"] for letter in letters])


def _send(pubsub: PubSub, messages: list[dict[str, Any]]) -> None:
    send(pubsub, pubsub.dead_letter_topic, messages, {"retry": None, "timeout": _CALL_SECONDS})


def _message(service: Service, letter: _Letter) -> dict[str, Any]:
    about, message = _about(letter), _without_personal(service.registry, letter)
    type_first = sorted((message.attributes or {}).items(), key=lambda attribute: attribute[0] != "event_type")
    original = ((name, _cut(value)) for name, value in type_first if _may_be_sent(name))
    return {"data": message.data, "attributes": dict(islice(original, MAX_ATTRIBUTES - len(about))) | about}


def _without_personal(registry: Registry, letter: _Letter) -> Message:
    """Redact the letter. A reaction's message can hold personal values under any name, so its data is dropped."""
    message, position = message_in(letter["data"], letter["attributes"]), letter["position"]
    if letter["projector"] and position is None:
        maker = registry.reactions.get(letter["projector"]) or registry.derived.get(letter["projector"])
        return Message(b"") if any(one.personal for one in ([maker.source] if maker else registry.tables)) else message
    kept = RedactableMessage(registry.parser, message, letter["event_type"] if position else None)
    return cleaned.message if (cleaned := kept.without([name for name, _ in kept.personal])) else message


def _about(letter: _Letter) -> dict[str, str]:
    about = {"id": letter["id"], "projector": letter["projector"], "reason": letter["error"]}
    return {_PREFIX + name: _cut(str(value)) for name, value in about.items() if value is not None}


def _may_be_sent(name: str) -> bool:
    """Exclude the attributes that Pub/Sub reserves, and our own in case the message was a dead letter before."""
    return 0 < len(name.encode()) <= MAX_NAME_BYTES and not name.lower().startswith(("goog", _PREFIX))


def _cut(value: str) -> str:
    return value.encode()[:MAX_VALUE_BYTES].decode(errors="ignore")
