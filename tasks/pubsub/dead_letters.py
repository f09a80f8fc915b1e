"""Copy dead letters to the dead-letter topic. A letter is marked only once Pub/Sub has it, so it may go twice."""

import json
import logging
from itertools import islice
from time import monotonic
from typing import Any

from tasks.pubsub.client import PubSub, Refused
from tasks.pubsub.extension import PUBLISH_DEAD_LETTERS, unpublished
from tasks.pubsub.publishing import send
from tasks.pubsub.settings import PubSubSettings
from tasks.runtime.service import Service

log = logging.getLogger(__name__)

MAX_ATTRIBUTES, MAX_NAME_BYTES, MAX_VALUE_BYTES = 100, 256, 1024
_PREFIX = "dead_letter_"
_LETTERS_AT_A_TIME = 8  # This many of the largest events, with the most attributes, fit in one request.
_CALL_SECONDS = 5.0  # There is no retry: beat sends the task again, and the worker is free meanwhile.

_PUBLISHED = "UPDATE projection_engine.dead_letters SET published = true WHERE id = ANY(%s::bigint[])"

_Letter = dict[str, Any]


def publish_dead_letters(service: Service) -> int:
    """For one slice of time, and in one process at a time, so that a Pub/Sub that hangs cannot take every worker."""
    published, slice_ends = 0, monotonic() + service.timing.task_slice
    with PubSub(service.settings_as(PubSubSettings)) as pubsub:
        while count := _publish_next(service, pubsub):
            published += count
            if monotonic() > slice_ends:
                service.wake([PUBLISH_DEAD_LETTERS])
                break
    return published


def _publish_next(service: Service, pubsub: PubSub) -> int:
    with service.exclusively("publish dead letters") as alone:
        if not alone or not (letters := unpublished(alone, _LETTERS_AT_A_TIME)):
            return 0
        try:
            _send(pubsub, [_message(letter) for letter in letters])
        except Refused:
            for letter in letters:
                _send_alone(pubsub, letter)
                alone.database.run(_PUBLISHED, [[letter["id"]]])
        else:
            alone.database.run(_PUBLISHED, [[letter["id"] for letter in letters]])
        return len(letters)


def _send_alone(pubsub: PubSub, letter: _Letter) -> None:
    """If the topic also refuses the short stand-in message, the topic is at fault, and the letter waits."""
    try:
        _send(pubsub, [_message(letter)])
    except Refused as refusal:
        _send(pubsub, [{"attributes": _about(letter) | {f"{_PREFIX}refused": _cut(str(refusal))}}])
        log.warning("dead letter %d went to the topic without its event: %r", letter["id"], str(refusal))


def _send(pubsub: PubSub, messages: list[dict[str, Any]]) -> None:
    send(pubsub, pubsub.dead_letter_topic, messages, {"retry": None, "timeout": _CALL_SECONDS})


def _message(letter: _Letter) -> dict[str, Any]:
    about = _about(letter)
    type_first = sorted(
        json.loads(letter["attributes"] or "{}").items(), key=lambda attribute: attribute[0] != "event_type"
    )
    original = ((name, _cut(value)) for name, value in type_first if _may_be_sent(name))
    return {"data": bytes(letter["data"]), "attributes": dict(islice(original, MAX_ATTRIBUTES - len(about))) | about}


def _about(letter: _Letter) -> dict[str, str]:
    about = {"id": letter["id"], "projector": letter["projector"], "reason": letter["error"]}
    return {_PREFIX + name: _cut(str(value)) for name, value in about.items() if value is not None}


def _may_be_sent(name: str) -> bool:
    """Pub/Sub adds attributes that a publisher may not send, and a message may have been a dead letter before."""
    return 0 < len(name.encode()) <= MAX_NAME_BYTES and not name.lower().startswith(("goog", _PREFIX))


def _cut(value: str) -> str:
    return value.encode()[:MAX_VALUE_BYTES].decode(errors="ignore")
