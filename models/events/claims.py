"""Identifying the event that a rejected message was meant to be, as far as it can be read."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from models.events.documents import as_object, exact_value_of, fields_of, text_of
from models.events.envelope import RESERVED, Count
from models.events.keys import ordering_key_in
from models.events.message import Message
from models.events.parsing import NO_CLOCK, Parser
from models.events.sources import source_of
from models.events.times import instant_in
from models.events.unwrapping import Unwrapped
from models.events.values import if_valid, read_count, read_id


class Claim(NamedTuple):
    """The ids found in a rejected message. None can be personal, so redaction never changes them."""

    ordering_key: str | None = None
    event_id: str | None = None
    aggregate_id: str | None = None
    aggregate_version: Count | None = None


class _Read(NamedTuple):
    event_type: str = ""
    ordering_key: str | None = None
    fields: Mapping[str, Any] = {}


def claim_of(parser: Parser, message: Message) -> Claim:
    """A correction claims no aggregate version, because it fills no gap."""
    event_type, key, fields = _read(parser, message)
    event_id, aggregate_id = (if_valid(read_id, fields.get(name)) for name in ("event_id", "aggregate_id"))
    if event_type.startswith(RESERVED):
        return Claim(key, event_id)
    return Claim(key, event_id, aggregate_id, if_valid(read_count, fields.get("aggregate_version")))


def is_resend_of(parser: Parser, accepted: Message, rejected: Message) -> bool:
    """Whether `accepted` is a corrected resend of `rejected`, given that they share an id and a person.

    Another source, or a user who was merged into this one, may have used the id for a different event.
    """
    new, old = _read(parser, accepted), _read(parser, rejected)
    if source_of(accepted) != source_of(rejected) or old.event_type not in ("", new.event_type):
        return False
    times = {if_valid(instant_in, one.fields.get("occurred_at")) for one in (new, old)}
    return new.ordering_key == old.ordering_key or (len(times) == 1 and None not in times)


def _read(parser: Parser, message: Message) -> _Read:
    """Read what can be read. A message with several events gives nothing, since no single event replaces it."""
    batch = parser.parse_all([message], NO_CLOCK)
    if len(batch.valid) + len(batch.invalid) != 1:
        return _Read()
    if batch.valid:
        return _Read(batch.valid[0].event_type, batch.valid[0].ordering_key, fields_of(batch.valid[0].text))
    with suppress(Exception):  # The message was rejected, so reading it may raise anything.
        document = as_object(exact_value_of(text_of(batch.invalid[0].as_read or message.data)))
        sent = Unwrapped(document, message.attributes or {}, parser.types)
        event_type = sent.event_type or ""
        event_class = None if event_type.startswith(RESERVED) else parser.codec.classes.get(event_type)
        return _Read(event_type, if_valid(ordering_key_in, sent.fields, event_class), sent.fields)
    return _Read()
