"""Finding the user of a message whose ordering key names no user, so that an erasure can remove it."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from models.errors import Invalid
from models.events.attributes import values_of
from models.events.codec import upcaster_of
from models.events.corrections import AMENDED
from models.events.documents import as_object, exact_value_of, text_of, users_named
from models.events.envelope import RESERVED, sent_names
from models.events.keys import PREFIXES, key_fields, prefix_of
from models.events.message import Message
from models.events.names import Types, folded
from models.events.unwrapping import CONTAINERS, Unwrapped
from models.events.values import if_valid, read_id

# The keys that an event of an undeclared type gets when it has no `user_id`.
FALLBACK_PREFIXES = tuple(prefix for field, prefix in PREFIXES.items() if field != "user_id")


def literal_part(user_id: str) -> str:
    """The longest part of an id that no JSON writer escapes, to search stored bytes for. It may be empty."""
    return str(max(re.findall(r"[A-Za-z0-9_.-]*", user_id), key=len))


class Owners:
    """Finds a message's user. With `any_key`, an event keyed by an order, say, also belongs to its `user_id`."""

    def __init__(self, types: Types, *, any_key: bool = False) -> None:
        self._types = types
        self._field_of = {
            name: field for name, one in types.classes.items() if (field := sent_names(one).get("user_id"))
        }
        keyed_by = {name: key_fields(types.classes[name])[0].name for name in self._field_of}
        self._owned = {name for name, field in keyed_by.items() if any_key or field == "user_id"}
        others = {prefix_of(keyed_by[name]) for name in self._owned} - {PREFIXES["user_id"]}
        self.prefixes = sorted({*FALLBACK_PREFIXES, *others})  # Key prefixes that `of_event` applies to.
        # In an undeclared type, look for every name that a class gives `user_id`, except `id`, which is the event's.
        self._spellings = sorted({*map(folded, self._field_of.values())} - {"userid", "id"})
        self._upcasts = any(upcaster_of(types.classes[name]) for name in self._field_of)
        self._renames = self._upcasts or {*self._field_of.values()} != {"user_id"}

    def of_event(self, event_type: str, text: str, attributes: Mapping[str, str] | None) -> str | None:
        """The user of a valid event whose ordering key is not a user's."""
        with suppress(Invalid):
            if event_type == AMENDED:
                inner = as_object(as_object(exact_value_of(text)).get("event"))
                return self._of_document(inner, {})
            if not event_type.startswith(RESERVED) and self._may_name_a_user(text, attributes):
                return self._of_document(as_object(exact_value_of(text)) | {"event_type": event_type}, attributes or {})
        return None

    def _may_name_a_user(self, text: str, attributes: Mapping[str, str] | None) -> bool:
        names = folded("".join([text, *(attributes or ())]))
        return self._upcasts or any(name in names for name in ("userid", *self._spellings))

    def _of_document(self, document: dict[str, Any], attributes: Mapping[str, str]) -> str | None:
        fields, event_type = document, self._types.meant_by(document.get("event_type"))
        may_be_wrapped = any(folded(name) in (*CONTAINERS, folded(event_type)) for name in document)
        if may_be_wrapped or event_type in self._types.classes:  # Unwrapping is slow, and the append lock may be held.
            fields = (sent := Unwrapped(document, attributes, self._types)).fields
            if event_type in self._types.classes:
                return self._declared_user(sent) if event_type in self._owned else None
        metadata = [one for name, one in fields.items() if folded(name) == "metadata" and isinstance(one, dict)]
        return _first_user([fields, *metadata, values_of(attributes)], self._spellings)

    def _declared_user(self, sent: Unwrapped) -> str | None:
        fields, name = sent.fields, self._field_of[str(sent.event_type)]
        if fields.get(name) is None and (upcast := upcaster_of(self._types.classes[str(sent.event_type)])):
            with suppress(Exception):  # The fields may be anything.
                fields = dict(upcast(json.loads(json.dumps(fields, default=float))))
        return if_valid(read_id, fields.get(name))

    def of_invalid(self, message: Message) -> list[str]:
        """The users that a rejected message names other than as `user_id`, in its data or else its attributes."""
        found, spellings, attributes = list[str](), self._spellings, message.attributes or {}
        values = values_of(attributes)
        if self._renames:
            typed = {"event_type": values["event_type"]} if "event_type" in values else {}
            with suppress(Exception):  # The message was rejected, so reading it may raise anything.
                sent = Unwrapped(as_object(exact_value_of(text_of(message.data))) | typed, attributes, self._types)
                if sent.event_type in self._types.classes:
                    own = self._field_of.get(sent.event_type or "")
                    spellings = [folded(own)] if own else []
                    found = [user] if own and (user := self._declared_user(sent)) else []
            found = found or users_named(message.data, spellings)
        if not found and (user := _first_user([values], spellings)) and not users_named(message.data):
            return [user]
        return found


def _first_user(places: Iterable[Mapping[str, Any]], spellings: Iterable[str]) -> str | None:
    """The first valid user id in these places. `ce-userid`, a CloudEvents extension, counts too."""
    wanted, spelled = ("userid", "ceuserid", *spellings), ({folded(name): one[name] for name in one} for one in places)
    found = (if_valid(read_id, one[name]) for one in spelled for name in wanted if name in one)
    return next(filter(None, found), None)
