"""Decoding an event's JSON text. The append and every reader of the journal use this, so they cannot disagree."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import UTC
from functools import cache
from inspect import signature
from typing import Any

import msgspec
from msgspec.inspect import type_info
from msgspec.structs import force_setattr

from models.errors import BadDeclaration, Invalid, storable
from models.events.concealing import conceal, mask_repr
from models.events.documents import as_object, encoded, exact_value_of, fields_of
from models.events.envelope import DueTime, Event, Instant, by_type_name, sent_names
from models.events.keys import key_fields
from models.events.masking import parts_in
from models.events.nested import Record, field_converter, holds_decimals, holds_instants, parts_of, takes
from models.events.normalizing import in_utc, normalizer
from models.events.personal import personal_fields, personal_names
from models.events.values import Converter, located, missing

Upcaster = Callable[[dict[str, Any]], Any]

_MANY_DECIMALS = re.compile(r"\.[0-9]{7}")
_TIME_PAST_MICROSECONDS = re.compile(r":[0-9]{2}\.[0-9]{7}")


class _Decoder:
    """Decodes one event type: in one msgspec call if possible, and otherwise field by field."""

    def __init__(self, event_class: type[Event], stored: bool = True) -> None:
        key_fields(event_class)  # A class that cannot be keyed is refused at load, not at its first event.
        if personal := personal_fields(event_class):  # This too refuses a bad declaration at load.
            mask_repr(event_class, personal.keys)
        fields = msgspec.structs.fields(event_class)
        times = [field for field in fields if field.type in (Instant, Instant | None, DueTime, DueTime | None)]
        self._class = event_class
        try:
            self._usual = msgspec.json.Decoder(event_class).decode
        except TypeError as error:
            raise BadDeclaration(f"the event type {event_class.__name__} cannot be read from JSON: {error}") from None
        self._converters = [(field, field_converter(field.type, stored=stored)) for field in fields]
        self._may_be_null = [one.encode_name for one in fields if one.required and takes(type_info(one.type), None)]
        self._nests_times = any(holds_instants(field.type) for field in fields if field not in times)
        self._with_decimals = _with_decimals(event_class)
        self._times = [field.name for field in times]  # Top-level times, which `decode` converts to UTC itself.
        self._normalizers = [
            (field.name, field.encode_name, normalize)
            for field in fields
            if field not in times and (normalize := normalizer(field.type, stored=stored))
        ]
        names = "|".join(re.escape(field.encode_name) for field in times)
        self._past_microseconds = re.compile(rf'("(?:{names})"\s*:\s*"[^"]{{19}}\.[0-9]{{6}})[0-9]+')

    def decode(self, text: str) -> Event:
        # A \u escape needs the slow path: it may be a NUL, or hide nanoseconds that msgspec would round up.
        if "\\" not in text or not re.search(r"\\u00[0-7]", text):
            try:
                cut = self._past_microseconds.sub(r"\1", text) if "." in text and _MANY_DECIMALS.search(text) else text
                if not (self._nests_times and _TIME_PAST_MICROSECONDS.search(cut)):
                    event = self._usual(cut)
                    for name in self._times:
                        if (at := getattr(event, name)) and at.tzinfo is not UTC:
                            force_setattr(event, name, in_utc(at))
                    return self._normal(event) if self._normalizers else event
            except Exception:  # Reading it field by field finds the reason.
                pass
        sent = fields_of(text)
        return self._field_by_field(self._nulls(text) | sent | _exact(self._with_decimals, text, sent))

    def _normal(self, event: Event) -> Event:
        for name, sent_as, normalize in self._normalizers:
            if (value := getattr(event, name)) is not None:
                force_setattr(event, name, _named(sent_as, normalize, value))
        return event

    def _nulls(self, text: str) -> dict[str, Any]:
        """The required, nullable fields that were sent. Only for these does null differ from absent."""
        names = json.loads(text, parse_int=str) if self._may_be_null else ()
        return {name: None for name in self._may_be_null if name in names}

    def _field_by_field(self, sent: Mapping[str, Any]) -> Event:
        values: dict[str, Any] = {}
        try:
            return self._built(sent, values)
        except Invalid as invalid:
            conceal(invalid, [*personal_values(self._class, sent), *map(values.get, personal_fields(self._class))])
            raise

    def _built(self, sent: Mapping[str, Any], values: dict[str, Any]) -> Event:
        for field, read in self._converters:
            if field.encode_name in sent:
                values[field.name] = _named(field.encode_name, read, sent[field.encode_name])
            elif field.required:
                raise located(field.encode_name, missing(type_info(field.type)))
        for name, sent_as, normalize in self._normalizers:  # Check decimals before `__post_init__` meets a NaN.
            if sent_as in self._with_decimals and name in values:
                _named(sent_as, normalize, values[name])
        try:
            event = self._class(**values)
        except Exception as error:  # From the class's own __post_init__.
            raise as_invalid(self._class, error) from None
        for name in self._times:
            force_setattr(event, name, in_utc(getattr(event, name)))
        return self._normal(event)


class _UpcastingDecoder(_Decoder):
    """Runs the class's `upcast` first. It may not change the envelope, which is also decoded separately."""

    def __init__(self, event_class: type[Event], stored: bool, upcast: Upcaster) -> None:
        super().__init__(event_class, stored)
        self._upcast, self._name = upcast, f"{event_class.__name__}.upcast"
        self._envelope = envelope_names(event_class).values()
        try:
            signature(upcast).bind({})
        except TypeError:
            raise BadDeclaration(
                f"{self._name} must be a static method that takes the fields and returns them"
            ) from None

    def decode(self, text: str) -> Event:
        sent = fields_of(text, keep_digits=bool(self._with_decimals))
        sent.pop("event_type", None)  # The type may come as an attribute, so upcasters never see it.
        envelope = {name: sent[name] for name in self._envelope if name in sent}
        try:
            today = self._upcasted(sent)
            if changed := [name for name in self._envelope if name in today and today[name] != envelope.get(name)]:
                raise Invalid(f"{self._name} changed {changed[0]}, but it must leave the envelope as it was sent")
            return self._field_by_field(self._nulls(text) | today | envelope)
        except Invalid as invalid:
            conceal(invalid, personal_values(self._class, fields_of(text)))  # The upcaster may have changed `sent`.
            raise

    def _upcasted(self, sent: dict[str, Any]) -> dict[str, Any]:
        try:
            made = self._upcast(sent)
            text = encoded(made).decode() if self._with_decimals else json.dumps(made, default=msgspec.to_builtins)
            today = json.loads(text)
        except Exception as error:
            raise Invalid(storable(f"{self._name} raised {error!r}"[:1000])) from error
        if not isinstance(today, dict):
            raise Invalid(f"{self._name} must return the fields, as a dict")
        today |= _exact(self._with_decimals, text, today)
        return {name: value for name, value in today.items() if value is not None or name in self._may_be_null}


def todays_form(event: Event) -> dict[str, Any]:
    """The event's fields as JSON values, as a sender of the current version would write them."""
    return as_object(exact_value_of(encoded(event).decode()))


def personal_values(event_class: type[Event], sent: Mapping[str, Any]) -> list[Any]:
    """The personal values in a message. If the class has an upcaster, any undeclared field may hold one."""
    if not (personal := personal_names(event_class)):
        return []
    known = {"event_type", *event_class.__struct_encode_fields__} if upcaster_of(event_class) else sent.keys()
    found = parts_in(value for name, value in sent.items() if name in personal or name not in known)
    names = _nested_names(event_class)
    return [value for value in found if not (isinstance(value, str) and value in names)]


@cache
def _nested_names(event_class: type[Event]) -> set[str]:
    records = (part for part in parts_of(type_info(event_class)) if isinstance(part, Record))
    return {field.encode_name for record in records for field in record.fields}


@cache
def _with_decimals(event_class: type[Event]) -> list[str]:
    return [field.encode_name for field in msgspec.structs.fields(event_class) if holds_decimals(field.type)]


def _exact(names: list[str], text: str, sent: Mapping[str, Any]) -> dict[str, Any]:
    """Read the named fields again, with fractions as `Decimal` so that no digit is lost."""
    exact = exact_value_of(text) if names else {}
    return {name: exact[name] for name in names if name in sent}


def _named(name: str, convert: Converter, value: Any) -> Any:
    try:
        return convert(value)
    except Invalid as invalid:
        raise located(name, invalid) from None


def as_invalid(event_class: type[Event], error: Exception) -> Invalid:
    """The rejection for an error that an event class's own code raised."""
    reason = str(error) if isinstance(error, TypeError | ValueError) else f"{event_class.__name__} raised {error!r}"
    return Invalid(storable(reason[:1000]))


@cache
def envelope_names(event_class: type[Event]) -> dict[str, str]:
    """Map each envelope field to its name in the class's messages, since a class can rename them."""
    return {name: sent_as for name, sent_as in sent_names(event_class).items() if name in Event.__struct_fields__}


def upcaster_of(event_class: type[Event]) -> Upcaster | None:
    return None if "upcast" in event_class.__struct_fields__ else getattr(event_class, "upcast", None)


@cache
def _decoder_of(event_class: type[Event], stored: bool) -> Callable[[str], Event]:
    upcast = upcaster_of(event_class)
    return (_Decoder(event_class, stored) if upcast is None else _UpcastingDecoder(event_class, stored, upcast)).decode


decode_envelope = _decoder_of(Event, True)


class Codec:
    """Decodes the given event types in full, and only the envelope of any other type."""

    def __init__(self, event_classes: Iterable[type[Event]]) -> None:
        self.classes = by_type_name(event_classes)
        self.key_names = frozenset(field.encode_name for one in self.classes.values() for field in key_fields(one))
        self._of_stored = {name: _decoder_of(event_class, True) for name, event_class in self.classes.items()}
        self._of_new = {name: _decoder_of(event_class, False) for name, event_class in self.classes.items()}

    def decode(self, event_type: str, text: str) -> Event:
        """Decode an event that is stored in the journal."""
        return self._of_stored.get(event_type, decode_envelope)(text)

    def decode_fields(self, event_type: str, fields: Mapping[str, Any]) -> Event:
        """Decode a stored event from its parsed JSON."""
        return self.decode(event_type, encoded(fields).decode())

    def decode_new(self, event_type: str, text: str) -> Event:
        """Decode an arriving event. This is stricter than `decode`: see `field_converter`."""
        return self._of_new.get(event_type, decode_envelope)(text)

    def fields(self, event_type: str, text: str) -> dict[str, Any]:
        """The fields as sent. A fraction is a float, except in a field that is declared to hold a `Decimal`."""
        sent = fields_of(text)
        return sent | _exact(_with_decimals(self.classes.get(event_type, Event)), text, sent)

    def personal_values(self, event_type: str, text: str) -> list[Any]:
        """The event's personal values, both as they were sent and as a fold receives them."""
        found, event_class = list[Any](), self.classes.get(event_type, Event)
        if personal := personal_fields(event_class):
            with suppress(Invalid):
                found += personal_values(event_class, self.fields(event_type, text))
                event = self.decode(event_type, text)
                found += (getattr(event, name) for name in personal)
        return found

    def envelope(self, event_type: str, text: str) -> Event:
        """Decode only a stored event's envelope. This runs none of the class's code, and needs no other field."""
        return decode_envelope(self.renamed_envelope(event_type, text) or text)

    def renamed_envelope(self, event_type: str, text: str) -> str | None:
        """The envelope as JSON with the standard names, or None if the class does not rename it."""
        names = envelope_names(self.classes.get(event_type, Event))
        if all(name == sent_as for name, sent_as in names.items()):
            return None
        sent = fields_of(text)
        return json.dumps({name: sent.get(sent_as, sent.get(name)) for name, sent_as in names.items()})
