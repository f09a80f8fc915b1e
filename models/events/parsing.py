"""From messages to valid plain events, each with its type and ordering key. This runs once, at the append."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from typing import Any

import msgspec
from msgspec.structs import replace

from models.errors import Invalid, storable
from models.events import cells, correction_keys, devices, notices
from models.events.attributes import checked, context_in, values_of
from models.events.calendar import Calendar
from models.events.codec import Codec, as_invalid, personal_values, upcaster_of
from models.events.concealing import conceal
from models.events.corrections import CORRECTIONS, ERASED, INACTIVE, Amended, Merged, Voided
from models.events.documents import (
    MAX_MESSAGE_BYTES,
    TOO_LARGE,
    as_object,
    encoded,
    exact_value_of,
    fields_of,
    text_of,
)
from models.events.envelope import RESERVED, Event
from models.events.keys import is_placeholder, ordering_key_in, ordering_key_of, user_of
from models.events.masking import masked, parts_in
from models.events.message import Message, Rejection
from models.events.names import Types, type_in
from models.events.notices import Notice
from models.events.owners import FALLBACK_PREFIXES, Owners
from models.events.parsed import ALREADY_READ, VERBATIM, Parsed, ParsedBatch
from models.events.personal import personal_fields
from models.events.readers import Reader, carried_by
from models.events.shapes import shape_of
from models.events.spelling import Respelling, is_a_time, plain_name
from models.events.unwrapping import MAX_WRAPPERS, Unwrapped

NO_CLOCK = datetime(9000, 1, 1, tzinfo=UTC)  # As the time of arrival, it makes no event too far in the future.
UNEXPECTED = "reading the message failed unexpectedly"
_AMENDING = {ALREADY_READ: "as an amendment"}
_NOTICED_AHEAD = timedelta(hours=1)
_LONGEST_SHAPE = 8192  # Characters in the names of a remembered shape.
_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


class Parser:
    def __init__(
        self,
        event_classes: Collection[type[Event]],
        readers: Sequence[Reader[Any]] = (),
        prefixes: Iterable[str] = (),
        calendar: Calendar | None = None,
    ) -> None:
        self.codec = Codec({*event_classes, *CORRECTIONS})
        self.types = Types(self.codec.classes, prefixes)
        self.owners, self.open_types = Owners(self.types), devices.open_types(self.codec.classes)
        self._readers, self._calendar = readers, calendar or Calendar()
        self.has_personal = any(map(personal_fields, self.codec.classes.values()))
        self._shape = lru_cache(maxsize=1024)(partial(shape_of, self.types))

    def parse_all(self, messages: Iterable[Message], received_at: datetime) -> ParsedBatch:
        batch = ParsedBatch(received_at)
        for message in messages:
            self._add(batch, message)
        for rejection in batch.invalid:
            rejection.other_users = self.owners.of_invalid(rejection.message)
            if cells.ROW in (rejection.message.attributes or ()):
                rejection.reason = cells.with_csv_advice(rejection.reason)
        soon = received_at + _NOTICED_AHEAD
        for parsed in [parsed for parsed in batch.valid if parsed.event.occurred_at > soon]:
            parsed.notices += (notices.AHEAD,)
        keys = {parsed.ordering_key for parsed in batch.valid}
        if vague := {key for key in keys if (user_id := user_of(key)) and is_placeholder(user_id)}:
            for parsed in [parsed for parsed in batch.valid if parsed.ordering_key in vague]:
                parsed.notices += (notices.PLACEHOLDER,)
        return batch

    def parse(self, message: Message, received_at: datetime = NO_CLOCK) -> Parsed:
        """Parse a message that must hold exactly one event, or raise `Invalid`."""
        batch = self.parse_all([message], received_at)
        if batch.invalid:
            raise Invalid(batch.invalid[0].reason)
        if len(batch.valid) != 1:
            raise Invalid(f"the message holds {len(batch.valid)} events")
        return batch.valid[0]

    def named_key(self, event_type: str, text: str) -> str | None:
        """The key that a stored event was sent with, ignoring later merges. None if the event cannot be read."""
        with suppress(Invalid):
            event = self.codec.decode(event_type, text)
            if isinstance(event, Voided):
                return correction_keys.of_void(event, fields_of(text), self.codec.classes.values())
            if isinstance(event, Amended):
                inner = encoded(exact_value_of(text)["event"]).decode()
                return self.named_key(type_in(event.event.get("event_type")), inner)
            return ordering_key_in(fields_of(text)) if type(event) is Event else ordering_key_of(event)
        with suppress(Invalid):  # The current class refuses the event, but its key field may still be readable.
            if not event_type.startswith(RESERVED):
                return ordering_key_in(fields_of(text), self.codec.classes.get(event_type))
        return None

    def stray_user(self, parsed: Parsed) -> str | None:
        """The user of an event that has a fallback key, such as an undeclared type whose `user_id` is nested."""
        if not parsed.ordering_key.startswith(FALLBACK_PREFIXES):
            return None
        return self.owners.of_event(parsed.event_type, parsed.text, parsed.message.attributes)

    def closed_type(self, parsed: Parsed) -> str | None:
        """The event's type, or an amendment's inner type, if devices may not send it. Otherwise None."""
        sent = parsed.amended_type if parsed.target_id else parsed.event_type
        return None if sent in self.open_types else sent

    def route(self, data: bytes, attributes: Mapping[str, str] | None = None) -> tuple[str, str] | None:
        """The type and ordering key to publish a message with, if they can be read. The rest may be invalid."""
        with suppress(Invalid):
            parsed = self.parse(Message(data, attributes))
            return parsed.event_type, parsed.ordering_key
        with suppress(Invalid):
            if (sent := Unwrapped(fields_of(text_of(data)), {}, self.types)).event_type:
                return sent.event_type, ordering_key_in(sent.fields, self.codec.classes.get(sent.event_type))
        return None

    def _add(self, batch: ParsedBatch, message: Message, depth: int = 0) -> None:
        try:
            attributes = message.attributes
            if attributes and cells.FAULT in attributes:
                raise Invalid(storable(attributes[cells.FAULT][:1000]))
            unread = not attributes or ALREADY_READ not in attributes
            if self._readers and unread and self._add_with_readers(batch, message):
                return
            text, attribute = text_of(message.data), attributes.get("event_type") if attributes and unread else None
            if attributes and not unread and attributes[ALREADY_READ] == VERBATIM:
                event_type = type_in((fields := fields_of(text)).get("event_type"))
                return batch.valid.append(self._checked(message, text, event_type, fields, (), batch.received_at))
            if parsed := self._quickly(message, text, attribute, batch.received_at):
                return batch.valid.append(parsed)
            values = values_of(attributes) if attributes else {}
            if not text and "specversion" in (context := context_in(values)):  # A CloudEvent's data is optional.
                document = {name: checked(name, context[name]) for name in sorted(context)}
            else:
                document = exact_value_of(text)
            # Never open a carrier in a device's message, because the messages inside would lack the device mark.
            if depth < MAX_WRAPPERS and not devices.mark_in(attributes) and (carried := carried_by(document)):
                for data, own in carried:
                    self._add(
                        batch, replace(message, data=data, attributes=attributes if own is None else own), depth + 1
                    )
                return
            sent_type = attribute and checked("event_type", values["event_type"])
            document = as_object(document) | ({} if sent_type is None else {"event_type": sent_type})
            batch.valid.append(self._in_any_form(message, text, document, batch.received_at))
        except Invalid as reason:
            batch.invalid.append(Rejection(message, str(reason)))
        except Exception as error:  # Raising would fail the whole batch again at every redelivery.
            cause = masked(ascii(error)[:1000], self._may_be_personal(message))
            batch.invalid.append(Rejection(message, f"{UNEXPECTED}: {cause}"[:1000]))

    def _may_be_personal(self, message: Message) -> list[Any]:
        """All the message's values, since any may be personal until its type is known."""
        if not self.has_personal:
            return []
        contents = message.data
        with suppress(Invalid):
            contents = exact_value_of(text_of(message.data))
        return list(parts_in([contents, message.attributes], keys=False))

    def _add_with_readers(self, batch: ParsedBatch, message: Message) -> bool:
        """Run the readers, and return False if all of them pass.

        If a reader returns several events, none keeps the original message, because it may hold other users' events.
        """
        if len(message.data) > MAX_MESSAGE_BYTES:
            raise Invalid(TOO_LARGE)
        results = (one.events_in(message.data, message.attributes) for one in self._readers)
        try:
            if (events := next((result for result in results if result is not None), None)) is None:
                return False
        except Invalid as invalid:
            conceal(invalid, self._may_be_personal(message))
            raise
        if not events:
            batch.dropped += 1
        reasons, marked = [], {**(message.attributes or {}), ALREADY_READ: "true"}
        for number, data in enumerate(events, 1):
            source = message if len(events) == 1 else replace(message, data=data, attributes=marked)
            try:
                text = text_of(data)
                parsed = self._quickly(source, text, None, batch.received_at)
                parsed = parsed or self._in_any_form(source, text, exact_value_of(text), batch.received_at)
            except Invalid as reason:
                reasons.append(f"event {number} of {len(events)}: {reason}" if len(events) > 1 else str(reason))
            else:
                parsed.rewritten |= data != source.data
                batch.valid.append(parsed)
        if reasons:
            more = f"; and {len(reasons) - 1} more" if len(reasons) > 1 else ""
            batch.invalid.append(Rejection(message, reasons[0] + more, b"".join(events)))
        return True

    def _plain(self, message: Message, text: str, attribute: str | None, received_at: datetime) -> Parsed | None:
        """The fast path. Returns None unless the message is a valid event that is certainly in the plain form."""
        try:
            sent = _decode_object(text)
            event_type = sent.get("event_type") if attribute is None else attribute
            if type(event_type) is not str:
                return None
            if len(text) > _LONGEST_SHAPE and sum(map(len, sent)) + len(event_type) > _LONGEST_SHAPE:
                return None
            if not (shape := self._shape(event_type, *sent)).plain or (shape.optional_times and '"0001-' in text):
                return None
            for name, names in shape.named:
                if (value := sent[name]) is not None and (
                    type(value) is not str or plain_name(value, names, name) != value
                ):
                    return None
            if sent.get("user_id") is None and event_type not in self.codec.classes:
                return None
            return self._checked(message, text, event_type, sent, shape.notices, received_at)
        except (msgspec.DecodeError, Invalid):
            return None

    def _quickly(self, message: Message, text: str, attribute: str | None, received_at: datetime) -> Parsed | None:
        """Try the fast path, after converting the cells if the message is a CSV row."""
        if not message.attributes or cells.ROW not in message.attributes:
            return self._plain(message, text, attribute, received_at)
        with suppress(Invalid):
            sent = as_object(exact_value_of(text))
            plain = cells.typed(self.types.fields(str(attribute or sent.get("event_type"))), sent, message.attributes)
            if parsed := self._plain(
                message, text if plain == sent else text_of(encoded(plain)), attribute, received_at
            ):
                parsed.rewritten = parsed.text is not text
            return parsed
        return None

    def _in_any_form(self, message: Message, text: str, document: dict[str, Any], received_at: datetime) -> Parsed:
        sent = Unwrapped(document, message.attributes or {}, self.types)
        if (event_type := sent.event_type) is None:
            raise Invalid("event_type is missing")
        declared, event_class = self.types.fields(event_type), self.codec.classes.get(event_type)
        upcast = upcaster_of(event_class) if event_class else None

        def respelled(names: Collection[str]) -> Parsed:
            spelling = Respelling(self._calendar)
            plain = spelling.event(declared, sent.fields, names)
            plain_text = text if text and plain == document else text_of(encoded(plain))
            parsed = self._checked(message, plain_text, event_type, plain, (), received_at)
            found = self._notices(event_type, sent.fields)
            if found and upcast:
                fields = {name: value for name, value in fields_of(plain_text).items() if name != "event_type"}
                found = self._notices(event_type, upcast(fields))
            parsed.notices = (*found, *map(notices.overruled, sorted(sent.overruled)), *spelling.notices)
            parsed.rewritten = parsed.text is not text
            return parsed

        try:
            sent.fields = cells.typed(declared, sent.fields, message.attributes)
            if upcast:  # A time field may have held something else in an old version, so first try leaving it alone.
                times = {name for name, kind in declared.kinds.items() if is_a_time(kind, sent.fields.get(name))}
                with suppress(Invalid):
                    return respelled(
                        [one for one in declared.kinds if one not in times - {*declared.envelope.values()}]
                    )
            return respelled(declared.kinds)
        except Invalid as invalid:
            conceal(invalid, personal_values(event_class or Event, sent.fields))
            raise

    def _notices(self, event_type: str, names: Iterable[str]) -> tuple[Notice, ...]:
        return self._shape(event_type, *[name for name in names if len(name) <= 64][: _LONGEST_SHAPE // 64]).notices

    def _checked(
        self,
        message: Message,
        text: str,
        event_type: str,
        fields: Mapping[str, Any],
        found: tuple[Notice, ...],
        received_at: datetime,
    ) -> Parsed:
        event = self.codec.decode_new(event_type, text)
        try:
            if type(event).check is not Event.check:  # An override need not call the envelope's rules itself.
                Event.check(event, received_at)
            event.check(received_at)
        except Exception as error:
            conceal(invalid := as_invalid(type(event), error), self.codec.personal_values(event_type, text))
            raise invalid from None
        if event.event_id.startswith(RESERVED):
            raise Invalid(f"event_id starts with {RESERVED}, which is reserved for the service's own entries")
        if type(event) is Event:
            if event_type.startswith(RESERVED):
                raise Invalid(f"event_type starts with {RESERVED}, which is reserved for Voided, Amended and Merged")
            return Parsed(message, text, event_type, ordering_key_in(fields), event, found)
        parsed = Parsed(message, text, event_type, ordering_key_of(event), event, found)
        return self._as_correction(parsed, fields, received_at) if type(event) in CORRECTIONS else parsed

    def _as_correction(self, parsed: Parsed, fields: Mapping[str, Any], received_at: datetime) -> Parsed:
        if parsed.message.attributes == _AMENDING:
            raise Invalid("it is a correction, and corrections cannot be corrected")
        if isinstance(event := parsed.event, Merged):
            exported = event.into_user_id in (ERASED, INACTIVE) and parsed.message.imported
            if event.user_id.startswith(RESERVED) or (event.into_user_id.startswith(RESERVED) and not exported):
                raise Invalid(f"a user id in the merge starts with {RESERVED}, which is reserved")
        elif isinstance(event, Voided):
            parsed.target_id = event.voided_event_id
            parsed.ordering_key = correction_keys.of_void(event, fields, self.codec.classes.values())
        elif isinstance(event, Amended):
            document = exact_value_of(parsed.text)
            try:
                inner = self.parse(Message(encoded(document["event"]), _AMENDING), received_at)
            except Invalid as invalid:
                raise Invalid(f"event is invalid: {invalid}") from None
            correction_keys.check_amendment(event, fields, self.codec.classes.values(), inner.ordering_key)
            parsed.ordering_key, parsed.target_id = inner.ordering_key, inner.event.event_id
            parsed.amended_type, parsed.notices = inner.event_type, parsed.notices + inner.notices
            plain = exact_value_of(inner.text) | {"event_type": inner.event_type}  # An attribute may have given it.
            if plain != document["event"]:
                parsed.text, parsed.rewritten = text_of(encoded(document | {"event": plain})), True
                parsed.event = self.codec.decode(parsed.event_type, parsed.text)
        return parsed
