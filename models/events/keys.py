"""Ordering keys, such as `user:42` or `sku:A-1`, and the slots and lanes they fall in."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from hashlib import blake2b
from operator import attrgetter
from typing import Any
from uuid import UUID
from zlib import crc32

import msgspec
from msgspec.structs import FieldInfo

from models.errors import BadDeclaration, Invalid
from models.events.envelope import Event, Id, stated_key
from models.events.values import read_id

SLOTS = 1024
# What programs send when they have no user id.
_PLACEHOLDERS = {"", "undefined", "null", "none", "nil", "nan", "anonymous", "[object object]", str(UUID(int=0))}


def prefix_of(field: str) -> str:
    """The key prefix for a field: `order:` for `order_id`. Keys are stored, so this can never change."""
    return f"{field.removesuffix('_id')}:"


# The fields that key an event whose class names none, in order of preference.
PREFIXES = {field: prefix_of(field) for field in ("user_id", "item_id", "aggregate_id", "event_id")}


def user_key(user_id: str) -> str:
    return PREFIXES["user_id"] + user_id


def user_of(ordering_key: str) -> str | None:
    prefix = PREFIXES["user_id"]
    return ordering_key[len(prefix) :] if ordering_key.startswith(prefix) else None


def is_placeholder(user_id: str) -> bool:
    return user_id.strip().lower() in _PLACEHOLDERS


@cache
def key_fields(event_class: type[Event]) -> tuple[FieldInfo, ...]:
    """The fields that can key an event of this class, in order of preference. The first field owns the rows."""
    fields = {field.name: field for field in msgspec.structs.fields(event_class)}
    if (stated := stated_key(event_class)) is None:
        return tuple(fields[name] for name in PREFIXES if name in fields)
    where = f"{event_class.__name__}.keyed_by"
    if stated not in fields or not _is_required_id(fields[stated]):
        raise BadDeclaration(f"{where} is {stated!r}, which must be a field of the class, declared as `{stated}: Id`")
    if stated == "user":
        raise BadDeclaration(f'{where}: a user is named by user_id; declare `user_id: Id = msgspec.field(name="user")`')
    return (fields[stated],)


def ordering_key_of(event: Event) -> str:
    """The key of an event of a declared class. Only the class's fields count, whatever else the message holds."""
    return _key_function(type(event))(event)


def ordering_key_in(sent: Mapping[str, Any], event_class: type[Event] | None = None) -> str:
    """The key in a message whose other fields may be invalid. Without a class, any of the usual ids counts."""
    names = {field.name: field.encode_name for field in key_fields(event_class)} if event_class else {}
    return _first_key((name, sent.get(names.get(name, name))) for name in names or PREFIXES)


@cache
def _key_function(event_class: type[Event]) -> Callable[[Event], str]:
    fields = key_fields(event_class)
    if _is_required_id(fields[0]):
        prefix, id_of = prefix_of(fields[0].name), attrgetter(fields[0].name)
        return lambda event: f"{prefix}{id_of(event)}"
    return lambda event: _first_key((field.name, msgspec.to_builtins(getattr(event, field.name))) for field in fields)


def _is_required_id(field: FieldInfo) -> bool:
    return field.required and field.type == Id


def _first_key(candidates: Iterable[tuple[str, Any]]) -> str:
    for field, value in candidates:
        with suppress(Invalid):
            return f"{prefix_of(field)}{read_id(value)}"
    raise Invalid("the message has no id to order it by")


def digest_of(text: str) -> bytes:
    """Replaces an id where the id itself must not be kept. Digests are stored, so this can never change."""
    return blake2b(text.encode(), digest_size=16).digest()


def by_digest(texts: Iterable[str]) -> dict[str, str]:
    """Map each text's hexadecimal digest to the text, keeping their order."""
    return {digest_of(text).hex(): text for text in texts}


def slot_of(ordering_key: str) -> int:
    """Slots are stored in the journal, so this hash can never change."""
    return crc32(ordering_key.encode()) % SLOTS


def lane_of(ordering_key: str, lanes: int) -> int:
    return slot_of(ordering_key) % lanes


def key_from_text(text: str) -> str:
    kind, colon, given = text.partition(":")
    if not (colon and kind.isidentifier() and len(kind) <= 64):
        raise Invalid(f"{text[:60]!a} is not an ordering key; write its kind and its id, such as item:cat")
    try:
        return f"{kind}:{read_id(given)}"
    except Invalid as invalid:
        raise Invalid(f"the id in the ordering key {invalid}") from None
