"""Which event a rejected message was meant to be, as far as that can be made out."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from models.errors import Invalid
from models.events.documents import as_object, exact_value_of, text_of
from models.events.envelope import RESERVED, Count
from models.events.keys import ordering_key_in
from models.events.message import Message
from models.events.parsing import NO_CLOCK, Parser
from models.events.unwrapping import Unwrapped
from models.events.values import read_count, read_id

T = TypeVar("T")


class Claim(NamedTuple):
    """None of these can be a personal field, so a redaction leaves them as they are."""

    ordering_key: str | None = None
    event_id: str | None = None
    aggregate_id: str | None = None
    aggregate_version: Count | None = None


def claim_of(parser: Parser, message: Message) -> Claim:
    """A message that holds several events claims nothing, since no one event makes up for it."""
    batch = parser.parse_all([message], NO_CLOCK)
    if len(batch.valid) + len(batch.invalid) != 1:
        return Claim()
    if batch.valid:
        one, event = batch.valid[0], batch.valid[0].event
        return _claim(one.event_type, one.ordering_key, event.event_id, event.aggregate_id, event.aggregate_version)
    with suppress(Exception):  # Reading it has failed once, perhaps unexpectedly.
        return _of_invalid(parser, batch.invalid[0].as_read or message.data, message)
    return Claim()


def _of_invalid(parser: Parser, data: bytes, message: Message) -> Claim:
    sent = Unwrapped(as_object(exact_value_of(text_of(data))), message.attributes or {}, parser.types)
    fields, event_type = sent.fields, sent.event_type or ""
    event_class = None if event_type.startswith(RESERVED) else parser.codec.classes.get(event_type)
    key = _if_valid(ordering_key_in, fields, event_class)
    event_id, aggregate_id = (_if_valid(read_id, fields.get(name)) for name in ("event_id", "aggregate_id"))
    return _claim(event_type, key, event_id, aggregate_id, _if_valid(read_count, fields.get("aggregate_version")))


def _claim(event_type: str, key: str | None, event_id: str | None, aggregate: str | None, version: int | None) -> Claim:
    """A correction fills no gap."""
    return Claim(key, event_id) if event_type.startswith(RESERVED) else Claim(key, event_id, aggregate, version)


def _if_valid(read: Callable[..., T], *arguments: Any) -> T | None:
    with suppress(Invalid):
        return read(*arguments)
    return None
