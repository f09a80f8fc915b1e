"""Anonymising an event whose class has an upcaster. Only the upcaster knows what an old version's fields mean."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from types import CodeType
from typing import Any

import msgspec

from models.errors import Invalid
from models.events.codec import Codec, envelope_names, todays_form, upcaster_of
from models.events.documents import Document, encoded
from models.events.masking import parts_in
from models.events.personal import personal_fields

_STAND_INS = (None, 0, 1, "")


def anonymised(
    codec: Codec, sent: Document, declared_part: Callable[[Document], Document], pseudonym: Callable[[str], str]
) -> tuple[Document, bool]:
    """Return the anonymised event, and whether the upcaster reads it correctly.

    The result is in the current form if the upcaster accepts that. Otherwise it is in the old form, with only the
    fields that the upcaster needs to produce the non-personal values. Raises `Invalid` if the original is unreadable.
    """
    event_class = codec.classes[event_type := sent["event_type"]]
    original, personal = codec.decode_fields(event_type, sent), personal_fields(event_class)
    today = declared_part(todays_form(original) | {"event_type": event_type})
    try:
        wanted = msgspec.json.decode(
            encoded({name: today[name] for name in today.keys() - {"event_type"}}), type=event_class
        )
    except Exception:  # The class's own code may refuse a pseudonym.
        return today, False

    def is_right(fields: Document) -> bool:
        with suppress(Invalid):
            read = codec.decode_fields(event_type, fields)
            names = (name for name in event_class.__struct_fields__ if name not in personal)
            return all(getattr(read, name) == getattr(wanted, name) for name in names)
        return False

    if is_right(today):
        return today, True
    code = getattr(upcaster_of(event_class), "__code__", None)
    own_words = {*event_class.__struct_encode_fields__, *_constants(code)}
    values = _replaced(list(sent.values()), lambda text: text if text in own_words else pseudonym(text))
    old = dict(zip(sent, values, strict=True)) | declared_part(sent)
    if is_right(old):
        _reduce(old, lambda: is_right(old), {"event_type", *envelope_names(event_class).values()})
        read = codec.decode_fields(event_type, old)
        filled = (name for name in personal if getattr(read, name) != getattr(wanted, name))
        if not any(_shares_a_value(getattr(read, name), getattr(original, name)) for name in filled):
            return old, True
    return today, False


def _shares_a_value(now: Any, was: Any) -> bool:
    before = [part for part in parts_in([was], keys=False) if part not in _STAND_INS]
    return any(part in before for part in parts_in([now], keys=False))


def _constants(code: CodeType | None) -> Iterator[Any]:
    """The literals in the upcaster's code, such as a version's name. They are not data, so they need no pseudonym."""
    for constant in parts_in(code.co_consts if code else ()):
        yield from _constants(constant) if isinstance(constant, CodeType) else [constant]


def _replaced(value: Any, replace: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {replace(name): _replaced(one, replace) for name, one in value.items()}
    if isinstance(value, list):
        return [_replaced(one, replace) for one in value]
    return replace(value) if isinstance(value, str) else value


def _reduce(value: Any, is_right: Callable[[], bool], fixed: Collection[str] = ()) -> None:
    """Remove or blank, in place, every field without which `is_right` still holds."""
    for name in [name for name in value if name not in fixed] if isinstance(value, dict) else ():
        sent = value.pop(name)
        for stand_in in (*_STAND_INS, sent):
            if is_right():
                break
            value[name] = stand_in
        _reduce(value.get(name), is_right)
    for one in value if isinstance(value, list) else ():
        _reduce(one, is_right)
