"""From a message's bytes to its type, its ordering key and its event."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Any

import msgspec

from models.documents import fields_of, text_of
from models.errors import BadDeclaration, Invalid
from models.event import Event, Id, Instant
from models.fields import reader
from models.keys import PREFIXES
from models.learning import LEARNING_EVENTS
from models.message import Message

_KEYED_BY = {event_class.__name__: field for event_class, field in LEARNING_EVENTS.items()}
_MANY_DECIMALS = re.compile(r"\.[0-9]{7}")
_read_id = reader(Id)


class Decoder:
    """Reads one event type. The usual spelling takes one msgspec call; any other is read field by field."""

    def __init__(self, event_class: type[Event]) -> None:
        fields = msgspec.structs.fields(event_class)
        times = "|".join(re.escape(field.encode_name) for field in fields if field.type in (Instant, Instant | None))
        self._class = event_class
        try:
            self._usual = msgspec.json.Decoder(event_class).decode
        except TypeError as error:
            raise BadDeclaration(f"the event type {event_class.__name__} cannot be read from JSON: {error}") from None
        self.readers = [(field, reader(field.type)) for field in fields]
        self._past_microseconds = re.compile(rf'("(?:{times})"\s*:\s*"[^"]{{19}}\.[0-9]{{6}})[0-9]+')

    def __call__(self, text: str) -> Event:
        # An escape can hide a NUL, or a time from the pattern that stops msgspec from rounding nanoseconds up.
        if "\\" not in text or not re.search(r"\\u00[0-7]", text):
            try:
                return self._usual(self._past_microseconds.sub(r"\1", text) if _MANY_DECIMALS.search(text) else text)
            except Exception:  # Reading it field by field finds the reason.
                pass
        return self.from_fields(fields_of(text))

    def from_fields(self, sent: Mapping[str, Any]) -> Event:
        values = {}
        for field, read in self.readers:
            if field.encode_name in sent:
                try:
                    values[field.name] = read(sent[field.encode_name])
                except Invalid as invalid:
                    raise Invalid(f"{field.encode_name} {invalid}") from None
            elif field.required:
                raise Invalid(f"{field.encode_name} is missing")
        try:
            return self._class(**values)
        except Exception as error:  # From the class's own __post_init__.
            meant = isinstance(error, TypeError | ValueError)
            reason = str(error) if meant else f"{self._class.__name__} raised {error!r}"
            raise Invalid(reason[:1000].replace("\0", "\\x00").encode(errors="backslashreplace").decode()) from None


decoder_of = cache(Decoder)


class Parsed(msgspec.Struct, gc=False):
    message: Message
    text: str
    event_type: str
    ordering_key: str
    event: Event


class _Typed(msgspec.Struct, gc=False):
    event_type: str


class Parser:
    """Reads the declared event types in full, and the envelope of any other."""

    def __init__(self, event_classes: Iterable[type[Event]] = LEARNING_EVENTS) -> None:
        self._decoders = {event_class.__name__: decoder_of(event_class) for event_class in event_classes}
        self._typed = msgspec.json.Decoder(_Typed).decode

    def parse(self, message: Message, received_at: datetime) -> Parsed:
        text = text_of(message.data)
        event_type = self.type_of(text, message.attributes)
        event = self.decode(event_type, text)
        event.check(received_at)
        field = _KEYED_BY.get(event_type)
        key = PREFIXES[field] + getattr(event, field) if field else _ordering_key(event_type, fields_of(text))
        return Parsed(message, text, event_type, key, event)

    def decode(self, event_type: str, text: str) -> Event:
        return (self._decoders.get(event_type) or decoder_of(Event))(text)

    def type_of(self, text: str, attributes: Mapping[str, str] | None = None) -> str:
        sent: Any = attributes.get("event_type") if attributes else None
        if sent is None:
            try:
                sent = self._typed(text).event_type
            except msgspec.DecodeError:
                sent = fields_of(text).get("event_type")
        if type(sent) is str and sent in self._decoders:
            return sent
        if sent is None:
            raise Invalid("event_type is missing")
        try:
            return str(_read_id(sent))
        except Invalid as invalid:
            raise Invalid(f"event_type {invalid}") from None


def _ordering_key(event_type: str, fields: Mapping[str, Any]) -> str:
    """The key does not depend on which projectors are loaded, so one written later finds its events in place."""
    for field in (_KEYED_BY[event_type],) if event_type in _KEYED_BY else PREFIXES:
        with suppress(Invalid):
            return PREFIXES[field] + str(_read_id(fields.get(field)))
    raise Invalid("the message has no id to order it by")


_BUILT_IN = Parser()


def route(data: bytes) -> tuple[str, str] | None:
    """The type and ordering key to publish a message with, if it has them. The rest of it may be invalid."""
    try:
        text = text_of(data)
        event_type = _BUILT_IN.type_of(text)
        return event_type, _ordering_key(event_type, fields_of(text))
    except Invalid:
        return None
