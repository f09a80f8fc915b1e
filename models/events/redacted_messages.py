"""Redacting fields from an original message's bytes and attributes, whatever its format and even if it is invalid."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from models.errors import Invalid
from models.events import cells, times
from models.events.attributes import as_attribute, values_of
from models.events.calendar import ZONE_NAMES
from models.events.codec import Codec, upcaster_of
from models.events.corrections import AMENDED
from models.events.documents import as_object, encoded, exact_value_of, text_of
from models.events.message import Message
from models.events.names import folded
from models.events.parsed import ALREADY_READ
from models.events.parsing import NO_CLOCK, Parser
from models.events.personal import Personal, personal_names
from models.events.redaction import REDACTED, IdentifyingField, identifying, leaves, marked, pruned, without
from models.events.sources import SOURCE_ATTRIBUTE, source_of
from models.events.unwrapping import Unwrapped

_SHORTEST_SOUGHT = 4  # A shorter value can be part of an attribute by chance.
_OF_THE_ENVELOPE = {"eventtype", "type", "id", "eventid", "time", "occurredat", "source", "specversion"}


class Cleaned(NamedTuple):
    message: Message
    values: list[Any]  # What was removed, as far as that is known.


def event_without(
    codec: Codec, event_type: str, text: str, message: Message, names: Collection[str], *, surely: bool = False
) -> Cleaned | None:
    """Redact an event and its original message. Returns None if neither has the fields.

    The plain form replaces the original, since a reader may have taken a field from any part of it. With `surely`, an
    original that is not JSON is assumed to hold the fields.
    """
    fields, values = without(codec, event_type, text, names)
    is_rewritten, in_original = message.data != text.encode(), list[Any]()
    is_hidden = is_rewritten and _pruned(message.data, names, in_original) is None
    attributes = _attributes(message.attributes or {}, names, values := values + in_original)
    if not (
        values or attributes != (message.attributes or {}) or (is_hidden and (surely or _mentions(message.data, names)))
    ):
        return None
    if is_rewritten:
        fields["event_type"] = event_type
        attributes = {name: one for name, one in attributes.items() if name != cells.ROW} | {ALREADY_READ: "true"}
    cleaned = Message(encoded(marked(event_type, fields, names)), attributes or None)
    if (source := source_of(message)) and source != source_of(cleaned):
        cleaned.attributes = attributes | {SOURCE_ATTRIBUTE: as_attribute(source)}
    return Cleaned(cleaned, values)


class RedactableMessage:
    """The message of a dead letter or a rejection, with whatever can be read from it."""

    def __init__(self, parser: Parser, message: Message, stored_as: str | None = None) -> None:
        """Pass `stored_as`, an event type, if the message is already in the plain form."""
        self._parser, self._message, self._as_read = parser, message, b""
        self._event = None if stored_as is None else (stored_as, message.data.decode(errors="replace"))
        if stored_as is None:
            batch = parser.parse_all([message], NO_CLOCK)
            if len(batch.valid) == 1 and not batch.invalid:
                self._event = batch.valid[0].event_type, batch.valid[0].text
            else:
                texts = [*(one.as_read for one in batch.invalid), *(one.text.encode() for one in batch.valid)]
                self._as_read = b"".join(texts)

    @cached_property
    def fields(self) -> dict[str, Any]:
        """The fields by their plain names, or {} if unreadable. For an amendment, those of its inner event."""
        with suppress(Invalid):
            if self._event:
                found = as_object(exact_value_of(self._event[1])) | {"event_type": self._event[0]}
            else:
                attributes = self._message.attributes or {}
                typed = {name: one for name, one in values_of(attributes).items() if name == "event_type"}
                sent = as_object(exact_value_of(text_of(self._as_read or self._message.data)))
                found = Unwrapped(sent if self._as_read else sent | typed, attributes, self._parser.types).fields
            if found["event_type"] == AMENDED:
                return Unwrapped(as_object(found.get("event")), {}, self._parser.types).fields
            return found
        return {}

    @property
    def event_type(self) -> str | None:
        return self.fields.get("event_type")

    def envelope(self, name: str) -> Any:
        return self.fields.get(self._parser.types.fields(self.event_type).envelope[name])

    @property
    def occurred_at(self) -> datetime | None:
        with suppress(Invalid):
            return times.instant_in(self.envelope("occurred_at"))
        return None

    @property
    def timezone(self) -> str | None:
        """The message's zone, or None if it names no zone that exists."""
        zone = times.zone_in(str(self.envelope("timezone")))
        return zone if zone in ZONE_NAMES else None

    def is_identified_by(self, names: Collection[str]) -> bool:
        own = identifying(self._parser.codec, self.event_type, self.fields)
        return not set(map(folded, own)).isdisjoint(map(folded, names))

    @property
    def _classes(self) -> list[Any]:
        """The message's event class, or every class if its type is unknown."""
        return [one for name, one in self._parser.codec.classes.items() if self.event_type in (None, name)]

    @property
    def personal(self) -> list[tuple[str, Personal]]:
        return [pair for one in self._classes for pair in personal_names(one).items()]

    def without(self, names: Collection[str]) -> Cleaned | None:
        """Redact the fields, or return None if there are none. If they cannot be located, all the data is dropped."""
        message, values = self._message, list[Any]()
        if not names or not (message.data or message.attributes):
            return None
        if self._event:
            try:
                return event_without(self._parser.codec, *self._event, message, names)
            except IdentifyingField:
                return None
            except Invalid:
                pass
        declared = self._parser.types.fields(self.event_type).by_spelling.keys() & map(folded, names)
        may_be_renamed = declared and any(map(upcaster_of, self._classes))
        data = _pruned(message.data, names, values)
        if data is None and message.data.lstrip().startswith(b"{") and not _mentions(message.data, names):
            data = message.data
        if data is None or may_be_renamed or _mentions(self._as_read, names):
            was = self.envelope("event_id") or self.fields.get("was")  # Kept so that an operator can find the message.
            data = encoded({REDACTED: sorted(names), "was": was if isinstance(was, str) else None})
        attributes = _attributes(message.attributes or {}, names, values)
        is_same = (data, attributes) == (message.data, message.attributes or {})
        return None if is_same else Cleaned(Message(data, attributes or None), values)


def _pruned(data: bytes, names: Collection[str], values: list[Any]) -> bytes | None:
    """The JSON object without these fields, whose values are added to `values`. None if the data is no object."""
    with suppress(Invalid):
        before = len(values)
        left = pruned(as_object(exact_value_of(text_of(data))), set(map(folded, names)), values)
        return encoded(left) if len(values) > before else data
    return None


def _mentions(data: bytes, names: Collection[str]) -> bool:
    text = folded(data.decode(errors="replace"))
    return any(folded(name) in text for name in names)


def _attributes(sent: Mapping[str, str], names: Collection[str], values: Sequence[Any]) -> dict[str, str]:
    """Drop the attributes that have one of the names, or that contain one of the values."""
    spellings = {prefix + folded(name) for name in names for prefix in ("", "ce")}
    sought = [one for one in map(str, leaves(values)) if len(one) >= _SHORTEST_SOUGHT]
    left: dict[str, str] = pruned(dict(sent), spellings, [])
    return {
        name: text
        for name, text in left.items()
        if name.startswith("projections_")
        or folded(name).removeprefix("ce") in _OF_THE_ENVELOPE
        or not any(one in text for one in sought)
    }
